"""Draw the pictures of the docs, and write docs/gallery.md: `python tools/gallery.py`."""

import inspect
import io
import itertools
from pathlib import Path

import torch
from matplotlib import pyplot
from PIL import Image

import keyspan as ks
from keyspan import plot
from keyspan.leaks import check_leaks
from keyspan.mask import builders
from keyspan.mask.pictures.figures import number_rows

DOCS = Path(__file__).parents[1] / "docs"

BUILDERS = {
    "causal": "ks.causal(12)",
    "valid_lengths": "ks.valid_lengths([8], 12)",
    "padding": "ks.padding([[0] * 3 + [1] * 9], rows=True)",
    "window": "ks.window(12, left=3, right=0)",
    "documents": "ks.documents([[1] * 4 + [2] * 6 + [0] * 2], pad=0)",
    "prefix_lm": "ks.prefix_lm([5], 12)",
    "full": "ks.full(12)",
    "chunked": "ks.chunked(4, 12)",
    "dilated": "ks.dilated(2, 12, left=3, right=0)",
    "global_tokens": "ks.global_tokens([[1] + [0] * 6 + [1] + [0] * 4])",
    "shared_prefix": "ks.shared_prefix([[0] * 4 + [1] * 4 + [2] * 4])",
    "tree": "ks.tree([[-1, 0, 0, 1, 1, 2, 2, 3]], 12)",
    "neighborhood": "ks.neighborhood(5, 5, size=3)",
    "block_diffusion": "ks.block_diffusion(2, 6)",
    "varlen": "ks.varlen([0, 3, 5, 12], [0, 4, 8, 15], causal=True)",
    "selected": "ks.selected([[0, -1], [0, 2], [3, 1], [1, 4], [5, 0], [2, 5]], 12, block=2)",
    "paged": "ks.paged([[3, 0, 2]], [8], 8, 12, page_size=3)",
}
COMBINED = {
    "packed": (
        "A decoder over packed documents.",
        "ks.documents([[1] * 5 + [2] * 7]) & ks.causal(12)",
    ),
    "longformer": (
        "Longformer: a window, and a token that all see.",
        "ks.window(12, left=1, right=1) | ks.global_tokens([[1] + [0] * 11])",
    ),
    "streaming": (
        "A sliding window that keeps the first two keys.",
        "(ks.window(12, left=2, right=0) | ks.valid_lengths([2], 12)) & ks.causal(12)",
    ),
}


def rule(name: str) -> str:
    return inspect.getdoc(getattr(builders, name)).splitlines()[0]


def page() -> str:
    def section(name: str, title: str, words: str, code: str) -> str:
        return f"### {title}\n\n{words}\n\n```python\n{code}\n```\n\n![{name}](images/{name}.png)\n"

    return "\n".join(
        [
            "# Gallery\n",
            "Each row is a query and each column a key; blue is visible.\n"
            "[Masks](masks.md) has the arguments. `python tools/gallery.py` makes this page.\n",
            "```python\nimport keyspan as ks\n```\n",
            "## Builders\n",
            *(section(name, f"`{name}`", rule(name), code) for name, code in BUILDERS.items()),
            "## Combinations\n",
            *(section(name, name.capitalize(), *entry) for name, entry in COMBINED.items()),
        ]
    )


def thumbnail(code: str):
    figure, ax = pyplot.subplots(figsize=(2, 2))
    eval(code, {"ks": ks}).plot(ax=ax)
    ax.set_axis_off()
    return figure


