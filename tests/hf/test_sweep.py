"""The quick part of the sweep: an architecture for each way in which one can differ."""

import subprocess
import sys
from pathlib import Path

import pytest

from keyspan.hf import attention
from tests.hf.models import skip_before
from tools.hf_sweep import checks, tiny
from tools.hf_sweep.checks import MATCHES, NO_PACK, REFUSED, UNPACKED, UNPADDED

CASES = [
    ("causal", "llama", {}, MATCHES),
    ("causal", "gpt2", {}, MATCHES),
    ("causal", "mistral", {}, MATCHES),  # a sliding window
    ("causal", "gemma2", {}, MATCHES),  # softcap
    ("causal", "gpt_oss", {}, MATCHES),  # sinks
    ("causal", "llama4_text", {}, MATCHES),  # chunks
    ("causal", "persimmon", {}, MATCHES),  # position_ids do not reach its attention
    ("causal", "opt", {}, MATCHES),  # counts its positions from the mask
    ("causal", "roberta", {}, MATCHES),  # counts them from its pad id
    ("causal", "doge", {}, MATCHES),  # computes with its mask
    ("causal", "gemma4_text", {}, MATCHES),  # slices its mask
    ("causal", "moshi", {}, MATCHES),  # `generate` makes another mask than `forward`
    ("causal", "deepseek_v3", {}, MATCHES),  # values have their own width
    ("causal", "lfm2", {}, UNPACKED),
    ("causal", "blt", {}, UNPADDED),
    ("causal", "xglm", {}, REFUSED),
    ("masked", "modernbert", {}, MATCHES),
    ("masked", "distilbert", {}, MATCHES),
    ("masked", "esm", {"token_dropout": False}, MATCHES),
    ("masked", "esm", {}, UNPACKED),
    ("masked", "mpnet", {}, REFUSED),
    ("seq2seq", "t5", {}, NO_PACK),
    ("seq2seq", "t5gemma2", {}, NO_PACK),
    ("seq2seq", "bart", {}, UNPACKED),
    ("seq2seq", "longt5", {}, UNPACKED),  # does not pass its markers on
]
RECENT = [
    ("causal", "falcon", {"alibi": True}, NO_PACK),  # its bias counts along the row
    ("causal", "deepseek_v32", {}, UNPACKED),
    ("causal", "kolibri1_1", {}, UNPADDED),
    ("seq2seq", "qwen2_audio", {}, MATCHES),  # returns its mask and labels, after its cache
]
CASES += [pytest.param(*case, marks=skip_before("5.27", "absent or refused")) for case in RECENT]


@pytest.mark.parametrize(("kind", "name", "settings", "verdict"), CASES, ids=str)
def test_architecture(kind, name, settings, verdict, monkeypatch):
    monkeypatch.setattr(attention, "_TINY", 0)  # so that generation reaches the kernels
    assert checks.judge(kind, tiny.build(kind, name, **settings)).verdict == verdict


def test_the_sweep_notices_a_leak(monkeypatch):
    eager = tiny.build("causal", "lfm2")
    monkeypatch.setattr("keyspan.hf.documents.check_takes_documents", lambda *_: None)
    with pytest.raises(AssertionError, match="packed by"):
        checks.judge("causal", eager)


def test_the_command():
    command = [sys.executable, "-m", "tools.hf_sweep", "gpt2", "bloom"]
    root = Path(__file__).parents[2]
    output = subprocess.run(command, cwd=root, check=True, capture_output=True, text=True).stdout
    assert "| matches |  | gpt2 |" in output
    assert "| refused | it has its own attention, or none | bloom |" in output
