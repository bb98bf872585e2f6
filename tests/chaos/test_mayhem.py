"""64 agents' conversations under faults, in pools that hold a few of them at a time."""

import pytest

from tests.chaos import islands
from tests.chaos.mayhem import Mayhem, repertoire
from tests.chaos.pool import pool
from tests.chaos.workload import Crowd

SOME = {
    "nixl": [
        ("prefill", "trap", "source.sealed", "SIGKILL"),
        ("decode", "trap", "sink.reading", "SIGSTOP"),
        ("decode", "delay", 0.5, 1),
        ("decode", "flip", "index_k", 1),
        ("client", "storm"),
    ],
    "grpc": [
        ("decode", "trap", "sink.decoding", "SIGKILL"),
        ("prefill", "trap", "source.sending", "SIGSTOP"),
        ("prefill", "lapse"),
        ("client", "storm"),
    ],
}


async def check(model, scripts, transport, faults, apart=False):
    with pool(model, transport=transport, islanders=[1] * apart, cache_tokens=2048) as made:
        crowd = Crowd(made.url, scripts)
        mayhem = Mayhem(made, crowd)
        await mayhem.run(faults)
        made.heal()
        assert mayhem.amiss() == []
        assert crowd.outcomes["right"] > 128
        assert made.struck.total() == len(faults)
        assert made.metric("baton_transfer_bytes_total", plane="index_k", transport=transport)


@pytest.mark.parametrize("transport", SOME)
async def test_some_faults(model, scripts, transport):
    apart = transport == "grpc" and islands.possible()
    await check(model, scripts, transport, SOME[transport] + [("decode", "partition")] * apart, apart)


@pytest.mark.full
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("transport", SOME)
async def test_every_fault(model, scripts, transport):
    apart = transport == "grpc" and islands.possible()
    await check(model, scripts, transport, repertoire(transport, apart=apart), apart)
