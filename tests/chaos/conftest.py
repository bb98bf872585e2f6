import asyncio

import pytest

from tests.chaos.pool import pool
from tests.chaos.workload import record, write_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("agent"))


@pytest.fixture(scope="session")
def scripts(model):
    with pool(model, 0, 1, hasty=False) as quiet:
        return asyncio.run(record(quiet, model, 16, 3))
