"""What pyproject.toml declares. As a script, prints each dependency pinned to its lower bound."""

import tomllib

from packaging.requirements import Requirement

from tests.support.paths import ROOT

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
DEPENDENCIES = [Requirement(line) for line in PYPROJECT["project"]["dependencies"]]


def lowest(requirement):
    (version,) = (each.version for each in requirement.specifier if each.operator in (">=", "=="))
    return f"{requirement.name}=={version}" + (f"; {requirement.marker}" if requirement.marker else "")


if __name__ == "__main__":
    print(*map(lowest, DEPENDENCIES), sep="\n")
