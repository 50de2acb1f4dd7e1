"""How one head's work divides among 64 threads, measured on any number of cores.

`work` is the processor time of a pass on 64 threads over that on one, with threads that sleep while
they wait. `longest` is the longest of the 64 threads' tasks, as a share of them all: the pass can
keep about one over that many cores busy.
"""

import ctypes
import os
import subprocess
import sys
import threading
import time
from unittest import mock

import torch

import keyspan as ks
from benchmarks.cases import draw
from keyspan.backends.cpu import threads

THREADS = 64


def masks():
    for n in 8192, 32768:
        sinks = ks.valid_lengths([4], n) & ks.causal(n)
        yield f"{n}, 4 sinks and a window of 256", sinks | ks.window(n, left=255, right=0)
    yield "32768, 4 sinks and a window of 1024", sinks | ks.window(n, left=1023, right=0)
    yield "32768, documents of 1000", ks.documents(torch.arange(n) // 1000) & ks.causal(n)
    yield "8192, causal", ks.causal(8192)


def processor_seconds(step, thread_count):
    torch.set_num_threads(thread_count)
    step()  # which also starts the threads
    start = time.process_time()
    step()
    return time.process_time() - start


def task_seconds(step):
    """Run all tasks on one thread, while this one watches the kernel's counter of tasks."""
    starts = {}

    def run_watched(kernel, arguments, count, keep_alive):
        function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(kernel.address)
        worker = threading.Thread(target=function, args=(arguments,))
        worker.start()
        clock = time.pthread_getcpuclockid(worker.ident)
        while worker.is_alive():
            try:
                starts.setdefault(arguments[0], time.clock_gettime(clock))
            except OSError:  # it has just ended
                break
            os.sched_yield()
        worker.join()

    with mock.patch.object(threads, "run", run_watched):
        step()
    return torch.tensor(sorted(starts.values()), dtype=torch.float64).diff()


def measure(label, mask):
    inputs = [x.requires_grad_() for x in draw((1, 1, mask.shape[2], 64))]
    out = ks.attention(*inputs, mask)
    d_out = torch.randn_like(out)
    passes = {
        "forward": lambda: ks.attention(*inputs, mask),
        "backward": lambda: torch.autograd.grad(out, inputs, d_out, retain_graph=True),
    }
    cells = []
    for name, step in passes.items():
        turns = [[processor_seconds(step, count) for count in (1, THREADS)] for _ in range(4)]
        alone, together = map(min, zip(*turns, strict=True))
        longest = min(float(x.max() / x.sum()) for x in (task_seconds(step) for _ in range(3)))
        cells.append(f"{name} work {together / alone:4.2f}×, longest {longest:5.1%}")
    print(f"{label:40}{'   '.join(cells)}", flush=True)


def main():
    environment = os.environ | {"OMP_WAIT_POLICY": "passive"}  # which OpenMP reads as it loads
    subprocess.run([sys.executable, "-m", "benchmarks.scaling"], env=environment, check=True)


if __name__ == "__main__":
    for label, mask in masks():
        measure(label, mask)
