"""Seeded random score functions. They are plain PyTorch, so on dense tensors they are an oracle."""

import random

import torch

# `{i}` is an integer, `{f}` a float and `{c}` a condition. No float is compared or rounded unless
# it is exact in float32, so that rounding cannot choose another branch.
INTEGERS = [
    "({i} + {i})", "({i} - {i})", "(kv_idx - q_idx)", "(q_idx + 3 - kv_idx)", "({i} * {n})",
    "({i} // {n})", "({i} % {n})", "({i} // -{n})", "({i} % -{n})", "(-{i})", "abs({i})",
    "{i}.clamp(-{n}, {n})", "torch.minimum({i}, {i})", "torch.maximum({i}, {i})", "({i} & {i})",
    "({i} | {n})", "(~{i})", "torch.where({c}, {i}, {i})", "{c}.long()", "{i}.int()",
    "({i} % 5) ** 2", "ids[batch, kv_idx]", "ids[batch][q_idx % len(ids[0])]",
    "ids[0, {i} % 1 - 1]", "torch.div({i}, {n}, rounding_mode='trunc')",
]  # fmt: skip
CONDITIONS = [
    "({i} < {i})", "({i} >= {n})", "({i} == {i})", "({i} != {n})", "(q_idx >= kv_idx)",
    "({c} & {c})", "({c} | {c})", "(~{c})", "(per_key[kv_idx] > 0)", "flags[q_idx, kv_idx]",
]  # fmt: skip
FLOATS = [
    "({f} + {f})", "({f} - {f})", "({f} * {f}.tanh())", "({f} / (1 + {f}.abs()))", "(-{f})",
    "({x} * {f})", "({x} - {f})", "torch.where({c}, {f}, {f})", "torch.where({c}, {x}, {f})",
    "{f}.clamp(min=-{x})", "torch.clamp({f}, -{x}, {x})", "torch.minimum({f}, {f})",
    "{f}.maximum({f})", "torch.exp(-{f}.abs())", "{f}.tanh().exp2()", "({x} + {f}.abs()).log()",
    "torch.sigmoid({f})", "(1 + {f}.abs()).sqrt()", "{f}.sin()", "torch.cos({f})",
    "{f}.tanh() ** 3", "(1 + {f}.abs()) ** -{x}", "{x} ** {f}.sigmoid()", "({i} % 7 / 4)",
    "table[head, {i} % 9]", "table[head][{i}.clamp(-9, 8)]", "table[-1, {i} % 9]",
    "(per_head[head] * ({i} % 5))", "({f} * {c})",
]  # fmt: skip
LEAVES = {
    "i": ["batch", "head", "q_idx", "kv_idx", "q_idx", "kv_idx"],
    "c": ["(q_idx > kv_idx)", "(kv_idx % 3 == 0)", "(head == 0)"],
    "f": [
        "score", "score", "score", "per_head[head]", "per_key[kv_idx]", "(gain * score)",
        "per_row[batch, head, q_idx]", "per_cell[q_idx, kv_idx]",
        "table[head, (kv_idx - q_idx).clamp(-4, 4) + 4]",
    ],
}  # fmt: skip
RULES = {"i": INTEGERS, "c": CONDITIONS, "f": FLOATS}


def _expand(rng, text, depth):
    head, *holes = text.split("{")
    for hole in holes:
        kind, rest = hole[0], hole[2:]
        if kind in "nx":
            part = str(rng.randint(1, 6) if kind == "n" else rng.choice([0.3, 0.75, 1.5]))
        else:
            choices = RULES[kind] if depth and rng.random() < 0.8 else LEAVES[kind]
            part = f"({_expand(rng, rng.choice(choices), max(depth - 1, 0))})"
        head += part + rest
    return head


def random_expression(seed, shape, depth=3):
    """The source of a new score for scores of `shape`, and the tensors that it names."""
    rng, (batch, heads, q_len, kv_len) = random.Random(seed), shape
    top = rng.choice(
        ["score + {f}", "score / 2 + {f}", "torch.where({c}, score + {f}, -torch.inf)"]
    )
    source = _expand(rng, top, depth)
    generator = torch.Generator().manual_seed(seed)
    sizes = {
        "gain": (),
        "per_head": (heads,),
        "per_key": (kv_len,),
        "per_row": (batch, heads, q_len),
        "per_cell": (q_len, kv_len),
        "table": (heads, 9),
    }
    tensors = {name: torch.randn(size, generator=generator) for name, size in sizes.items()}
    tensors["ids"] = torch.randint(-4, 9, (batch, kv_len), generator=generator, dtype=torch.int32)
    tensors["flags"] = torch.rand(q_len, kv_len, generator=generator) < 0.5
    return source, {name: x for name, x in tensors.items() if name in source}


def score_function(source, tensors):
    """The function that returns `source`. It also takes whole tensors that broadcast."""
    # On whole tensors, `x[i][j]` would index the first axis twice.
    whole = source.replace("[batch][", "[batch, ").replace("[head][", "[head, ")

    def score_mod(score, batch, head, q_idx, kv_idx):
        names = {name: x.to(score.device) for name, x in tensors.items()}
        names |= {"score": score, "batch": batch, "head": head, "q_idx": q_idx, "kv_idx": kv_idx}
        return eval(whole if score.shape else source, {"torch": torch, **names})

    return score_mod


def on_dense(score_mod, scores):
    """A score function of whole `(batch, heads, q_len, kv_len)` scores."""
    positions = torch.meshgrid(*[torch.arange(size) for size in scores.shape], indexing="ij")
    return score_mod(scores, *positions).to(scores.dtype).expand_as(scores)
