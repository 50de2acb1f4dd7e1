import re

import pytest

from keyspan.backends import portable

SMALL = "bench", "--device", "cpu", "--length", 70, "--batch", 2, "--heads", 2, "--dim", 8


def test_bench_races_each_back_end_on_each_mask(keyspan):
    code, out, _ = keyspan(*SMALL)
    assert code == 0
    assert re.search(r"^mask +PyTorch +cpu +sdpa +portable$", out, re.M)
    assert len(re.findall(r" ms( +\d+\.\d\dx){3}$", out, re.M)) == 5
    assert "agree with float64" in out


@pytest.mark.parametrize(
    ("backward", "said"),
    [
        (lambda *x: [gradient.zero_() for gradient in x[-1][:3]], "dq is off by"),
        (lambda *x: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_bench_reports_a_back_end_that_is_wrong_or_fails(keyspan, monkeypatch, backward, said):
    monkeypatch.setattr(portable, "backward", backward)
    code, out, _ = keyspan(*SMALL)
    assert code == 1
    assert out.count("FAILED") == 5
    assert f'"portable" on window: {said}' in out


@pytest.mark.parametrize(
    "words", [("--device", "abacus"), ("--device", "meta"), ("--length", 10**6), ("--dim", 0)]
)
def test_bench_refuses_what_it_cannot_run(keyspan, words):
    code, out, err = keyspan("bench", *words)
    assert (code, out) == (2, "")
    assert words[0] in err
