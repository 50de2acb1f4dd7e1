import re
from pathlib import Path

import pytest
import torch

from keyspan.backends.cpu.host import LANES
from tests import gpus


def test_info_tells_the_state_of_this_process(keyspan):
    code, out, _ = keyspan("info")
    facts = dict(re.split(r"  +", line, maxsplit=1) for line in out.splitlines())
    assert code == 0
    assert torch.__version__.startswith(facts["torch"])
    assert facts["threads"] == str(torch.get_num_threads())
    assert facts["back end"].startswith('"cpu" for cpu tensors')
    assert facts["vector width"].startswith(f"{32 * LANES} bits")
    assert Path(facts["kernel cache"]).is_dir()


@pytest.mark.parametrize(
    ("platform", "said"),
    [
        ("cuda", '"sdpa", with varlen_attn; "triton", once it has checked itself, for softcap'),
        ("rocm", '"sdpa", without varlen_attn; "portable" for softcap'),
        ("mps", '"sdpa", without varlen_attn; "portable" for softcap'),
    ],
)
def test_info_says_what_a_gpu_gets(keyspan, monkeypatch, platform, said):
    if "triton" in said:
        pytest.importorskip("triton")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("meta"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    with gpus.pretend(platform):
        assert re.search(f"^meta:0 +{said}", keyspan("info").out, re.M)
