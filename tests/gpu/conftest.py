"""Checks that run on each device: those on CUDA carry the marker `gpu`, and the others run everywhere.

A GPU node may have few of Baton's dependencies, so `PARTS` says what each file needs.
"""

import os
from functools import partial
from importlib import import_module

import pytest

from tests.support.gpu_report import PARTS, gpu_names

HAS_GPU = bool(gpu_names())
if not HAS_GPU:
    # Read when a kernel is defined. Triton's interpreter runs the same kernel on the CPU.
    os.environ["TRITON_INTERPRET"] = "1"


class PartModule(pytest.Module):
    def collect(self):
        for name in PARTS[self.path.name].needs.split():
            try:
                import_module(name)
            except ModuleNotFoundError as error:
                pytest.skip(f"needs {name if name.startswith(error.name) else error.name}")
        return super().collect()


def pytest_configure(config):
    if not config.pluginmanager.hasplugin("timeout"):
        config.addinivalue_line("markers", "timeout: has no effect without pytest-timeout")


def pytest_pycollect_makemodule(module_path, parent):
    return PartModule.from_parent(parent, path=module_path)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def note(record_property):
    """Adds a line to the report."""
    return partial(record_property, "note")


@pytest.fixture
def no_rdma(monkeypatch):
    """Tests have a network namespace of their own, in which RoCE devices show but do not work."""
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
