"""The contract suite runs once for each back end. `--device cuda` or `mps` runs it on a GPU."""

import contextlib

import pytest
import torch

import keyspan as ks
from tests import gpus
from tests.interpreter import require_triton

SUMMED_IN_FLOAT32 = [torch.float32, torch.bfloat16, torch.float16]
EVERY_DTYPE = [*SUMMED_IN_FLOAT32, torch.float64]

# By device, the back ends that run there and their dtypes. On the CPU, Triton's interpreter runs
# the GPU's kernels; it multiplies bfloat16 wrongly. "sdpa as on cuda" takes the paths of an
# NVIDIA GPU, with stand-ins for its varlen kernels.
DTYPES = {
    "cpu": {
        "cpu": SUMMED_IN_FLOAT32,
        "sdpa": EVERY_DTYPE,
        "sdpa as on cuda": SUMMED_IN_FLOAT32,
        "portable": EVERY_DTYPE,
        "triton": [torch.float32, torch.float16],
        "reference": [torch.float32],
    },
    "cuda": {
        "sdpa": EVERY_DTYPE,
        "portable": EVERY_DTYPE,
        "triton": SUMMED_IN_FLOAT32,
        "reference": [torch.float32],
    },
    "mps": {"sdpa": SUMMED_IN_FLOAT32, "portable": SUMMED_IN_FLOAT32},
}

BEYOND_SDPA = ("softcap", "score_mod", "sinks", "return_lse")

# The interpreter computes with NumPy, which warns of the NaN and Inf that these tests put in.
QUIET = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")


@pytest.fixture(
    params=[pytest.param(name, marks=QUIET if name == "triton" else ()) for name in DTYPES["cpu"]]
)
def backend(request, device):
    if request.param not in DTYPES[device.type]:
        pytest.skip(f"{request.param} does not run on {device}")
    if request.param == "triton":
        require_triton()
    with gpus.pretend("cuda") if request.param == "sdpa as on cuda" else contextlib.nullcontext():
        yield request.param


@pytest.fixture(params=EVERY_DTYPE, ids=lambda dtype: str(dtype)[6:])
def dtype(request, backend, device):
    if request.param not in DTYPES[device.type][backend]:
        pytest.skip(f"{backend} is not run in {request.param} on {device}")
    return request.param


@pytest.fixture
def attend(backend, device):
    """`ks.attention` on this back end and device, from CPU tensors to CPU tensors."""

    def move(x, where):
        return x.to(where) if isinstance(x, torch.Tensor) else x

    def call(*arguments, **options):
        if call.is_sdpa and any(name in options for name in BEYOND_SDPA):
            pytest.skip("PyTorch's kernels lack a feature of this call")
        options = {"backend": backend.split()[0]} | {
            name: move(x, device) for name, x in options.items()
        }
        result = ks.attention(*(move(x, device) for x in arguments), **options)
        return tuple(x.cpu() for x in result) if isinstance(result, tuple) else result.cpu()

    def supported(arguments):
        """`arguments` without those that the back end lacks."""
        return {
            name: x for name, x in arguments.items() if not (call.is_sdpa and name in BEYOND_SDPA)
        }

    call.device, call.is_sdpa, call.supported = device, backend.startswith("sdpa"), supported
    return call
