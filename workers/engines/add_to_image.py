"""Installs Baton in an image that has its own vLLM or SGLang. The Dockerfile runs this with its Python.

Baton gets a virtual environment that also sees the image's packages, so none of their files changes.
"""

import site
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

ENGINES = ("vllm", "sglang")


def engine_constraints(engine: str) -> list[str]:
    """The engine's own limits on what Baton may add, but for those that the image's maker has overridden."""
    constraints = []
    for requirement in map(Requirement, metadata.requires(engine) or ()):
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        installed = next(iter(metadata.distributions(name=requirement.name)), None)
        if installed and requirement.specifier.contains(installed.version, prereleases=True):
            constraints.append(f"{requirement.name}{requirement.specifier}")
    return constraints


def install(source: Path, target: Path) -> None:
    declared = tomllib.loads((source / "pyproject.toml").read_text())["project"]["dependencies"]
    wanted = {each.name: each for each in map(Requirement, declared)}
    if not (engines := [name for name in ENGINES if any(metadata.distributions(name=name))]):
        sys.exit(f"{sys.executable} has neither vLLM nor SGLang; ENGINE_IMAGE's python3 must run one of them")
    constraints = [line for engine in engines for line in engine_constraints(engine)]
    torch = metadata.version("torch")
    # pip must not resolve torch, nor NIXL, which needs it: it would undo a patched NCCL, for one.
    supported, nixl = wanted.pop("torch").specifier, wanted.pop("nixl").specifier
    if not supported.contains(torch, prereleases=True):
        sys.exit(f"the image has torch {torch}, but Baton needs torch{supported}; start from another image")

    def pip(*arguments: object) -> None:
        subprocess.run([target / "bin/python", "-m", "pip", *map(str, arguments)], check=True)

    venv.create(target, symlinks=True, with_pip=True)
    pip("uninstall", "--yes", "setuptools")  # It would hide the image's.
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(target)}))
    # Not --system-site-packages, which misses an engine that is in a virtual environment itself.
    lines = [f"import site; site.addsitedir({folder!r})\n" for folder in site.getsitepackages()]
    (packages / "image.pth").write_text("".join(lines))
    with tempfile.NamedTemporaryFile("w") as file:
        print(*constraints, sep="\n", file=file, flush=True)
        pip("install", "--no-cache-dir", "--constraint", file.name, *wanted.values())
    builds = (f"{name}{nixl}" for name in ("nixl", "nixl-cu12", "nixl-cu13"))
    pip("install", "--no-cache-dir", "--no-deps", *builds, source)
    # KubeRay runs `ray`. The image's own command would not see Baton.
    if not (ray := target / "bin/ray").exists():
        ray.write_text(f'#!/bin/sh\nexec {target}/bin/python -P -m ray.scripts.scripts "$@"\n')
        ray.chmod(0o755)


if __name__ == "__main__":
    install(*map(Path, sys.argv[1:]))
