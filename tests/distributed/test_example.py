import re

from benchmarks.distributed import table
from tests.distributed.support import LOOPBACK
from tests.support import ROOT, run_python


def losses(ranks):
    arguments = [
        f"--nproc-per-node={ranks}",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        str(ROOT / "examples" / "distributed.py"),
    ]
    printed = run_python(
        f"from torch.distributed.run import main; main({arguments})",
        env={"GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"},
    )
    return [float(loss) for loss in re.findall(r"loss (\S+)", printed)]


def test_the_example_learns_under_torchrun_what_one_process_does():
    one, two = losses(1), losses(2)
    assert two[-1] < two[0] / 2
    assert max(abs(a - b) for a, b in zip(one, two, strict=True)) < 1e-3


def test_the_manual_shows_the_table_that_the_benchmark_computes():
    assert table() in (ROOT / "docs" / "benchmarks.md").read_text("utf-8")
