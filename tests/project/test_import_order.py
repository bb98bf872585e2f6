"""Inside a package too, imports run down its list of folders, and no modules import each other in a ring."""

import ast
from graphlib import TopologicalSorter

import pytest

from tests.support.paths import ROOT

# From the top. Folders that share a place, joined by spaces, may not import one another.
ORDER = {
    "": ["orchestrator", "workers", "transfer", "protos"],
    "orchestrator": ["cli", "tools", "cluster", "operations", "api", "routing", "chat", "text", "config"],
    "orchestrator.api": ["http", "keys", "records", "replies", "requests", "completion"],
    "orchestrator.chat": ["deepseek template", "tool_formats", "grammar"],
    "orchestrator.tools": ["bench verify", "client"],
    "workers": ["server", "engines", "checkpoint", "api"],
    "workers.engines": ["torch vllm sglang", "base"],
    "workers.engines.torch": ["models", "layers", "kernels"],
    "transfer": ["handoff", "tiers", "transports", "protocol", "pages", "rpc"],
}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ORDER[""]
    for path in (ROOT / package).rglob("*.py")
}


def imported(path):
    """Also from inside functions and for type checkers, which is where a ring would hide."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            for alias in node.names:
                yield name if (name := f"{node.module}.{alias.name}") in MODULES else node.module


IMPORTS = {module: {name for name in imported(path) if name in MODULES} for module, path in MODULES.items()}


def folder_of(module, package):
    """The folder of `package` that holds `module`, if one does."""
    prefix = f"{package}." if package else ""
    name = module.removeprefix(prefix).partition(".")[0]
    return name if module.startswith(prefix) and MODULES[prefix + name].name == "__init__.py" else None


@pytest.mark.parametrize("package", ORDER)
def test_imports_run_down_the_folders(package):
    place = {folder: index for index, row in enumerate(ORDER[package]) for folder in row.split()}
    assert {folder_of(module, package) for module in MODULES} - {None} <= place.keys()
    upward = [
        f"{module} imports {name}"
        for module, names in IMPORTS.items()
        for name in names
        if (ours := folder_of(module, package)) and (theirs := folder_of(name, package))
        if ours != theirs and place[ours] >= place[theirs]
    ]
    assert upward == []


def test_no_modules_import_each_other_in_a_ring():
    TopologicalSorter(IMPORTS).prepare()


def test_a_router_takes_only_the_api_and_the_checkpoint_from_workers():
    """The commands and the replicas' shell also run workers."""
    beyond = [
        f"{module} imports {name}"
        for module, names in IMPORTS.items()
        if folder_of(module, "orchestrator") not in (None, "cli", "cluster")
        for name in names
        if folder_of(name, "workers") not in (None, "api", "checkpoint")
    ]
    assert beyond == []
