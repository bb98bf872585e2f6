"""Compiles the CPU kernels as the package is built. Without a compiler, it is built without them."""

import runpy
import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

KERNELS = "workers/engines/torch/kernels"


class KernelsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        builder = runpy.run_path(f"{self.root}/{KERNELS}/build.py")
        self._scratch = TemporaryDirectory()
        try:
            if version == "editable":
                builder["build"]()
                return
            libraries = builder["build"](Path(self._scratch.name))
        except builder["BuildError"] as error:
            self.app.display_warning(f"The CPU kernels were not built: {error}")
            return
        build_data["force_include"] |= {str(path): f"{KERNELS}/{path.name}" for path in libraries}
        # ctypes loads them, so they suit any Python.
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data |= {"pure_python": False, "tag": f"py3-none-{platform}"}

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
