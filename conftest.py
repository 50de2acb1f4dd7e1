"""Seeds for every test, and the examples in Markdown pages as tests."""

import contextlib
import os
import re

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the contract suite puts its tensors")


def pytest_configure(config):
    # Triton reads this when it is first imported, which other libraries do during collection.
    os.environ["TRITON_INTERPRET"] = str(int(config.getoption("--device") == "cpu"))


@pytest.fixture
def device(request):
    return torch.device(request.config.getoption("--device"))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def pytest_collect_file(file_path, parent):
    if file_path.suffix == ".md":
        return Page.from_parent(parent, path=file_path)
    return None


class Page(pytest.File):
    """Runs a page's `python` blocks from top to bottom, in a folder of their own."""

    def collect(self):
        blocks = re.findall(r"^```python\n(.*?)^```", self.path.read_text("utf-8"), re.M | re.S)

        def examples(tmp_path):
            names = {"__name__": "__main__"}
            with contextlib.chdir(tmp_path):
                for number, block in enumerate(blocks, 1):
                    exec(compile(block, f"{self.path.name}, example {number}", "exec"), names)

        if blocks:
            yield pytest.Function.from_parent(self, name="examples", callobj=examples)
