import re

import pytest

from tests.support.paths import ROOT
from transfer.pages.layout import Layout, Plane, Role
from transfer.pages.pool import PagePool
from transfer.pages.reservations import Progress
from transfer.protocol.handshake import Greeting, agree
from transfer.protocol.messages import Commit, Confirm, LeaseId, Open
from transfer.protocol.source import Source, StopComputing
from transfer.protocol.states import LEASE, PULL, PullState
from transfer.protocol.transitions import IllegalTransition


@pytest.mark.parametrize(
    ("title", "transitions"), [("A lease, at the source", LEASE), ("A pull, at the sink", PULL)]
)
def test_the_docs_draw_the_table(title, transitions):
    page = (ROOT / "docs/understand/protocol.md").read_text()
    [diagram] = re.findall(rf"title: {title}\n(.*?)```", page, re.DOTALL)
    drawn = [line.strip() for line in diagram.splitlines() if "-->" in line]
    arrows = [f"{before} --> {after}: {event}" for (before, after), event in transitions.table.items()]
    assert sorted(drawn) == sorted([f"[*] --> {transitions.first}", *arrows])


def test_a_transition_outside_the_table_is_refused():
    with pytest.raises(IllegalTransition, match="from quarantined to delivered"):
        PULL.take(PullState.QUARANTINED, PullState.DELIVERED)


def test_a_commit_stops_a_job_whose_wanted_pages_came_early():
    me, pool, lease = Greeting("source", {}), PagePool(1), LeaseId("sink", 1)
    source = Source(me, Layout((Plane("kv", Role.KV, 8, 1, "", ratio=8),)), {"kv": pool}, 1.0)
    source.receive(Open(lease, agree(me, me), 1, range(12), b"", {"kv": [0]}, 0))
    source.computed(lease, Progress(8, {"kv": {0: pool.allocate(1)[0]}}, 0))
    [offer] = source.sealed(lease, 0, [b""])
    assert source.receive(Commit(lease, [offer.generations])) == [Confirm(lease, 0), StopComputing(lease)]
