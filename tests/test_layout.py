"""The architecture's rules, checked on the source and on real imports."""

import ast
import importlib.util
import subprocess
import sys
import tomllib
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "protocol": set(),
    "grammar": {"protocol"},
    "client": {"protocol"},
    "scheduler": {"protocol"},
    "tokenizer_proc": {"protocol"},
    "worker": {"protocol", "grammar"},
    "deploy": {"protocol", "grammar", "client", "scheduler", "tokenizer_proc", "worker"},
}
SOURCES = [path for folder in MAY_IMPORT for path in (ROOT / folder).rglob("*.py")]


def package_of(path):
    return ".".join(["stretto", *path.parent.relative_to(ROOT).parts])


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            name = "." * node.level + (node.module or "")
            yield importlib.util.resolve_name(name, package_of(path))


def test_every_package_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert sorted(listed) == sorted({package_of(path) for path in SOURCES})


def test_processes_share_only_the_protocol_and_never_pickle():
    for path in SOURCES:
        own = package_of(path).split(".")[1]
        for name in imports_of(path):
            top, _, rest = name.partition(".")
            assert top not in ("pickle", "cloudpickle", "multiprocessing"), path
            if top == "stretto":
                assert rest.split(".")[0] in {own, *MAY_IMPORT[own]}, (path, name)


def test_no_two_classes_have_the_same_name():
    """Leading underscores aside, so that searching for a name finds one class."""
    places = defaultdict(list)
    for path in SOURCES:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(f"{path.relative_to(ROOT)}:{node.lineno}")
    assert {name: found for name, found in places.items() if len(found) > 1} == {}


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("client", {"torch", "numpy", "aiohttp", "tokenizers"}),
        ("deploy.cli", {"torch"}),
        ("tokenizer_proc.front.process", {"torch", "transformers"}),
        ("tokenizer_proc.detokenizer.process", {"torch", "transformers"}),
    ],
)
def test_light_processes_stay_light(module, unwanted):
    program = f"import sys, stretto.{module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", program], text=True).split()
    assert f"stretto.{module}" in loaded
    assert not unwanted & set(loaded)
