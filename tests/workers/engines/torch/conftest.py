import pytest

from workers.engines.torch.kernels import library


@pytest.fixture
def without_kernels(monkeypatch):
    """As on a GPU, or after an install with no compiler."""
    monkeypatch.setattr(library, "load", lambda: None)


@pytest.fixture(params=["kernels", "no kernels"])
def with_and_without_kernels(request):
    if request.param == "no kernels":
        request.getfixturevalue("without_kernels")
