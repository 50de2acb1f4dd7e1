"""What tests in several folders share."""

import os
import random
import subprocess
import sys
import textwrap
from pathlib import Path

import torch

import keyspan as ks
from tests import oracle
from tests.score.expressions import random_expression, score_function

ROOT = Path(__file__).parent.parent


def run_python(code, memory_gb=8, cpu_seconds=120, env=None):
    """Run `code` in a new process, under caps on its data and its time. Return what it prints."""
    caps = ""
    if sys.platform == "linux":  # Windows has no such caps, and macOS refuses the one on data
        caps = (
            "import resource\n"
            f"resource.setrlimit(resource.RLIMIT_DATA, ({int(memory_gb * 2**30)},) * 2)\n"
            f"resource.setrlimit(resource.RLIMIT_CPU, ({cpu_seconds},) * 2)\n"
        )
    paths = {"PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT)])}
    done = subprocess.run(
        [sys.executable, "-c", caps + textwrap.dedent(code)],
        env=os.environ | paths | (env or {}),
        capture_output=True,
        text=True,
        timeout=10 * cpu_seconds,
    )
    assert done.returncode == 0, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def same_bits(a, b):
    """Whether two tensors are equal bit for bit, the signs of zeros included."""
    return a.shape == b.shape and torch.equal(
        *(x.flatten().clone().view(torch.uint8) for x in (a, b))
    )


def results(function, tensors, d_out=None, **options):
    """The output, lse and gradients of `function(**tensors, **options)`, by name.

    The gradients that flow in are drawn from a fixed seed, unless `d_out` is the output's.
    """
    leaves = {name: x.detach().requires_grad_() for name, x in tensors.items()}
    torch.manual_seed(1)
    outputs = function(**leaves, **options)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    draw = torch.Generator().manual_seed(2)
    flowing = [torch.randn(x.shape, generator=draw).bfloat16().to(x) for x in outputs]
    flowing[0] = flowing[0] if d_out is None else d_out.to(outputs[0])
    gradients = torch.autograd.grad(outputs, list(leaves.values()), flowing, materialize_grads=True)
    named = dict(zip(("out", "lse"), (x.detach() for x in outputs), strict=False))
    return named | dict(zip(leaves, gradients, strict=True))


TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2.4e-2}


def assert_matches_reference(attend, tensors, definition=oracle.attention, **options):
    """Compare with the float64 oracle, relative to the largest number in each result."""
    got = results(attend, tensors, **options)
    exact = {name: x.double() for name, x in tensors.items()}
    # These options say where a call runs, not what it computes.
    options = {name: x for name, x in options.items() if name not in ("backend", "group")}
    if isinstance(options.get("mask"), ks.Mask):
        options["mask"] = options["mask"].to_dense()
    want = results(definition, exact, seed_device=getattr(attend, "device", "cpu"), **options)
    for name, value in want.items():
        assert name == "lse" or got[name].dtype == tensors.get(name, tensors["q"]).dtype
        size = max(1.0, value.nan_to_num(0, 0, 0).abs().max().item()) if value.numel() else 1.0
        torch.testing.assert_close(
            got[name].double(),
            value,
            rtol=0,
            atol=TOLERANCE[tensors["q"].dtype] * size,
            msg=lambda text, name=name: f"{name}: {text}",
        )


def qkv(batch, heads, q_len, kv_len, dim, dtype=torch.float32, kv_heads=None, v_dim=None):
    keys = batch, kv_heads or heads, kv_len
    shapes = {"q": (batch, heads, q_len, dim), "k": (*keys, dim), "v": (*keys, v_dim or dim)}
    return {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}


def random_mask(rng, batch, heads, q_len, kv_len):
    bounds = torch.randint(kv_len + 1, (2, batch, rng.choice([1, heads]), q_len, 2))
    makers = [
        lambda: ks.causal(q_len, kv_len),
        lambda: ks.window(q_len, kv_len, left=rng.randrange(80), right=rng.randrange(20)),
        lambda: ks.valid_lengths(torch.randint(kv_len + 1, (batch,)), q_len, kv_len),
        lambda: ks.padding(torch.rand(batch, kv_len) < 0.8, q_len),
        lambda: ks.Mask.from_spans(*bounds, kv_len),
        lambda: ks.Mask.from_dense(torch.rand(1, heads, q_len, kv_len) < rng.random() ** 3),
    ]
    a, b = rng.choice(makers)(), rng.choice(makers)()
    cells = torch.rand([rng.choice([1, size]) for size in (batch, heads, q_len, kv_len)]) < 0.7
    return rng.choice([None, cells, a, a, a & b, a | b, ~a, b.to_dense()])


def random_call(seed, dtype, lengths=(1, 3, 8, 17, 64, 70, 130), dims=(1, 8, 16, 24, 64, 80)):
    """Tensors and options of `ks.attention`, with any shapes, strides, mask and features."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    batch, kv_heads, group = rng.choice([1, 2]), rng.choice([1, 2]), rng.choice([1, 1, 2, 3])
    heads, q_len, kv_len = kv_heads * group, rng.choice(lengths), rng.choice(lengths)
    tensors = qkv(batch, heads, q_len, kv_len, rng.choice(dims), dtype, kv_heads, rng.choice(dims))
    if rng.random() < 0.4:
        bias = torch.randn([rng.choice([1, size]) for size in (batch, heads, q_len, kv_len)])
        hidden = torch.rand(bias.shape) < rng.choice([0, 0.3])
        tensors["bias"] = bias.masked_fill(hidden, -torch.inf).to(dtype)
    for name, x in tensors.items():
        order = rng.choice([(0, 1, 2, 3), (0, 2, 1, 3), (0, 1, 3, 2), (2, 1, 0, 3)])
        tensors[name] = x.permute(order).contiguous().permute(order)
        if rng.random() < 0.2:
            tensors[name] = torch.stack([x, x * torch.nan], -1)[..., 0]
    if rng.random() < 0.3:
        tensors["sinks"] = torch.randn(heads).to(dtype)
    expression = random_expression(seed, (batch, heads, q_len, kv_len), depth=2)
    return tensors, {
        "mask": random_mask(rng, batch, heads, q_len, kv_len),
        "scale": rng.choice([None, None, 0.3, -0.2]),
        "softcap": rng.choice([None, None, 2.0]),
        "dropout": rng.choice([0.0, 0.0, 0.3]),
        "return_lse": rng.random() < 0.5,
        "score_mod": score_function(*expression) if rng.random() < 0.25 else None,
    }
