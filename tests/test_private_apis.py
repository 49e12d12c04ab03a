"""The private APIs of libraries that we use: where they are, and that they haven't changed.

When a test here fails after an upgrade, adapt the module that `PRIVATE_USES` names for the library.
"""

import ast
import datetime
import inspect
import subprocess
import sys
import tomllib
from pathlib import Path

import psutil
import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
# For each library, the one module that uses its private API, and the private names used there.
PRIVATE_USES = {
    "ray": ("deploy/launchers/ray_launcher.py", {"_private"}),
    "torch": ("protocol/collectives.py", {"_Options", "_devices", "_threads", "_timeout"}),
    "xgrammar": ("grammar/xgrammar_engine.py", {"_ffi_api"}),
}
DOCUMENTED = {"_asdict", "_fields", "_make", "_replace", "_exit"}  # of named tuples, and os._exit
# The native methods that we call, with the types of their arguments, which have no names.
XGRAMMAR_CALLS = {
    "TokenizerInfo.__ffi_init__": "Sequence[Any], int, Any, Any, bool",
    "GrammarCompiler.__ffi_init__": "Object, int, bool, int, bool",
    "GrammarCompiler.compile_grammar_from_strings": "str, str",
    "CompiledGrammar.memory_size_bytes": "",
    "GrammarMatcher.__ffi_init__": "Object, Any, bool, int, float | None",
    "GrammarMatcher.accept_token": "int, bool",
    "GrammarMatcher.find_jump_forward_string": "",
    "GrammarMatcher.fork": "",
    "GrammarMatcher.is_completed": "",
    "GrammarMatcher.rollback": "int",
    "BatchGrammarMatcher.__ffi_init__": "Any",
    "BatchGrammarMatcher.batch_accept_token": "Sequence[Object], Sequence[int], bool",
    "BatchGrammarMatcher.batch_fill_next_token_bitmask": "Sequence[Object], Any, Any, bool",
}


def foreign_private_names(path):
    """The private names that a module uses and doesn't define, in attributes and import paths."""
    used, defined = set(), set()
    for node in ast.walk(ast.parse(path.read_text())):
        match node:
            case ast.Attribute(value=ast.Name(id="self" | "cls") | ast.Call(ast.Name(id="super"))):
                defined.add(node.attr)
            case ast.FunctionDef(name=name) | ast.AnnAssign(target=ast.Name(id=name)):
                defined.add(name)
            case ast.Attribute(attr=name):
                used.add(name)
            case ast.Import(names=aliases):
                used.update(part for alias in aliases for part in alias.name.split("."))
            case ast.ImportFrom(level=0, module=module, names=aliases):
                used.update(module.split("."), (alias.name for alias in aliases))
            case ast.Constant(value=str(text)) if text.partition(".")[0] in PRIVATE_USES:
                used.update(text.split("."))  # a module that is imported by its name
    private = {name for name in used if name.startswith("_") and not name.endswith("__")}
    return private - defined - DOCUMENTED


def test_no_other_module_uses_a_private_api():
    found = {
        str(path.relative_to(ROOT)): names
        for package in PYPROJECT["tool"]["setuptools"]["packages"]
        for path in ROOT.joinpath(*package.split(".")[1:]).glob("*.py")
        if (names := foreign_private_names(path))
    }
    assert found == dict(PRIVATE_USES.values())


@pytest.mark.parametrize("library", PRIVATE_USES)
def test_the_library_has_a_version_ceiling(library):
    project = PYPROJECT["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    requirements = [Requirement(line) for group in groups for line in group]
    ranges = [each.specifier for each in requirements if each.name == library]
    assert ranges and not any("999" in versions for versions in ranges)


def test_torchs_gloo_options_still_choose_the_listening_address():
    import torch.distributed as dist

    from stretto.protocol.collectives import gloo_options

    def listening():
        sockets = psutil.Process().net_connections("tcp")
        return {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}

    before = listening()
    # A loopback address that Gloo would never choose by itself.
    group = dist.ProcessGroupGloo(dist.HashStore(), 0, 1, gloo_options("127.0.0.7"))
    assert {address.ip for address in listening() - before} == {"127.0.0.7"}
    assert (group.options._timeout, group.options._threads) == (datetime.timedelta(hours=1), 1)


def test_ray_still_tells_the_free_resources_of_each_node(monkeypatch):
    from ray._private import state

    from stretto.deploy.launchers.ray_launcher import free_resources_by_node

    # Only the query of the cluster is replaced. The end-to-end tests of Ray ask a real one.
    free = {"a1": {"CPU": 2.0}, "b2": {"CPU": 1.0, "GPU": 1.0}}
    monkeypatch.setattr(state.GlobalState, "available_resources_per_node", lambda self: free)
    assert free_resources_by_node() == free


def test_xgrammars_bindings_still_load_without_torch_or_transformers():
    program = "import sys, stretto.grammar.xgrammar_engine as e; e._bindings(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", program], text=True).split()
    assert "tvm_ffi" in loaded
    assert not {"torch", "transformers", "xgrammar"} & set(loaded)


def test_xgrammars_bindings_still_take_the_arguments_that_we_pass():
    from stretto.grammar.xgrammar_engine import _bindings

    declared = {
        f"{owner.name}.{method.name}": ", ".join(
            ast.unparse(argument.annotation)
            for argument in method.args.posonlyargs
            if argument.annotation
        )
        for owner in ast.parse(inspect.getsource(_bindings())).body
        if isinstance(owner, ast.ClassDef)
        for method in ast.walk(owner)
        if isinstance(method, ast.FunctionDef)
    }
    assert {name: declared.get(name) for name in XGRAMMAR_CALLS} == XGRAMMAR_CALLS
