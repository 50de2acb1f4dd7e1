"""The demo's last part: a padded batch with repeated prompts becomes one row, with `ks.pack`."""

import functools
import random
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from keyspan.cli.training import ByteModel, new_model
from keyspan.functional.attention import attention
from keyspan.mask.builders import causal, padding
from keyspan.mask.packing import Packing, pack
from keyspan.mask.pictures.text import for_stdout

_PROMPTS, _ANSWERS = 2, 4  # in a batch, and to each prompt
_PROMPT_BYTES = 256
_ANSWER_BYTES = (16, 256)  # the shortest and the longest
_PAD = 0  # a byte that no paragraph holds
_ROUNDS = 7


def show(texts: list[bytes]) -> None:
    """Draw a small packing, then time a training pass on a padded batch and on its packing."""
    _draw_example()
    ids = _answers_to_prompts(texts)
    model = new_model()
    padded_ms, packed_ms = _median_ms(model, ids, _padded_loss, _packed_loss)
    slots, tokens = ids.numel(), _packing_of(ids).mask.shape[2]
    with torch.no_grad():
        padded_loss, packed_loss = _padded_loss(model, ids), _packed_loss(model, ids)
    print(
        f"The whole decoder, forward + backward, on {_PROMPTS} prompts of {_PROMPT_BYTES} bytes "
        f"with {_ANSWERS} answers each:\n"
        f"{'padded, with SDPA':24}{slots:6} slots    loss {padded_loss:.4f}{padded_ms:8.1f} ms\n"
        f"{'packed, with keyspan':24}{tokens:6} tokens   loss {packed_loss:.4f}{packed_ms:8.1f} ms"
    )
    print(for_stdout(f"Speed-up {padded_ms / packed_ms:.2f}×, with the packing itself included."))


def _draw_example() -> None:
    rows = ["why me ?", "why not", "why not now ?"]
    words = ["<pad>", *dict.fromkeys(" ".join(rows).split())]
    ids = pad_sequence(
        [torch.tensor([words.index(word) for word in row.split()]) for row in rows],
        batch_first=True,
    )
    print("ks.pack makes a padded batch one row, without its padding and with each prompt once.\n")
    for row in ids.tolist():
        print(" ".join(f"{words[token]:5}" for token in row).rstrip())
    packing = _packing_of(ids)
    tokens = packing.gather(ids)[0].tolist()
    print(f"\nThose {ids.numel()} slots become {len(tokens)} tokens, under this mask:")
    for token, line in zip(tokens, str(packing.mask).splitlines(), strict=True):
        print(f"{words[token]:5}{line}")
    print()


def _answers_to_prompts(texts: list[bytes]) -> Tensor:
    """Return rows of a prompt and an answer, padded on the right. Both are cut from `texts`."""
    draws = random.Random(0)
    rows = []
    for prompt in draws.sample(texts, _PROMPTS):
        for answer in draws.sample(texts, _ANSWERS):
            row = prompt[:_PROMPT_BYTES] + answer[: draws.randint(*_ANSWER_BYTES)]
            rows.append(torch.tensor(list(row)))
    return pad_sequence(rows, batch_first=True, padding_value=_PAD)


def _packing_of(ids: Tensor) -> Packing:
    return pack(padding(ids != _PAD, rows=True) & causal(ids.shape[1]), ids)


def _padded_loss(model: ByteModel, ids: Tensor) -> Tensor:
    """Padding on the right lies in every real token's future, so SDPA needs no mask."""
    attend = functools.partial(F.scaled_dot_product_attention, is_causal=True)
    logits = model.logits(ids, torch.arange(ids.shape[1]), attend)
    return _next_byte_loss(logits, ids)


def _packed_loss(model: ByteModel, ids: Tensor) -> Tensor:
    packing = _packing_of(ids)
    positions = torch.arange(ids.shape[1]).expand_as(ids)
    attend = functools.partial(attention, mask=packing.mask)
    logits = model.logits(packing.gather(ids), packing.gather(positions), attend)
    return _next_byte_loss(packing.scatter(logits), ids)


def _next_byte_loss(logits: Tensor, ids: Tensor) -> Tensor:
    targets = F.pad(ids[:, 1:], (0, 1), value=_PAD)
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=_PAD)


def _median_ms(
    model: ByteModel, ids: Tensor, *losses: Callable[[ByteModel, Tensor], Tensor]
) -> list[float]:
    """Time each loss and its backward pass. They take turns."""
    seconds: list[list[float]] = [[] for _ in losses]
    for _ in range(_ROUNDS):
        for loss, own in zip(losses, seconds, strict=True):
            model.zero_grad()
            start = time.perf_counter()
            loss(model, ids).backward()
            own.append(time.perf_counter() - start)
    return [1000 * statistics.median(own) for own in seconds]
