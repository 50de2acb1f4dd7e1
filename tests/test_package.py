"""The package as a whole: what importing it loads, and which way its imports point."""

import ast
import graphlib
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


def file_of(module):
    """The source file of a module of the package, or `None` if that names no module."""
    path = SOURCE.parent.joinpath(*module.split("."))
    return next((f for f in (path.with_suffix(".py"), path / "__init__.py") if f.is_file()), None)


def imported_files(path):
    """The package's files that `path` imports, also inside functions and for type checking."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (file_of(alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            for alias in node.names:
                yield file_of(f"{node.module}.{alias.name}") or file_of(node.module)


IMPORTS = {path: set(imported_files(path)) - {None, path} for path in SOURCE.rglob("*.py")}


def part_of(path):
    return path.relative_to(SOURCE).parts[0].removesuffix(".py")


def test_imports_point_one_way():
    depth = {part: level for level, parts in enumerate(LAYERS) for part in parts.split()}
    for path in IMPORTS.keys() - {SOURCE / "__init__.py"}:
        own = part_of(path)
        assert own in depth, f"{own} has no place in LAYERS"
        for part in set(map(part_of, IMPORTS[path])) - {own, "__init__"}:
            assert depth[part] > depth[own], f"{path.relative_to(SOURCE)} imports {part}"


def test_no_files_import_each_other():
    graphlib.TopologicalSorter(IMPORTS).prepare()  # its CycleError lists the files


def test_the_oracle_imports_nothing_from_the_package():
    assert set(imported_files(ROOT / "tests" / "oracle.py")) == {None}


def test_every_public_name_is_in_the_docs():
    pages = " ".join(path.read_text("utf-8") for path in (ROOT / "docs").glob("*.md"))
    methods = [name for name in vars(ks.Mask) if not name.startswith("_")]
    modules = ks, ks.convert, ks.nn, ks.hf, ks.distributed
    for name in itertools.chain(methods, *(module.__all__ for module in modules)):
        assert re.search(rf"`[\w.]*\b{name}\b", pages), name
