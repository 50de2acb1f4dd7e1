"""The contract suite runs once for each back end. `--device cuda` runs it on a GPU."""

import pytest
import torch

import keyspan as ks

DTYPES = {
    "cpu": [torch.float32, torch.bfloat16, torch.float16],
    "portable": [torch.float32, torch.bfloat16, torch.float16, torch.float64],
    "reference": [torch.float32],
}


@pytest.fixture(params=list(DTYPES))
def backend(request):
    return request.param


@pytest.fixture(params=DTYPES["portable"], ids=lambda dtype: str(dtype)[6:])
def dtype(request, backend):
    if request.param not in DTYPES[backend]:
        pytest.skip(f"{backend} is not run in {request.param}")
    return request.param


@pytest.fixture
def device(request):
    return torch.device(request.config.getoption("--device"))


@pytest.fixture
def attend(backend, device):
    """`ks.attention` on this back end and device, from CPU tensors to CPU tensors."""

    def move(x, where):
        return x.to(where) if isinstance(x, torch.Tensor) else x

    def call(*arguments, **options):
        options = {"backend": backend} | {name: move(x, device) for name, x in options.items()}
        result = ks.attention(*(move(x, device) for x in arguments), **options)
        return tuple(x.cpu() for x in result) if isinstance(result, tuple) else result.cpu()

    return call
