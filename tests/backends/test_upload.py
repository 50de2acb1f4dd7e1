"""The cells that a device computes from a mask's spans."""

import pytest
import torch

import keyspan as ks
from keyspan.backends import upload
from keyspan.mask.core import spans_of

MASKS = {
    "one span a row": lambda: ks.causal(9) & ks.valid_lengths([4, 0, 9], 9),
    "several spans": lambda: ks.Mask.from_dense(torch.rand(2, 3, 7, 5) < 0.4),
    "shared rows": lambda: ks.padding(torch.rand(2, 60) < 0.5, 40),
    "clipped rows": lambda: ks.padding(torch.rand(2, 60) < 0.5) & ks.causal(60),
    "no keys": lambda: ks.causal(3, 0),
}


@pytest.mark.parametrize("kind", MASKS)
def test_a_device_computes_the_cells_from_spans_that_are_copied_once(kind, device, monkeypatch):
    mask = MASKS[kind]()
    with torch.inference_mode():
        first = upload.dense_on_device(spans_of(mask), device)
    monkeypatch.delattr(upload, "upload")
    second = upload.dense_on_device(spans_of(mask), device)
    assert torch.equal(first.cpu(), mask.to_dense())
    assert torch.equal(second.cpu(), mask.to_dense())
