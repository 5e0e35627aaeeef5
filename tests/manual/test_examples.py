"""Every example in the README, the manual and the docstrings runs, and prints what it shows."""

import ast
import doctest
import importlib
import re
import sys
import textwrap
import types

import pytest

from tests.support import ROOT, need

FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
BLOCK = re.compile(r"^( *)```(python|pycon)\b[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef)
THREADED = ("paddle", "tensorflow", "keras", "jax")
FRAMEWORKS = ("torch", "torchvision", *THREADED)


def code(path):
    text = path.read_text("utf-8")
    return text if path.suffix == ".py" else "".join(block[2] for block in BLOCK.findall(text))


def uses(path, name):
    return name in path.parts or re.search(rf"((import|from) (anybatch\.)?|\bab\.){name}\b", code(path))


PAGES = [path for path in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))] if code(path)]
MODULES = [path for path in sorted((ROOT / "src").rglob("*.py")) if ">>> " in code(path)]
# A fork is unsafe once these frameworks have started their threads, so their examples come last.
SOURCES = sorted(PAGES + MODULES, key=lambda path: [bool(uses(path, name)) for name in THREADED[::-1]])


def failures(test):
    report = []
    doctest.DocTestRunner(optionflags=FLAGS).run(test, out=report.append, clear_globs=False)
    return "".join(report)


def run_page(path, namespace):
    text = path.read_text("utf-8")
    for block in BLOCK.finditer(text):
        line, source = text.count("\n", 0, block.start(3)), textwrap.dedent(block[3])
        if block[2] == "python":
            exec(compile("\n" * line + source, path, "exec"), namespace)
        else:
            test = doctest.DocTestParser().get_doctest(source, {}, path.name, str(path), line)
            test.globs = namespace
            assert not (report := failures(test)), report


def run_docstrings(path):
    parts = path.relative_to(ROOT / "src").with_suffix("").parts
    module = importlib.import_module(".".join(parts).removesuffix(".__init__"))
    nodes = [node for node in ast.walk(ast.parse(code(path))) if isinstance(node, DOCUMENTED)]
    tests = [
        doctest.DocTestParser().get_doctest(
            text, vars(module), path.name, str(path), getattr(node, "lineno", 0)
        )
        for node in nodes
        if ">>> " in (text := ast.get_docstring(node) or "")
    ]
    assert tests
    assert not (report := "".join(map(failures, tests))), report


@pytest.mark.filterwarnings("ignore", "error::anybatch.BatchWarning")
@pytest.mark.parametrize("path", SOURCES, ids=lambda path: str(path.relative_to(ROOT)))
def test_the_examples_of(path, tmp_path, monkeypatch):
    for name in FRAMEWORKS:
        if uses(path, name):
            need(name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "page", types.ModuleType("page"))
    if path.suffix == ".py":
        run_docstrings(path)
    else:
        run_page(path, vars(sys.modules["page"]))
