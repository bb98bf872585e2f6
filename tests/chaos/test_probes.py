"""A worker whose weights change in memory, among real processes."""

import pytest

from tests.chaos.pool import pool
from tests.chaos.wrong_weights import change_weights_in


@pytest.fixture(scope="module")
def made(model):
    with pool(model, 1, 1, probe_seconds=1) as made:
        yield made


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_worker_whose_weights_change_is_taken_out_and_replaced(made, role):
    change_weights_in(made, role)
