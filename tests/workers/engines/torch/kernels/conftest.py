import os
from pathlib import Path

import pytest
import torch

from workers.engines.torch.kernels import build, huge_pages, library


@pytest.fixture(params=library.instruction_sets())
def kernels(request, monkeypatch):
    """Each instruction set that this CPU has."""
    if folder := os.environ.get("SANITIZED_KERNELS"):
        # The sanitizer knows the bounds only of what came from `malloc`.
        monkeypatch.setattr(huge_pages, "zeros", torch.zeros)
    path = Path(folder or build.FOLDER, build.library_name(request.param))
    if not path.exists():
        pytest.skip("needs the kernels: install gcc and run `make install`")
    torch.manual_seed(0)
    return library.Kernels(path)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
