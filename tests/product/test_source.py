"""Rules for the source and the manual that no linter holds."""

import ast
import re
from collections import defaultdict
from functools import cache

from tests.support import ROOT

SOURCES = sorted((ROOT / "src").rglob("*.py"))
PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])


@cache
def classes_by_name():
    """The files that define a class of each name."""
    files = defaultdict(list)
    for path in SOURCES:
        for name in re.findall(r"^class (\w+)", path.read_text("utf-8"), re.MULTILINE):
            files[name].append(str(path.relative_to(ROOT)))
    return dict(files)


def test_a_class_name_has_one_meaning():
    files = defaultdict(list)
    for name, paths in classes_by_name().items():
        files[name.lstrip("_")].extend(paths)
    # PyTorch's and Paddle's users both expect this name.
    assert len(files.pop("DataLoader")) == 2
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == {}


def test_lazy_packages_list_the_same_names_everywhere():
    checked = 0
    for path in SOURCES:
        text = path.read_text("utf-8")
        if path.name != "__init__.py" or "= lazy_exports(" not in text:
            continue
        typed, lazy, exported = set(), set(), set()
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
                for line in node.body:
                    typed.update((line.module, alias.name) for alias in line.names)
            elif isinstance(node, ast.Call) and ast.unparse(node.func) == "lazy_exports":
                package = ".".join(path.parent.relative_to(ROOT / "src").parts)
                for module, names in ast.literal_eval(node.args[1]).items():
                    lazy.update((f"{package}.{module}", name) for name in names.split())
            elif isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
                exported.update(ast.literal_eval(node.value))
        assert typed - {("anybatch", "masked")} == lazy, path
        assert {name for _, name in lazy} <= exported, path
        checked += 1
    assert checked


def test_no_text_installs_anybatch_by_its_name_alone():
    """It is on no package index, so that would find nothing, or a stranger's package."""
    by_name = re.compile(r"""(install\s+(-\S+\s+)*["']?anybatch\b(?!\[)|\banybatch\[[^]]*\])(?! @ )""")
    assert by_name.search('pip install "anybatch[jax]"')
    assert by_name.search("pip install --upgrade anybatch")
    texts = [*SOURCES, *PAGES, *(ROOT / "examples").rglob("*.py")]
    assert [str(path) for path in texts if by_name.search(path.read_text("utf-8"))] == []


def test_the_source_refers_only_to_pages_that_exist():
    referred = set()
    for path in [*SOURCES, ROOT / "Makefile"]:
        referred.update(re.findall(r"\bdocs/[\w/-]+\.md", path.read_text("utf-8")))
    assert [page for page in referred if not (ROOT / page).exists()] == []


def test_the_architecture_page_names_only_files_that_exist():
    page = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    named = re.findall(r"`((?:_|tests/|torch/|jax/|tensorflow/|geometry/)[\w/.]+)`", page)
    folders = (ROOT, ROOT / "src" / "anybatch")
    assert named
    assert [name for name in named if not any((folder / name).exists() for folder in folders)] == []


def test_docstrings_name_only_modules_and_tests_that_exist():
    files = [path.as_posix() for path in [*SOURCES, *(ROOT / "tests").rglob("*.py")]]
    named = set()
    for path in SOURCES:
        named.update(re.findall(r"`((?:\w+/)*(?:_|test_)\w+\.py)`", path.read_text("utf-8")))
    assert named
    # NAME stands for any framework.
    patterns = {name: re.compile(f"/{re.escape(name)}$".replace("NAME", r"\w+")) for name in named}
    assert [name for name, pattern in patterns.items() if not any(map(pattern.search, files))] == []
