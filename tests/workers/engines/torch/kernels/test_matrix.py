import threading
import time

import pytest
import torch
from torch.nn import functional

from workers.engines.torch.kernels.matrix import Matrix
from workers.engines.torch.kernels.rowwise import rms_norm

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_products_equal_torchs_and_ignore_the_batch(kernels, dtype):
    for outputs, inputs in [(1, 1), (3, 130), (17, 5), (64, 64), (65, 63), (200, 301)]:
        weight, x = torch.randn(outputs, inputs).to(dtype), torch.randn(29, inputs)
        for bias in (None, torch.randn(outputs)):
            matrix = Matrix(kernels, weight, bias)
            whole = matrix(x)
            torch.testing.assert_close(
                whole, functional.linear(x, weight.float(), bias), atol=1e-4, rtol=1e-5
            )
            for rows in (1, 2, 3, 4, 5, 6, 7, 13):
                assert torch.equal(torch.cat([matrix(part) for part in x.split(rows)]), whole)
            assert matrix(x[:0]).shape == (0, outputs)


def test_threads_keep_the_bits(kernels, set_threads):
    weight, x = torch.randn(333, 200).bfloat16(), torch.randn(31, 200)
    alone = Matrix(kernels, weight)(x)
    set_threads(3)
    assert torch.equal(Matrix(kernels, weight)(x), alone)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_weights_and_inputs_keep_every_bit_in_the_least_room(kernels, dtype):
    weight, x = torch.randn(70, 33).to(dtype), torch.randn(33) * 1e6
    matrix = Matrix(kernels, weight.float())
    assert torch.equal(matrix(torch.diag(x)), x[:, None] * weight.float().T)
    rows = torch.tensor([69, 0, 16, 15, 33, 0])
    assert matrix[rows].dtype == dtype
    assert torch.equal(matrix[rows], weight[rows])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_nan_reaches_its_own_row_or_column_and_no_other(kernels, dtype):
    weight, x = torch.randn(70, 33).to(dtype), torch.randn(9, 33)
    weight[20, 32] = x[7, 0] = torch.nan
    assert torch.equal(Matrix(kernels, weight)(x).isnan(), (x @ weight.float().T).isnan())


@pytest.mark.parametrize("width", [1, 7, 16, 24, 100, 577])
def test_norms_equal_torchs(kernels, width):
    x, gain = torch.randn(3, 2, width) * 10, torch.randn(width)
    x[0, 0], x[1, 1, -1] = 0, torch.nan
    for each in (gain, None):
        expected = functional.rms_norm(x, [width], each, 1e-2)
        torch.testing.assert_close(rms_norm(kernels, x, each, 1e-2), expected, equal_nan=True)


def test_what_does_not_fit_is_refused(kernels):
    matrix = Matrix(kernels, torch.randn(5, 4))
    for x in (
        torch.zeros(2, 3),
        torch.zeros(2, 4).half(),
        torch.zeros(4, 2).T,
        torch.zeros(2, 4, device="meta"),
    ):
        with pytest.raises(IndexError, match=r"needs dense torch.float32 \[2, 4\]"):
            matrix(x)
    for row in (-1, 5):
        with pytest.raises(IndexError, match="from 0 to 4"):
            matrix[torch.tensor([0, row])]
    with pytest.raises(IndexError):
        Matrix(kernels, torch.randn(5, 4), torch.randn(4))
    with pytest.raises(IndexError):
        rms_norm(kernels, torch.zeros(2, 4), torch.zeros(3), 1)


def test_other_threads_run_during_a_call(kernels):
    """The output's first row is written early and its last late, so only then can one be seen alone."""
    matrix, x, out = Matrix(kernels, torch.ones(8, 4096)), torch.ones(2048, 4096), torch.zeros(2048, 8)
    x.new_empty, rows, seen = lambda *shape: out, out.numpy(), threading.Event()

    def multiply():
        while not seen.is_set():
            rows[:, 0] = [0] * len(rows)  # With the GIL held.
            matrix(x)

    thread, deadline = threading.Thread(target=multiply), time.monotonic() + 30
    thread.start()
    while (midway := rows[[0, -1], 0].tolist()) != [4096, 0] and time.monotonic() < deadline:
        pass
    seen.set()
    thread.join()
    assert midway == [4096, 0]