def idea():
    """The three sentences: one number a row says what the whole square of bools says."""
    padding, decoder = ks.valid_lengths([4, 2, 3], 5), ks.causal(5)
    rows = {
        "padding\nks.valid_lengths([4, 2, 3], 5)": padding,
        "decoder\nks.causal(5)": decoder,
        "both\npadding & decoder": padding & decoder,
    }
    sentences = ["time flies so fast", "it rains", "cats chase mice"]
    figure, axes = pyplot.subplots(3, 3, figsize=(7.2, 6.2), gridspec_kw={"wspace": 0.3})
    for (row, (title, mask)), b in itertools.product(enumerate(rows.items()), range(3)):
        ax, words = axes[row, b], (sentences[b].split() + ["<pad>"] * 5)[:5]
        mask[b].plot(labels=words, ax=ax)
        number_rows(ax, mask[b].row_counts().flatten().tolist())
        ax.set(xlabel="", ylabel="")
        ax.tick_params(labelbottom=False, labelleft=False, labeltop=row == 0, labelrotation=90)
        if b == 0:
            name, code = title.split("\n")
            ax.text(-1.2, 1.8, name, ha="right", size=13, weight="bold")
            ax.text(-1.2, 2.6, code, ha="right", size=9, family="monospace")
    figure.text(
        0.9,
        0.02,
        "Each row is a query. keyspan stores the number beside it, not the square,\n"
        "and skips the grey cells.",
        ha="right",
        size=11,
    )
    return figure


def packing():
    """Three padded sentences, the row that holds each prefix once, and that row's mask."""
    sentences = ["is it cold ? yes", "is it cold ? not very", "hello there"]
    slots = [(sentence.split() + [""] * 6)[:6] for sentence in sentences]
    vocabulary = list(dict.fromkeys(["", *itertools.chain(*slots)]))
    ids = torch.tensor([[vocabulary.index(word) for word in row] for row in slots])
    packed = ks.pack(ks.padding(ids != 0, rows=True) & ks.causal(6), ids)
    row = packed.gather(ids)
    figure, axes = pyplot.subplot_mosaic(
        [["batch", "mask"], ["row", "mask"]], figsize=(9.5, 3.8), width_ratios=(3, 2)
    )
    colours = ["#e5e5e5", *["#9ecae1"] * 4, "#a1d99b", *["#fdae6b"] * 2, *["#bcbddc"] * 2]
    titles = {"batch": "the batch: 18 slots", "row": "the packed row: 9 tokens"}
    for name, table in (("batch", ids), ("row", row)):
        ax = axes[name]
        for y, x in itertools.product(*map(range, table.shape)):
            token = int(table[y, x])
            ax.add_patch(pyplot.Rectangle((x, y), 0.94, 0.9, color=colours[token]))
            ax.text(x + 0.47, y + 0.45, vocabulary[token] or "pad", ha="center", va="center")
        ax.set(xlim=(0, 9), ylim=(3, 0))
        ax.set_title(titles[name], loc="left")
        ax.axis("off")
    packed.mask.plot(labels=[vocabulary[token] for token in row[0]], ax=axes["mask"])
    axes["mask"].set_title("its mask")
    return figure


def weights():
    words, generator = ["the", "cat", "sat", "on", "the", "mat"], torch.Generator().manual_seed(0)
    q, k = 1.5 * torch.randn(2, 1, 2, 6, 8, generator=generator)
    mask = ks.causal(6)
    return plot.attention_weights(ks.attention_weights(q, k, mask), mask, labels=words)


def leaks():
    def running_sum(x):  # causal, and blind to the documents
        return x.cumsum(1)

    mask = ks.documents([[1] * 4 + [2] * 6]) & ks.causal(10)
    return check_leaks(running_sum, torch.ones(1, 10), mask).plot()


def save(figure, path: Path, dpi: int = 90) -> None:
    """With a palette, which makes the files several times smaller."""
    file = io.BytesIO()
    figure.savefig(file, dpi=dpi, bbox_inches="tight")
    pyplot.close(figure)
    Image.open(file).convert("RGB").quantize(256, dither=Image.Dither.NONE).save(
        path, optimize=True
    )


def main() -> None:
    images = DOCS / "images"
    for name, code in (BUILDERS | {name: code for name, (_, code) in COMBINED.items()}).items():
        save(thumbnail(code), images / f"{name}.png")
    save(idea(), images / "idea.png", dpi=110)
    save(packing(), images / "packing.png", dpi=100)
    save(weights(), images / "weights.png")
    save(leaks(), images / "leaks.png")
    (DOCS / "gallery.md").write_text(page(), "utf-8")


if __name__ == "__main__":
    main()
