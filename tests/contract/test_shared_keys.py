"""Keys and values with a batch of 1, which all sequences share."""

import pytest
import torch
from torch.profiler import profile

import keyspan as ks
from tests.support import assert_matches_reference, qkv, random_call, results, same_bits


def shared(tensors):
    return tensors | {"k": tensors["k"][:1], "v": tensors["v"][:1]}


def pool_mask(q_len, lengths=(70, 33, 0, 5)):
    """Pages of 16 in a pool of 160 slots. The first two sequences share a prompt's page."""
    table = [[7, 2, 3, 9, 0], [7, 5, 1, -1, -1], [-1] * 5, [4, -1, -1, -1, -1]]
    return ks.paged(table, lengths, q_len, 160, page_size=16)


@pytest.mark.parametrize("seed", range(8))
def test_random_calls(attend, seed):
    calls = (random_call(1000 + 50 * seed + n, torch.float32) for n in range(50))
    tensors, options = next(call for call in calls if len(call[0]["q"]) > 1)
    if attend.is_sdpa:  # its dropout is PyTorch's, which the oracle cannot draw
        del options["dropout"]
    assert_matches_reference(attend, attend.supported(shared(tensors)), **attend.supported(options))


@pytest.mark.parametrize("q_len", [1, 4, 40])
def test_a_paged_pool(attend, dtype, q_len):
    tensors = shared(qkv(4, 4, q_len, 160, 16, dtype, kv_heads=2))
    assert_matches_reference(attend, tensors, mask=pool_mask(q_len))


@pytest.mark.parametrize("q_len", [1, 40])
def test_other_slots_of_the_pool_change_no_bit(attend, q_len):
    tensors, mask = shared(qkv(4, 2, q_len, 160, 16)), pool_mask(q_len)
    seen = mask.key_counts()[:, 0] > 0

    def with_nan_outside(kept):
        poisoned = {name: tensors[name].masked_fill(~kept[:, None], torch.nan) for name in "kv"}
        return results(attend, tensors | poisoned, mask=mask)

    clean = results(attend, tensors, mask=mask)
    free_slots_poisoned = with_nan_outside(seen.any(0))
    assert all(same_bits(free_slots_poisoned[name], clean[name]) for name in clean)
    assert not clean["k"][:, :, ~seen.any(0)].any()
    others_poisoned = with_nan_outside(seen[1])
    assert all(same_bits(others_poisoned[name][1], clean[name][1]) for name in ("out", "q"))


def test_the_summed_gradient_has_the_same_bits_on_every_run(attend):
    tensors = shared(qkv(7, 2, 20, 150, 16, kv_heads=1))
    mask = ks.valid_lengths([150, 3, 90, 150, 64, 0, 129], 20, 150)
    first, *others = (results(attend, tensors, mask=mask) for _ in range(3))
    assert all(same_bits(other[name], first[name]) for other in others for name in first)


def test_no_sequences_give_the_pool_no_gradient(attend):
    tensors = qkv(1, 2, 3, 5, 8) | {"q": torch.zeros(0, 2, 3, 8)}
    assert not results(attend, tensors)["k"].any()


def test_the_pool_is_not_copied_for_each_sequence(attend, backend):
    if backend == "reference" or attend.device.type != "cpu":
        pytest.skip("this measures the host's memory, on back ends that are not dense")
    batch, slots = 16, 2048
    tensors = qkv(1, 1, 1, slots, 64) | {"q": torch.randn(batch, 1, 1, 64)}
    table = torch.randperm(slots // 16).view(batch, -1)[:, :2]
    mask = ks.paged(table, [30] * batch, 1, slots, page_size=16)
    with profile(profile_memory=True) as profiled:
        results(attend, tensors, mask=mask)
    largest = max(event.self_cpu_memory_usage for event in profiled.events())
    assert tensors["k"].nbytes <= largest <= 4 * tensors["k"].nbytes
