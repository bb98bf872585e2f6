"""`baton verify` flags the control and passes Baton, under the same delays."""

import random

import pytest

from orchestrator.traffic.client import Target
from orchestrator.verify.check import Plan, check
from tests.chaos.control import congested

PLAN = Plan(concurrency=8, probes=3, rounds=1, context=256, max_tokens=4, tolerance=1.0, evict_tokens=0)


@pytest.mark.parametrize("racy", [True, False], ids=["control", "baton"])
async def test_verify_flags_only_the_control(model, racy):
    with congested(model, racy=racy) as server:
        report = await check(Target(server.url), PLAN, lambda *_: lambda: None, random.Random(0))
        handed_over = server.metric("baton_transfer_bytes_total", plane="index_k")
    print(*map(ascii, report.lines()), sep="\n")
    assert handed_over and report.quiet_failures
    if racy:
        assert "diverged" in {fault.kind for fault in report.faults}
    else:
        assert not report.faults and report.answers.keys() == {"same"}
        assert not report.notes, "Baton's own counts show that the salts kept its cache out of it"
