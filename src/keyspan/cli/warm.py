"""`keyspan warm` compiles the CPU kernels ahead of their first call."""

import argparse

import torch

from keyspan.cli.terminal import UserError
from keyspan.functional.attention import attention
from keyspan.functional.softmax import masked_softmax
from keyspan.mask.builders import causal
from keyspan.mask.pictures.grid import printable

SUMMARY = "Compile every CPU kernel into the cache, as when you build a container image."

_LENGTH = 32  # too many queries for the decoding kernel


def add_options(parser: argparse.ArgumentParser) -> None:
    """This command takes no options."""


def run(options: argparse.Namespace) -> int:
    from keyspan.backends import cache
    from keyspan.backends.cpu import threads

    # One compiled kernel serves all types, shapes and features, so one call of each is enough.
    x = torch.zeros(1, 1, _LENGTH, _LENGTH, requires_grad=True)
    mask = causal(_LENGTH)
    for form in mask, mask.to_dense():
        attention(x, x, x, form, backend="cpu").sum().backward()
    attention(x[:, :, :1], x, x, backend="cpu")
    masked_softmax(x, mask)
    threads.openmp()
    if cache.write_errors:
        raise UserError(
            f"The kernels could not be saved ({cache.write_errors[0]}). "
            "Set NUMBA_CACHE_DIR to a folder that can be written."
        )
    print(f"The kernels are in {printable(cache.describe_folder())}")
    return 0
