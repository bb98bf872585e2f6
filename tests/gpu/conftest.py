"""Checks that run on each device: those on CUDA carry the marker `gpu`, and the others run everywhere.

They need only torch, triton, safetensors, numpy, xxhash and pytest.
"""

import os

import pytest
import torch

if not torch.cuda.is_available():
    # Read when a kernel is defined. Triton's interpreter runs the same kernel on the CPU.
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
