"""As a default, the kernels serve only after a trial, and a failed trial gives a right result."""

import random
import warnings
from unittest import mock

import pytest
import torch

import keyspan as ks
from tests import gpus
from tests.support import assert_matches_reference, qkv, random_call, results

pytest.importorskip("triton")

from triton.backends.compiler import BaseBackend
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import native_specialize_impl

from keyspan.backends import portable
from keyspan.backends.triton import backward_kernels, checked, forward_kernels, launch, nan_safe

pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning")

FAILED = "failed their check"


@pytest.fixture(autouse=True)
def _unchecked_gpu(monkeypatch):
    monkeypatch.setattr(checked, "_verdicts", {})
    monkeypatch.setattr(checked, "_warned_devices", set())
    with gpus.pretend("cuda"):
        yield


def spy(monkeypatch, module, name):
    monkeypatch.setattr(module, name, mock.Mock(wraps=getattr(module, name)))
    return getattr(module, name)


def test_sound_kernels_are_tried_once_and_then_serve(draw, monkeypatch):
    trials = spy(monkeypatch, checked, "_run")
    monkeypatch.setattr(checked, "portable", None)
    for q_len, kv_len in [(20, 32), (40, 16)]:
        tensors = draw(1, 1, q_len, kv_len, 16) | {"bias": torch.randn(1, 1, 1, kv_len)}
        tensors["sinks"] = torch.randn(1)
        options = {"softcap": 3.0, "dropout": 0.1, "return_lse": True}
        assert_matches_reference(ks.attention, tensors, mask=ks.causal(q_len, kv_len), **options)
    assert trials.call_count == 2  # one for each pass


def test_a_trial_hides_the_cells_in_which_a_score_function_is_not_defined(draw, monkeypatch):
    """The table ends with the call's keys, and the logarithm is NaN for the hidden ones."""
    monkeypatch.setattr(checked, "portable", None)
    table = torch.randn(40)

    def score_mod(score, batch, head, row, key):
        return score * table[key] + (30.5 - key).log()

    mask = ks.valid_lengths(30, 1, 40)
    assert_matches_reference(ks.attention, draw(1, 1, 1, 40, 16), mask=mask, score_mod=score_mod)


def test_a_trial_allows_for_the_rounding_of_large_scores(draw, monkeypatch):
    monkeypatch.setattr(checked, "portable", None)
    far_away = ks.alibi([0.5], 1, 40, offset=100_000)
    ks.attention(**draw(1, 1, 1, 40, 16, dtype=torch.float32), score_mod=far_away)


def test_a_trial_leaves_the_callers_state_alone(draw, monkeypatch):
    monkeypatch.setattr(checked, "portable", None)
    tensors = draw(1, 1, 1, 20, 16)
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu", torch.float16), torch.device("meta"):
        ks.attention(**tensors, softcap=3.0)
        assert torch.is_inference_mode_enabled()
        assert torch.is_autocast_enabled("cpu")
    assert torch.equal(state, torch.get_rng_state())


def raises(error):
    return mock.Mock(side_effect=error)


def leaky_product(acc, weights, vectors, visible, NAN_SAFE):
    return nan_safe.add_weighted(acc, weights, vectors, visible, False)


@pytest.mark.parametrize(
    ("module", "name", "fault", "cause"),
    [
        (launch, "_launch", raises(RuntimeError("Failed to find C compiler")), "C compiler"),
        (launch, "_launch", raises(OutOfResources(2**17, 2**16, "shared memory")), "shared memory"),
        (forward_kernels, "dropout_factors", lambda *_: 1.1, "out differs"),
        (forward_kernels, "add_weighted", leaky_product, "hidden NaN changed out"),
    ],
    ids=["no compiler", "no shared memory", "wrong", "leaky"],
)
def test_a_failed_trial_is_told_once_and_the_result_is_right(
    draw, monkeypatch, module, name, fault, cause
):
    monkeypatch.setattr(module, name, fault)
    monkeypatch.setattr(launch, "backward", raises(RuntimeError("no use in interpreting this")))
    served = spy(monkeypatch, portable, "forward")
    with pytest.warns(RuntimeWarning, match=f"{FAILED}.*{cause}") as caught:  # noqa: PT031
        for kv_len in (20, 30):
            assert_matches_reference(ks.attention, draw(1, 1, 1, kv_len, 16), softcap=3.0)
    assert sum(FAILED in str(warning.message) for warning in caught) == 1
    assert served.call_count == 2


def test_a_wrong_backward_pass_alone_goes_to_portable(draw, monkeypatch):
    monkeypatch.setattr(backward_kernels, "dropout_factors", lambda *_: 1.1)
    monkeypatch.setattr(portable, "forward", None)
    with pytest.warns(RuntimeWarning, match=f"{FAILED}.*d_q differs"):
        assert_matches_reference(ks.attention, draw(1, 1, 1, 20, 16), softcap=3.0)


@pytest.mark.parametrize("seed", range(40))
def test_a_trial_launches_the_compiled_kernels_of_its_call(monkeypatch, seed):
    """Nothing is run: each launch is recorded with what Triton would specialise it on."""
    launches = {"trial": set(), "call": set()}
    unspecialised = {"folded_heads", "splits", "sharing_sequences", "sharing_heads"}

    def record(kernel, grid, config, **arguments):
        kinds = [
            (name, native_specialize_impl(BaseBackend, x, False, name not in unspecialised, True))
            for name, x in arguments.items()
        ]
        launches[phase].add(repr((kernel.__name__, config, kinds)))

    def run_trial(trial, *arguments):
        nonlocal phase
        phase = "trial"
        with pytest.raises(ArithmeticError):
            check(trial, *arguments)
        phase = "call"

    phase, check = "call", checked._run
    monkeypatch.setattr(launch, "_launch", record)
    monkeypatch.setattr(checked, "_run", run_trial)
    tensors, options = random_call(seed, torch.float16)
    if seed % 4 == 0:
        heads, kv_heads = random.Random(seed).choice([(16, 16), (32, 8), (32, 2), (48, 1), (9, 3)])
        tensors = qkv(2, heads, 3, 5, 8, torch.float16, kv_heads)
        options["score_mod"] = None
    with warnings.catch_warnings(action="error"):
        results(ks.attention, tensors, **options | {"mask": None, "return_lse": True})
    assert launches["call"]
    assert launches["call"] <= launches["trial"]
