"""`keyspan info` prints what a bug report needs."""

import argparse
import platform
from importlib import metadata

import torch

from keyspan.backends import devices
from keyspan.functional.choice import CHECKED_TRITON, choose_backend
from keyspan.mask.pictures.grid import printable

SUMMARY = "Print versions, the back end in use, vector width, threads and the cache's place."

_PACKAGES = ("keyspan", "torch", "numba", "numpy", "triton", "transformers", "matplotlib")


def add_options(parser: argparse.ArgumentParser) -> None:
    """This command takes no options."""


def run(options: argparse.Namespace) -> int:
    from numba import config
    from numba.core.codegen import ll

    from keyspan.backends.cache import describe_folder
    from keyspan.backends.cpu.host import LANES

    facts = {name: _version(name) for name in _PACKAGES} | {
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "processor": config.CPU_NAME or ll.get_host_cpu_name(),
        **_backends(),
        "vector width": f"{32 * LANES} bits, {LANES} float32s",
        "threads": str(torch.get_num_threads()),
        "kernel cache": describe_folder(),
    }
    for name, fact in facts.items():
        print(f"{name:14}{printable(fact)}")
    return 0


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _backends() -> dict[str, str]:
    """Say what calls get by default on the CPU, and on each GPU."""
    on_cpu = torch.empty(1, 1, 1, 64, dtype=torch.float32, device="cpu")
    facts = {"back end": f'"{choose_backend(None, on_cpu, on_cpu)}" for cpu tensors'}
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        for number in range(torch.accelerator.device_count()):
            device = torch.device(accelerator.type, number)
            facts[str(device)] = _on_gpu(on_cpu.to(device, torch.float16))
    return facts


def _on_gpu(x: torch.Tensor) -> str:
    varlen = "with" if devices.has_flash(x, x, x) else "without"
    rest = choose_backend(None, x, x, "softcap")
    rest = '"triton", once it has checked itself,' if rest == CHECKED_TRITON else f'"{rest}"'
    return (
        f'"{choose_backend(None, x, x)}", {varlen} varlen_attn; '
        f"{rest} for softcap, sinks, score_mod and return_lse"
    )
