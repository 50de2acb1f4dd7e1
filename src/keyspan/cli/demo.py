"""`keyspan demo` draws three masks, races keyspan against SDPA, and packs a padded batch."""

import argparse
import statistics

import torch

from keyspan.cli import demo_packing, training
from keyspan.cli.terminal import picture
from keyspan.mask.builders import causal, valid_lengths
from keyspan.mask.pictures.text import for_stdout

SUMMARY = "Draw three masks, train a tiny decoder with keyspan and with SDPA, and pack a batch."

STEPS = 40
_STEPS_PER_LINE = 5


def add_options(parser: argparse.ArgumentParser) -> None:
    """This command takes no options."""


def run(options: argparse.Namespace) -> int:
    _draw_masks()
    texts = training.paragraphs()
    lengths = [len(text) for text in texts]
    print(
        f"Training a byte-level decoder ({training.LAYERS} layers, {training.HEADS} heads of "
        f"{training.DIM // training.HEADS}) on Python's own documentation:\n{len(texts)} "
        f"paragraphs of {min(lengths)} to {max(lengths)} bytes, {training.BATCH} a batch, on "
        f"{torch.get_num_threads()} thread(s)."
    )
    ours = training.Trainer(training.keyspan_attention, texts)
    seconds = {name: training.attention_seconds(way, texts) for name, way in training.SDPA.items()}
    best = min(seconds, key=seconds.__getitem__)
    theirs = training.Trainer(training.SDPA[best], texts)
    print(
        "Two copies take turns, and only their attention differs. keyspan's time includes\n"
        f"building its mask. SDPA gets is_causal=True {best}, its faster way here.\n"
    )
    _race(ours, theirs, texts)
    _print_times(ours, theirs)
    print()
    demo_packing.show(texts)
    return 0


def _draw_masks() -> None:
    introduction = (
        "Three sentences of 4, 2 and 3 tokens in 5 slots. A row is a query, ■ a key it sees,\n"
        "and the number beside it is its valid length.\n"
    )
    print(for_stdout(introduction))
    padding, decoder = valid_lengths([4, 2, 3], 5), causal(5)
    for title, mask in [
        ("padding = ks.valid_lengths([4, 2, 3], 5)", padding),
        ("decoder = ks.causal(5)", decoder),
        ("padding & decoder", padding & decoder),
    ]:
        print(f"{title}\n{picture(mask)}\n")


def _race(ours: training.Trainer, theirs: training.Trainer, texts: list[bytes]) -> None:
    print(f"{'step':>4}{'keyspan loss':>15}{'SDPA loss':>12}")
    gaps = []
    for step, batch in enumerate(training.batches(texts, STEPS), 1):
        # Each goes first in turn, so that neither always finds the batch in the processor's cache.
        order = (ours, theirs) if step % 2 else (theirs, ours)
        losses = {trainer: trainer.step(batch) for trainer in order}
        gaps.append(abs(losses[ours] - losses[theirs]))
        if step == 1 or step % _STEPS_PER_LINE == 0:
            bar = for_stdout("■") * round(5 * losses[ours])
            print(f"{step:4}{losses[ours]:15.4f}{losses[theirs]:12.4f}   {bar}", flush=True)
    print(f"The losses differ by at most {max(gaps):.1e}.\n")


def _print_times(ours: training.Trainer, theirs: training.Trainer) -> None:
    print(f"{'mean time of':30}{'keyspan':>10}{'SDPA':>10}{'speed-up':>10}")
    for name, times in [
        ("attention, forward + backward", (ours.attention_times, theirs.attention_times)),
        ("a whole training step", (ours.step_times, theirs.step_times)),
    ]:
        our_ms, their_ms = (1000 * statistics.fmean(each) for each in times)
        print(for_stdout(f"{name:30}{our_ms:7.1f} ms{their_ms:7.1f} ms{their_ms / our_ms:9.2f}×"))
