"""pyproject.toml declares what the code imports, within bounds. test_install.py shows that they work."""

import ast
import sys
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.dependencies import DEPENDENCIES, PACKAGES, PYPROJECT, lowest
from tests.support.paths import ROOT

EXTRAS = PYPROJECT["project"]["optional-dependencies"]
ENGINES = [Requirement(line) for line in EXTRAS["vllm"] + EXTRAS["sglang"]]
BUILD = [Requirement(line) for line in PYPROJECT["build-system"]["requires"]]
DECLARED = {canonicalize_name(requirement.name) for requirement in DEPENDENCIES}
# vLLM and SGLang are extras. pydantic and torch's CUDA builds each pin the exact release of the other two.
UNDECLARED = {"vllm", "sglang", "pydantic_core", "triton"}
# uvicorn imports it for us, by name.
USED_BY_NAME = {"httptools"}


@pytest.fixture(scope="module")
def providers():
    """For each outside module that the code imports, the distributions that have it."""
    modules = set()
    for path in (path for package in PACKAGES for path in (ROOT / package).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                modules |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module.partition(".")[0])
    modules -= {*sys.stdlib_module_names, *PACKAGES, *UNDECLARED}
    installed = packages_distributions()
    return {module: set(map(canonicalize_name, installed.get(module, ()))) for module in modules}


def test_every_import_is_declared(providers):
    assert [module for module, names in providers.items() if not names & DECLARED] == []


def test_every_dependency_is_used(providers):
    assert DECLARED.difference(*providers.values()) == USED_BY_NAME


def test_every_dependency_has_both_bounds():
    def is_bounded(requirement):
        operators = {each.operator for each in requirement.specifier}
        return operators == {"=="} or operators >= {">=", "<"}

    assert [str(each) for each in [*DEPENDENCIES, *ENGINES, *BUILD] if not is_bounded(each)] == []


def test_the_pinned_versions_are_within_the_bounds():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pairs = (line.split("==") for line in lines if not line.startswith("#"))
    pinned = {canonicalize_name(name): version for name, version in pairs}
    assert [
        str(each) for each in DEPENDENCIES if pinned[canonicalize_name(each.name)] not in each.specifier
    ] == []


@pytest.mark.parametrize(
    ("declared", "pin"),
    [("a[b]>=2.61,<2.62", "a==2.61"), ("a==1.5; os_name == 'posix'", 'a==1.5; os_name == "posix"')],
)
def test_a_lower_bound_becomes_a_pin(declared, pin):
    assert lowest(Requirement(declared)) == pin
