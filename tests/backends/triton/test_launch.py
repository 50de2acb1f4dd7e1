"""The Triton back end, beyond the contract suite. `--device cuda` runs this on a GPU."""

import functools
from unittest import mock

import pytest
import torch

import keyspan as ks
from keyspan.backends import upload
from tests.support import assert_matches_reference, results, run_python, same_bits

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")

attend = functools.partial(ks.attention, backend="triton")


def test_runs_of_every_kind_on_every_level_of_the_tree(draw):
    """A tile that sees all keys, one with a long run that some rows see, and a ragged one."""
    starts = torch.tensor([0] * 64 + [1000, 2200] * 32 + [2100] * 3).view(1, 1, -1, 1)
    mask = ks.Mask.from_spans(starts, torch.full_like(starts, 2200), 2200)
    assert_matches_reference(attend, draw(1, 1, 131, 2200, 16), mask=mask)


@pytest.mark.parametrize(("heads", "q_len", "mask_heads"), [(6, 5, 1), (2, 1, 2), (20, 1, 1)])
def test_decoding_splits_scattered_keys_and_folds_heads(draw, device, heads, q_len, mask_heads):
    tensors = draw(1, heads, q_len, 1100, 16, kv_heads=1)
    seen = (torch.rand(1, mask_heads, q_len, 1100) < 0.9) & (torch.arange(1100) // 64 % 3 == 0)
    seen[:, -1, -1] = q_len == 1
    bias = torch.randn(1, heads, 1, 1100, device=device)
    options = {"mask": ks.Mask.from_dense(seen), "bias": bias, "dropout": 0.2, "return_lse": True}
    got = []
    for backend in ("triton", "reference"):
        torch.manual_seed(0)
        got.append(ks.attention(**tensors, **options, backend=backend))
    torch.testing.assert_close(*got, rtol=0, atol=1e-3)


def test_a_shared_bias_gathers_its_gradient_from_different_masks(draw, device):
    starts = torch.tensor([[[0, 130], [64, 190]], [[128, 0], [0, 0]]])[:, :, None].expand(
        2, 2, 20, 2
    )
    mask = ks.Mask.from_spans(starts, starts + 10, 200)
    tensors = draw(2, 2, 20, 200, 16) | {"bias": torch.randn(1, 1, 20, 200, device=device)}
    assert_matches_reference(attend, tensors, mask=mask)


def test_offsets_past_32_bits(draw, device):
    """The memory between the rows is never touched, so on the host it costs nothing."""
    tensors, step = draw(1, 1, 20, 20, 16), 2**27
    memory = torch.empty(19 * step + 48, dtype=torch.float16, device=device)
    spread = {
        name: memory.as_strided(x.shape, (0, 0, step, 1), 16 * number).copy_(x)
        for number, (name, x) in enumerate(tensors.items())
    }
    near, far = (results(attend, x, mask=ks.causal(20)) for x in (tensors, spread))
    assert all(same_bits(near[name], far[name]) for name in near)


def test_a_mask_is_uploaded_once_for_each_pass(draw, monkeypatch):
    copies, mask = mock.Mock(wraps=upload.upload), ks.causal(20)
    monkeypatch.setattr(upload, "upload", copies)
    for heads in (1, 2):
        results(attend, draw(1, heads, 20, 20, 16), mask=mask)
    assert copies.call_count == 2


def test_a_bool_mask_on_the_device_stays_there(draw, device, monkeypatch):
    tensors, cells = draw(1, 1, 20, 140, 16), torch.rand(1, 1, 20, 140, device=device) < 0.5
    cells[..., 64:128] = False
    monkeypatch.setattr("keyspan.backends.triton.block_plan.plan_of", None)
    assert_matches_reference(attend, tensors, mask=cells)


def test_only_programs_that_met_a_nan_do_their_work_again(draw, monkeypatch):
    from keyspan.backends.triton import forward_kernels

    if not triton.knobs.runtime.interpret:
        pytest.skip("only the interpreter's calls can be counted")
    tensors, working = draw(1, 2, 70, 70, 16), mock.Mock(wraps=forward_kernels.read_plan)
    monkeypatch.setattr(forward_kernels, "read_plan", working)
    tensors["v"][0, 1, 69] = torch.nan
    attend(**tensors, mask=ks.causal(70))
    assert working.call_count == 4 + 1


def test_more_programs_than_a_launch_takes_are_refused(draw, monkeypatch):
    monkeypatch.setattr("keyspan.backends.triton.launch._MOST_PROGRAMS", 3)
    with pytest.raises(ValueError, match=r"4 programs.*fewer sequences"):
        attend(**draw(4, 1, 20, 20, 16))


def test_it_runs_under_torch_compile(draw):
    compiled = torch.compile(lambda **x: attend(**x), backend="aot_eager", fullgraph=True)
    tensors = draw(1, 1, 20, 20, 16)
    ours, eager = (results(f, tensors, mask=ks.causal(20)) for f in (compiled, attend))
    assert all(same_bits(ours[name], eager[name]) for name in eager)


@pytest.mark.parametrize(
    ("dim", "options", "message"),
    [
        (16, {"dtype": torch.float64}, "float64"),
        (257, {}, "q's is 257"),
        (8, {"v_dim": 300}, "v's 300"),
    ],
)
def test_what_it_cannot_run_is_refused(draw, dim, options, message):
    with pytest.raises(ValueError, match=f"{message}.*backend=None"):
        attend(**draw(1, 1, 2, 2, dim, **options))


@pytest.mark.parametrize(
    ("interpret", "prelude", "message"),
    [
        ("0", "", "needs an NVIDIA GPU"),
        ("1", "", "cannot run bfloat16"),
        ("1", "sys.modules['triton'] = None", "pip install"),
    ],
)
def test_a_machine_that_cannot_run_it_says_why(interpret, prelude, message):
    code = f"""
        import sys, torch, keyspan as ks
        {prelude}
        try:
            ks.attention(*torch.ones(3, 1, 1, 2, 16, dtype=torch.bfloat16), backend="triton")
        except ValueError as error:
            print(error)
    """
    assert message in run_python(code, env={"TRITON_INTERPRET": interpret})
