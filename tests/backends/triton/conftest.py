import pytest
import torch

from tests.interpreter import require_triton
from tests.support import qkv


@pytest.fixture(autouse=True)
def _triton():
    require_triton()


@pytest.fixture
def draw(device):
    """Like `qkv`, in float16 unless told otherwise: its blocks are the largest, and the fewest."""

    def tensors(*sizes, dtype=torch.float16, **more):
        return {name: x.to(device) for name, x in qkv(*sizes, dtype, **more).items()}

    return tensors
