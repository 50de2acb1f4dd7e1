import re

import pytest

from examples import packed_documents, translate_dates


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(example, capsys, *arguments):
    """The number after each `name:` that the example prints."""
    example.main(arguments)
    found = re.findall(r"^([a-z ]+): ([-+.e\d]+)", capsys.readouterr().out, re.MULTILINE)
    return {name: float(number) for name, number in found}


def test_dates_are_translated_greedily_and_with_beams(capsys, tmp_path):
    printed = run(translate_dates, capsys, "--steps", "500")
    assert printed["greedy"] > 80
    assert printed["beams"] > 80
    assert (tmp_path / "attention.png").read_bytes().startswith(b"\x89PNG")


def test_without_the_causal_mask_the_loss_collapses_and_decoding_fails(capsys):
    printed = run(translate_dates, capsys, "--steps", "300", "--no-causal")
    assert printed["training loss"] < 0.01
    assert printed["greedy"] < 5
    assert printed["beams"] < 5


def test_packed_documents_stay_apart_and_are_learnt(capsys):
    printed = run(packed_documents, capsys, "--steps", "400")
    assert printed["packed against alone"] < 1e-4
    assert printed["mirrored"] > 80
