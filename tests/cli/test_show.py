import shlex
from xml.etree import ElementTree

import pytest
from PIL import Image

THREE_SENTENCES = """\
sequence 0      sequence 1      sequence 2
■ · · · ·  1    ■ · · · ·  1    ■ · · · ·  1
■ ■ · · ·  2    ■ ■ · · ·  2    ■ ■ · · ·  2
■ ■ ■ · ·  3    ■ ■ · · ·  2    ■ ■ ■ · ·  3
■ ■ ■ ■ ·  4    ■ ■ · · ·  2    ■ ■ ■ · ·  3
■ ■ ■ ■ ·  4    ■ ■ · · ·  2    ■ ■ ■ · ·  3
Beside the rows: valid lengths.
Density 0.467: 35 of 75 cells are visible.
"""


@pytest.mark.parametrize(
    "lengths", ["4,2,3", "4, 2, 3", "'4, 2, 3'", "4 2 3", "' 4 ,2 , 3,'", "[4, 2, 3]", "4 , 2 ,3"]
)
def test_the_three_sentences_however_the_list_is_written(keyspan, lengths):
    words = shlex.split(f"show --lengths {lengths} --size 5 --causal")
    assert keyspan(*words) == (0, THREE_SENTENCES, "")


@pytest.mark.parametrize(
    ("flags", "rows"),
    [
        ("--lengths 2", "■■2 ■■2"),
        ("--lengths 0 --size 2", "··0 ··0"),
        ("--lengths 2 --size 3 --left-pad --rows --causal", "···0 ·■·1 ·■■2"),
        ("--documents 2,1 --size 4", "■■··2 ■■··2 ··■·1 ····0"),
        ("--size 3 --prefix 2", "■■·2 ■■·2 ■■■3"),
        ("--size 4 --window 2 --queries 2", "·■■·2 ··■■2"),
        ("--size 3 --chunk 2", "■■·2 ■■·2 ··■1"),
    ],
)
def test_flags(keyspan, flags, rows):
    lines = keyspan("show", *flags.split()).out.splitlines()
    assert [line.replace(" ", "") for line in lines[:-2]] == rows.split()


@pytest.mark.parametrize("flag", ["--documents", "--lengths", "--prefix"])
@pytest.mark.parametrize(
    "numbers",
    ["1,024 2,048", "1,500, 2,500", "'16,384 512'", "12,000", "8,192", "1 024", "3,1,000"],
)
def test_what_could_be_a_thousands_separator_is_refused(keyspan, flag, numbers):
    code, out, err = keyspan("show", flag, *shlex.split(numbers))
    assert (code, out) == (2, "")
    assert "is ambiguous" in err


@pytest.mark.parametrize(
    "numbers", ["300,500,200", "300, 500, 200", "300 500 200", "300,500 --documents 200"]
)
def test_a_list_of_hundreds_is_a_list(keyspan, numbers):
    assert "380000 of 1000000 cells" in keyspan("show", "--documents", *numbers.split()).out


def test_counts_are_not_called_valid_lengths_where_rows_start_late(keyspan):
    assert "Beside the rows: visible keys." in keyspan("show", "--size", 4, "--window", 2).out


def test_a_large_mask_is_scaled_down(keyspan):
    lines = keyspan("show", "--size", 10**6, "--causal").out.splitlines()
    assert lines[39].endswith("■ ▪  1000000")
    assert lines[40] == "(1000000 × 1000000, scaled down to 40 × 40)"


def test_files(keyspan, tmp_path):
    for name in "a.PNG", "a.svg":
        assert keyspan("show", "--lengths", "4,2,3", "--causal", "-o", tmp_path / name).code == 0
    assert Image.open(tmp_path / "a.PNG").format == "PNG"
    assert ElementTree.parse(tmp_path / "a.svg").getroot().tag.endswith("svg")
    assert "Density 0.542, valid lengths" in (tmp_path / "a.svg").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--causal", "Pass --size"),
        ("--size 0", "0 is not in the range"),
        ("--size 99999999999", "not in the range"),
        ("--size 2000000000 --lengths 3", "the limit is 2**28"),
        ("--lengths 4,x", "'x' is not a whole number"),
        ("--lengths 4,-2", "-2 is not in the range"),
        ("--lengths ,", "A list is empty"),
        ("--lengths 6 --size 5", "--lengths needs 6 keys, but the size is 5"),
        ("--documents 3,3 --size 5", "--documents needs 6 keys"),
        ("--size 5 --queries 6", "--queries needs 6 keys"),
        ("--size 5 --rows", "Pass that too"),
        ("--size 5 --prefix 2 --causal", "would undo it"),
        ("--lengths 3,3,3 --prefix 1,2", "--lengths has 3 numbers and --prefix 2"),
        ("--size 5 -o mask.txt", "ends in .png or .svg"),
        ("--size 5 -o missing/mask.png", "Cannot write"),
    ],
)
def test_a_mistake_gets_one_line(keyspan, flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, out, err = keyspan("show", *flags.split())
    assert (code, out, list(tmp_path.iterdir())) == (2, "", [])
    assert message in err.splitlines()[-1]
