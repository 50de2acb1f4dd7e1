"""Memory at 131,072 tokens, and the time to the first result, each in a new process."""

import os
import subprocess
import sys
import tempfile

FIRST_CALL = """
import time, torch, keyspan as ks
q = torch.randn(2, 4, 200, 64, requires_grad=True)
start = time.perf_counter()
out = ks.attention(q, q, q, ks.causal(200))
middle = time.perf_counter()
out.sum().backward()
print(f"forward {middle - start:.2f} s, with backward {time.perf_counter() - start:.2f} s")
"""

MEMORY = """
import resource, torch, keyspan as ks

def step(n):
    q, k, v = (torch.randn(1, 1, n, 64, requires_grad=True) for _ in range(3))
    out = ks.attention(q, k, v, ks.window(n, left=255, right=0))
    out.backward(torch.randn_like(out))
    return 8 * q.nbytes, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

_, before = step(300)
needed, peak = step(131_072)
print(f"{(peak - before) / 2**20:.0f} MiB, {(peak - before) / needed:.2f}× the 8 tensors")
"""


def run(code, cache):
    environment = os.environ | {"NUMBA_CACHE_DIR": cache}
    return subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).strip()


def main():
    with tempfile.TemporaryDirectory() as cache:
        print("first call, empty cache:", run(FIRST_CALL, cache))
        print("first call, from the cache:", run(FIRST_CALL, cache))
        print("window 256, forward + backward:", run(MEMORY, cache))
