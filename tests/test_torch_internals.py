"""PyTorch's private names stay in one module, and what it reports holds for one thread."""

import ast
import threading

import pytest
import torch

from keyspan import torch_internals
from tests.support import ROOT, run_python

SOURCE = ROOT / "src" / "keyspan"
OWNERS = torch.ones(1), torch.nn.Linear(1, 1), torch.ops.aten.add.Tensor
PRIVATE_ATTRIBUTES = {name for owner in OWNERS for name in dir(owner)}
PRIVATE_ATTRIBUTES -= {"_indices", "_values"}  # of sparse tensors, but common names too
PROCESS_WIDE = {"torch.compiler.is_compiling", "torch.compiler.is_exporting"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_uses(tree):
    from_torch = set()  # the names that this file binds by importing from PyTorch
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                parts = (prefix + alias.name).split(".")
                if parts[0] == "torch":
                    from_torch.add(alias.asname or alias.name.split(".")[0])
                    yield from filter(is_private, parts)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            text = ast.unparse(node)
            is_torchs = text.split(".")[0] in from_torch or node.attr in PRIVATE_ATTRIBUTES
            if (is_private(node.attr) and is_torchs) or text in PROCESS_WIDE:
                yield text


def test_the_search_finds_each_kind_of_use():
    code = "import torch\nfrom torch.utils import _pytree\ntorch._C.f(x._version, self._mine)"
    assert set(private_uses(ast.parse(code))) == {"_pytree", "torch._C", "x._version"}


def test_no_other_file_uses_a_private_name():
    paths = set(SOURCE.rglob("*.py")) - {SOURCE / "torch_internals.py"}
    uses = {
        f"{path.relative_to(SOURCE)}: {use}"
        for path in paths
        for use in private_uses(ast.parse(path.read_text("utf-8")))
    }
    assert sorted(uses) == []


def test_this_pytorch_has_them_all():
    assert torch_internals.MISSING == []


def test_the_package_imports_without_any_of_them():
    code = """
    import pkgutil, torch

    def gone(name):
        raise AttributeError(name)

    pkgutil.resolve_name = gone
    import keyspan as ks

    try:
        ks.causal(3)
    except RuntimeError as error:
        print(error)
    """
    assert run_python(code).startswith("keyspan needs torch._C.")


def answers():
    return torch_internals.is_compiling(), torch_internals.is_traced()


@pytest.mark.parametrize("tool", ["compile", "export"])
def test_only_the_compiling_thread_is_compiling(tool):
    elsewhere = []

    def ask_another_thread():
        thread = threading.Thread(target=lambda: elsewhere.append(answers()))
        thread.start()
        thread.join()

    def backend(graph, inputs):
        ask_another_thread()
        return graph

    class Model(torch.nn.Module):
        def forward(self, x):
            if tool == "export":
                ask_another_thread()
            return x + all(answers())

    x = torch.zeros(1)
    if tool == "compile":
        traced = torch.compile(Model(), backend=backend, fullgraph=True)
    else:
        traced = torch.export.export(Model(), (x,)).module()
    assert traced(x).item() == 1
    assert elsewhere == [(False, False)]
