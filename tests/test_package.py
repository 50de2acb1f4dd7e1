"""The package as a whole: what importing it loads, and which way its imports point."""

import ast
import itertools
import re

import keyspan as ks
from tests.support import ROOT, run_python

SOURCE = ROOT / "src" / "keyspan"

# A part may import only itself and those on lower lines.
LAYERS = [
    "__main__",
    "cli",
    "hf distributed leaks nn",
    "plot",
    "functional",
    "backends",
    "score",
    "convert",
    "mask",
    "torch_internals",
]


def test_importing_loads_no_heavy_library():
    code = """
    import sys, keyspan
    print(*{"numba", "triton", "transformers", "matplotlib", "torch._dynamo"} & set(sys.modules))
    """
    assert run_python(code) == "\n"


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [(prefix + alias.name).split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "keyspan" and len(name) > 1)


def test_imports_point_one_way():
    depth = {part: level for level, parts in enumerate(LAYERS) for part in parts.split()}
    for path in set(SOURCE.rglob("*.py")) - {SOURCE / "__init__.py"}:
        own = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        for part in (set(imported_parts(path)) & depth.keys()) - {own}:
            assert depth[part] > depth[own], f"{path.relative_to(SOURCE)} imports {part}"
        assert own in depth, f"{own} has no place in LAYERS"


def test_every_public_name_is_in_the_docs():
    pages = " ".join(path.read_text("utf-8") for path in (ROOT / "docs").glob("*.md"))
    methods = [name for name in vars(ks.Mask) if not name.startswith("_")]
    modules = ks, ks.convert, ks.nn, ks.hf, ks.distributed
    for name in itertools.chain(methods, *(module.__all__ for module in modules)):
        assert re.search(rf"`[\w.]*\b{name}\b", pages), name
