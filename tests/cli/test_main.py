import os
import subprocess
import sys

import pytest

from keyspan.cli import info

WITHOUT_EXTRAS = """
import sys
sys.modules.update(matplotlib=None, transformers=None, triton=None, PIL=None)
from keyspan.cli import demo, main
demo.STEPS = 1
print([main(command.split()) for command in sys.argv[1:]])
"""


@pytest.mark.parametrize("command", [[], ["demo"], ["show"], ["check"], ["info"]])
def test_help(keyspan, command):
    code, out, _ = keyspan(*command, "--help")
    assert code == 0
    assert out.startswith(" ".join(["usage: keyspan", *command]))


@pytest.mark.parametrize("words", [[], ["draw"], ["check"], ["info", "--all"]])
def test_a_wrong_command_gets_the_usage(keyspan, words):
    code, out, err = keyspan(*words)
    assert (code, out) == (2, "")
    assert err.startswith("usage: keyspan")


def test_what_is_echoed_cannot_steer_the_terminal(keyspan):
    assert r"\x1b[2J" in keyspan("info", "\x1b[2J").err


def test_ctrl_c_is_quiet(keyspan, monkeypatch):
    def interrupted(options):
        raise KeyboardInterrupt

    monkeypatch.setattr(info, "run", interrupted)
    assert keyspan("info") == (130, "", "")


def test_only_plots_and_check_need_an_extra(tmp_path):
    commands = ["demo", "show --size 3", "info", "show --size 3 -o a.png", "check gpt2"]
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_EXTRAS, *commands], capture_output=True, cwd=tmp_path
    )
    assert done.stdout.splitlines()[-1] == b"[0, 0, 0, 2, 2]"
    assert done.stderr.decode().splitlines()[-2:] == [
        "keyspan show: Plots need the plot extra: pip install 'keyspan[plot]'",
        "keyspan check: This needs the hf extra: pip install 'keyspan[hf]'",
    ]


SHOW = [sys.executable, "-m", "keyspan", "show", "--size", "2", "--causal"]


def test_a_terminal_without_unicode_gets_ascii():
    out = subprocess.check_output(SHOW, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert out.splitlines()[:2] == [b"# .  1", b"# #  2"]


def test_a_closed_pipe_is_quiet():
    with subprocess.Popen(SHOW, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
