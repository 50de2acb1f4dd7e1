import re
from pathlib import Path

import torch

from keyspan.backends.cpu.host import LANES


def test_info_tells_the_state_of_this_process(keyspan):
    code, out, _ = keyspan("info")
    facts = dict(re.split(r"  +", line, maxsplit=1) for line in out.splitlines())
    assert code == 0
    assert torch.__version__.startswith(facts["torch"])
    assert facts["threads"] == str(torch.get_num_threads())
    assert facts["back end"].startswith('"cpu" for cpu tensors')
    assert facts["vector width"].startswith(f"{32 * LANES} bits")
    assert Path(facts["kernel cache"]).is_dir()
