"""The contract suite runs once for each back end. `--device cuda` or `mps` runs it on a GPU."""

import pytest
import torch

import keyspan as ks

SUMMED_IN_FLOAT32 = [torch.float32, torch.bfloat16, torch.float16]
EVERY_DTYPE = [*SUMMED_IN_FLOAT32, torch.float64]

# By device, the back ends that run there and their dtypes. On the CPU, Triton's interpreter runs
# the GPU's kernels; it multiplies bfloat16 wrongly.
DTYPES = {
    "cpu": {
        "cpu": SUMMED_IN_FLOAT32,
        "portable": EVERY_DTYPE,
        "triton": [torch.float32, torch.float16],
        "reference": [torch.float32],
    },
    "cuda": {"portable": EVERY_DTYPE, "triton": SUMMED_IN_FLOAT32, "reference": [torch.float32]},
    "mps": {"portable": SUMMED_IN_FLOAT32},
}

# The interpreter computes with NumPy, which warns of the NaN and Inf that these tests put in.
QUIET = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")


@pytest.fixture(params=["cpu", "portable", pytest.param("triton", marks=QUIET), "reference"])
def backend(request, device):
    if request.param not in DTYPES[device.type]:
        pytest.skip(f"{request.param} does not run on {device}")
    if request.param == "triton":
        pytest.importorskip("triton")
    return request.param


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
        options = {"backend": backend} | {name: move(x, device) for name, x in options.items()}
        result = ks.attention(*(move(x, device) for x in arguments), **options)
        return tuple(x.cpu() for x in result) if isinstance(result, tuple) else result.cpu()

    call.device = device
    return call
