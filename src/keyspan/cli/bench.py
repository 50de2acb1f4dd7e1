"""`keyspan bench` races the back ends beside PyTorch's SDPA, and checks their results."""

import argparse
import functools
import math
import timeit
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from keyspan.cli.terminal import UserError, first_line, whole_number
from keyspan.functional.attention import attention
from keyspan.functional.choice import BACKENDS, choose_backend
from keyspan.mask import builders
from keyspan.mask.core import Mask

SUMMARY = "Race the back ends beside PyTorch's attention on your device, and check their results."

# The largest error that passes, relative to the largest number in the right result.
_TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
_MOST_CELLS = 2**31  # in the dense mask that PyTorch needs
_CHECKED_ROWS = 512  # the float64 check takes this many rows at a time
_REPEATS = 3
_WIDTH = 12  # of a column

_Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit code is 1 if a back end fails or gives a wrong result."
    number = functools.partial(parser.add_argument, type=whole_number, metavar="N")
    parser.add_argument("--device", help="such as cpu, cuda:1 or mps (default: a GPU, if any)")
    parser.add_argument(
        "--dtype", choices=_TOLERANCES, help="default: float32 on a CPU, and else float16"
    )
    number("--length", help="tokens in a sequence (default: 1024 on a CPU, and else 4096)")
    number("--batch", default=4, help="sequences (default: 4)")
    number("--heads", default=8, help="heads (default: 8)")
    number("--dim", default=64, help="the size of a head (default: 64)")


def run(options: argparse.Namespace) -> int:
    device = _device(options.device)
    on_cpu = device.type == "cpu"
    dtype = options.dtype or ("float32" if on_cpu else "float16")
    length = options.length or (1024 if on_cpu else 4096)
    shape = options.batch, options.heads, length, options.dim
    if options.batch * length**2 > _MOST_CELLS:
        raise UserError(
            f"PyTorch's dense mask would have over {_MOST_CELLS} cells. Lower --length or --batch."
        )
    generator = torch.Generator().manual_seed(0)
    try:
        drawn = torch.randn(4, *shape, generator=generator).to(getattr(torch, dtype))
        *inputs, d_out = drawn.to(device)
    except RuntimeError as error:
        raise UserError(f"Tensors of shape {shape} do not fit: {first_line(error)}") from error

    q = inputs[0]
    names = [name for name in BACKENDS if name != "reference" and _serves(name, q)]
    print(f"{device}, {dtype}, (batch, heads, length, dim) = {shape}, forward and backward.")
    print(f'The default here is "{choose_backend(None, q, q)}". A ratio over 1 beats PyTorch.\n')
    _print_row("mask", ["PyTorch", *names])
    faults = []
    for label, mask in _masks(options.batch, length).items():
        expected = _in_float64(inputs, d_out, mask)
        theirs = _seconds(_pytorch_attention(label, mask, device), inputs, d_out)
        cells = [f"{theirs * 1e3:.2f} ms"]
        for name in names:
            ours = functools.partial(attention, mask=mask, backend=name)
            if fault := _fault(ours, inputs, d_out, expected, _TOLERANCES[dtype]):
                faults.append(f'"{name}" on {label}: {fault}')
            cells.append("FAILED" if fault else f"{theirs / _seconds(ours, inputs, d_out):.2f}x")
        _print_row(label, cells)
    passed = "Outputs and gradients agree with float64, on one head of the last sequence."
    print("", *(faults or [passed]), sep="\n")
    return 1 if faults else 0


def _device(name: str | None) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name is None:
        return accelerator or torch.device("cpu")
    present = ["cpu"]
    if accelerator:
        numbers = range(torch.accelerator.device_count())
        present += [accelerator.type, *(f"{accelerator.type}:{number}" for number in numbers)]
    if name not in present:
        raise UserError(f"--device is {name!r}, but this PyTorch has only: {', '.join(present)}.")
    return torch.device(name)


def _serves(backend: str, q: Tensor) -> bool:
    if backend == "triton" and q.is_cpu:  # its interpreter is for tests, and takes hours
        return False
    try:
        choose_backend(backend, q, q)
    except ValueError:
        return False
    return True


def _masks(batch: int, length: int) -> dict[str, Mask]:
    """The masks to race on. Each row sees a key, since PyTorch's kernels differ on empty rows."""
    causal = builders.causal(length)
    padding = builders.valid_lengths(
        [math.ceil(length * (1 - sequence / batch)) for sequence in range(batch)], length
    )
    document_lengths = math.ceil(length / 5) + torch.arange(batch)[:, None]
    return {
        "causal": causal,
        "padding": padding,
        "padding, causal": padding & causal,
        "documents": builders.documents(torch.arange(length) // document_lengths) & causal,
        "window": builders.window(length, left=length // 8, right=0),
    }


def _pytorch_attention(label: str, mask: Mask, device: torch.device) -> _Attend:
    """The SDPA call that a user would write, with its dense mask built already."""
    if label == "causal":
        return functools.partial(scaled_dot_product_attention, is_causal=True)
    cells = (mask[:, :, :1] if label == "padding" else mask).to(device).to_dense()
    return functools.partial(scaled_dot_product_attention, attn_mask=cells)


def _step(attend: _Attend, inputs: Sequence[Tensor], d_out: Tensor) -> list[Tensor]:
    """Return the output and the gradients of `q`, `k` and `v`, once the device has finished."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = attend(*leaves)
    gradients = torch.autograd.grad(out, leaves, d_out)
    if not out.is_cpu:
        torch.accelerator.synchronize(out.device)
    return [out.detach(), *gradients]


def _seconds(attend: _Attend, inputs: Sequence[Tensor], d_out: Tensor) -> float:
    step = functools.partial(_step, attend, inputs, d_out)
    step()
    return min(timeit.repeat(step, number=1, repeat=_REPEATS))


def _checked_part(x: Tensor) -> Tensor:
    return x[-1:, -1:].cpu().double()


def _in_float64(inputs: Sequence[Tensor], d_out: Tensor, mask: Mask) -> list[Tensor]:
    """What `_step` should give for the checked head, by the reference back end on the CPU."""
    q, k, v = map(_checked_part, inputs)
    d_out = _checked_part(d_out)
    steps = []
    for start in range(0, q.shape[2], _CHECKED_ROWS):
        rows = slice(start, start + _CHECKED_ROWS)
        attend = functools.partial(attention, mask=mask[-1, :, rows], backend="reference")
        steps.append(_step(attend, [q[:, :, rows], k, v], d_out[:, :, rows]))
    out, d_q, d_k, d_v = zip(*steps, strict=True)
    return [torch.cat(out, 2), torch.cat(d_q, 2), torch.stack(d_k).sum(0), torch.stack(d_v).sum(0)]


def _fault(
    attend: _Attend,
    inputs: Sequence[Tensor],
    d_out: Tensor,
    expected: list[Tensor],
    tolerance: float,
) -> str | None:
    """Say what is wrong with the results of `attend`, if anything is."""
    try:
        results = _step(attend, inputs, d_out)
    except Exception as error:  # a kernel that no GPU has run may fail in any way
        return f"{type(error).__name__}: {first_line(error)}"
    for name, result, exact in zip(
        ("the output", "dq", "dk", "dv"), results, expected, strict=True
    ):
        distance = (_checked_part(result) - exact).abs().max().item()
        if not distance <= tolerance * max(exact.abs().max().item(), 1):
            return f"{name} is off by {distance:.2g}"
    return None


def _print_row(label: str, cells: Sequence[str]) -> None:
    print(f"{label:16}", *(cell.rjust(_WIDTH) for cell in cells), sep="", flush=True)
