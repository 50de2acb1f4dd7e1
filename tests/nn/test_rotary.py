import pytest
import torch

import keyspan as ks
from keyspan.nn import MultiheadAttention, Rotary
from tests.nn.models import DIM, HEADS, KEEP, close, decoder, in_steps, tokens


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("dim", [None, 4])
def test_pairs_turn_as_complex_numbers(dim, interleaved):
    q, k, positions = torch.randn(2, 4, 3, 8), torch.randn(2, 1, 3, 8), torch.randint(10**7, (2, 3))
    half = (dim or 8) // 2
    pairs = torch.arange(half)
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + half)
    angles = positions[:, None, :, None] * 500 ** (-pairs.double() / half)
    results = Rotary(500, dim=dim, interleaved=interleaved)(q, k, positions)
    for x, result in zip((q, k), results, strict=True):
        turned, expected = (x[..., real] + 1j * x[..., imaginary]) * (1j * angles).exp(), x.clone()
        expected[..., real], expected[..., imaginary] = turned.real.float(), turned.imag.float()
        close(result, expected)


@pytest.mark.parametrize("positions", [None, [0, 1, 2, 0, 1, 2, 0]])
def test_packed_documents_equal_each_run_alone(positions):
    model, x = decoder(rotary=Rotary(), kv_heads=2), tokens(KEEP)
    out = model(x, mask=ks.documents([1, 1, 1, 2, 2, 2, 0], pad=0), positions=positions)
    close(out[:, :6], torch.cat([model(x[:, :3]), model(x[:, 3:6])], 1))


def test_positions_close_the_holes_in_a_sequence():
    model, x = decoder(rotary=Rotary()), tokens(KEEP)
    options = {"mask": ks.padding(KEEP, rows=True), "positions": KEEP.cumsum(1)}
    alone = torch.cat([model(row[None, keep])[0] for row, keep in zip(x, KEEP, strict=True)])
    close(model(x, **options)[KEEP], alone)
    close(in_steps(model, x, [4, 1, 2], **options)[KEEP], alone)


def test_any_function_gets_the_slots_of_the_real_tokens():
    calls = []

    def record(q, k, positions):
        calls.append((q.shape, k.shape, positions.tolist()))
        return q, k

    module = MultiheadAttention(DIM, HEADS, kv_heads=2, rotary=record)
    module(tokens(KEEP[1:3]), mask=ks.padding(KEEP[1:3], rows=True))
    assert calls == [((1, 4, 7, 4), (1, 2, 7, 4), [[0, 1, 2, 3, 4, 5, 6]])]


@pytest.mark.parametrize("dim", [3, 6])
def test_a_dim_that_does_not_fit_a_head_is_refused(dim):
    with pytest.raises(ValueError, match=f"rotate {dim} of a head's 4"):
        decoder(rotary=Rotary(dim=dim))(tokens(KEEP))
