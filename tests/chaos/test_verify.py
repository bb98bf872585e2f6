"""`baton verify` flags the control and passes Baton, under the same delays."""

import random

import pytest

from orchestrator.tools.client.streaming import Target
from orchestrator.tools.verify.check import VerifyOptions, check
from tests.chaos.control import congested

# One conversation, of about 300 tokens: long enough for V4 to cache a part of it.
PLAN = VerifyOptions(
    concurrency=4, conversations=1, rounds=1, context=4096, max_tokens=12, tolerance=1.0, evict_tokens=0
)


@pytest.mark.parametrize("racy", [True, False], ids=["control", "baton"])
async def test_verify_flags_only_the_control(model, racy):
    with congested(model, racy=racy) as server:
        report = await check(Target(server.url), PLAN, lambda *_: lambda: None, random.Random(0))
    print(*map(ascii, report.lines()), sep="\n")
    assert report.quiet_failures
    if racy:
        assert "diverged" in {fault.kind for fault in report.faults}
    else:
        assert not report.faults and report.answers == {"same": 8}
        assert not report.notes, "Baton's own counts show that the salts kept its cache out of the loaded run"
