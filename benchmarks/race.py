"""The clock and the table that all benchmarks share."""

import time
from statistics import geometric_mean

import torch


def processor():
    import cpuinfo  # here, so that the GPU benchmark runs with nothing installed

    info = cpuinfo.get_cpu_info()
    name = f"{info['brand_raw']} (family {info.get('family')}, model {info.get('model')})"
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}"


def race(runners, rounds=5, repeats=1, warm_up=True):
    """The least seconds of each runner. They take turns, in both orders, after a warm-up."""
    best = dict.fromkeys(runners, float("inf"))
    for turn in range(0 if warm_up else 1, rounds + 1):
        for name in reversed(runners) if turn % 2 else runners:
            start = time.perf_counter()
            for _ in range(repeats):
                runners[name]()
            if turn:
                best[name] = min(best[name], (time.perf_counter() - start) / repeats)
    return best


def race_functions(contenders, inputs, backward=False, check=True, **options):
    """Time each `f(*inputs)`, and its gradients if `backward`, once all are seen to agree."""
    inputs = [x.detach().requires_grad_(backward) for x in inputs]
    contenders = {name: f for name, f in contenders.items() if f is not None}
    d_out = torch.randn_like(next(iter(contenders.values()))(*inputs))

    def step(f):
        out = f(*inputs)
        return (out, *torch.autograd.grad(out, inputs, d_out)) if backward else (out,)

    if check:
        ours, *others = map(step, contenders.values())
        tolerance = 1e-4 if d_out.dtype == torch.float32 else 2e-2
        for other in others:
            for a, b in zip(ours, other, strict=True):
                torch.testing.assert_close(a, b, rtol=0, atol=tolerance * b.abs().max().item())
    return race({name: lambda f=f: step(f) for name, f in contenders.items()}, **options)


def report(label, times):
    """Print keyspan's time and each peer's ratio to it. Return the fastest peer's ratio."""
    ours = times["keyspan"]
    ratios = {name: seconds / ours for name, seconds in times.items() if name != "keyspan"}
    peers = "  ".join(f"{name} {ratio:5.2f}×" for name, ratio in ratios.items())
    clock = f"{ours * 1e3:8.2f} ms" if ours > 5e-4 else f"{ours * 1e6:8.1f} µs"
    print(f"{label:52}{clock}  fastest {min(ratios.values()):5.2f}×  | {peers}", flush=True)
    return min(ratios.values())


def summarise(label, ratios):
    print(f"{label}: geometric mean {geometric_mean(ratios):.2f}×, least {min(ratios):.2f}×\n")
