"""Seeds for every test, and the examples in Markdown pages as tests."""

import contextlib
import functools
import importlib.util
import os
import re

import pytest
import torch

# Triton is for Linux only, and collecting doctests imports every module.
collect_ignore = [] if importlib.util.find_spec("triton") else ["src/keyspan/backends/triton"]


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the contract suite puts its tensors")


def pytest_configure(config):
    # Triton reads this when it is first imported, which other libraries do during collection.
    os.environ["TRITON_INTERPRET"] = str(int(config.getoption("--device") == "cpu"))
    config.addinivalue_line("markers", "downloads: fetches a model from the Hugging Face Hub")


@functools.cache
def _why_no_hub():
    """Return why the Hugging Face Hub cannot be reached, or `None` if it can."""
    try:
        import huggingface_hub

        url = huggingface_hub.hf_hub_url("HuggingFaceTB/SmolLM2-135M", "config.json")
        huggingface_hub.get_hf_file_metadata(url, timeout=5)
    except Exception as error:  # each version of the library raises its HTTP client's own errors
        return f"this test downloads a model, and the Hub cannot be reached: {error!r:.200}"
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("downloads") and (reason := _why_no_hub()):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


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
            test = pytest.Function.from_parent(self, name="examples", callobj=examples)
            if any(re.search(r"from_pretrained\(|SentenceTransformer\(", code) for code in blocks):
                test.add_marker("downloads")
            yield test
