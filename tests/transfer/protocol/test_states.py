import re
from contextlib import nullcontext

import pytest

from tests.support.paths import ROOT
from transfer.pages.layout import Layout, Plane, Role
from transfer.pages.pool import PagePool
from transfer.pages.prefix import Prefix
from transfer.pages.reservations import Progress, Reservation
from transfer.protocol.handshake import Greeting, agree
from transfer.protocol.messages import Abort, Cause, Commit, Confirm, LeaseId, Offer, Open
from transfer.protocol.sink import Sink
from transfer.protocol.source import Compute, Source, StopComputing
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


def sliding_layout():
    """At 11 tokens, `kv` holds pages 0 to 2. `window` holds 4 and 5, and 3 for a hit at 8 tokens."""
    return Layout((Plane("kv", Role.KV, 4, 1, ""), Plane("window", Role.WINDOW, 2, 1, "", lookback=2)))


def reservation(hits, kv, window):
    def table(indexes):
        return {index: index for index in indexes}

    empty = {"kv": table(kv), "window": table(window)}
    return Reservation("r", Prefix(range(11)), 11, {"kv": table(hits), "window": {}}, empty)


@pytest.mark.parametrize(
    ("hits", "kv", "window", "accepted"),
    [
        ([], [2, 0, 1], [3, 4, 5], True),
        ([0], [1, 2], [4, 5], True),
        ([], [0, 2], [4, 5], False),
        ([0], [0, 1, 2], [4, 5], False),
        ([], [0, 1, 2, 3], [4, 5], False),
        ([], [0, 1, 2], [3, 5], False),
        ([], [0, 1, 2], [2, 4, 5], False),
    ],
)
def test_a_reservation_may_leave_out_only_what_a_later_hit_would_need(hits, kv, window, accepted):
    me, sink = Greeting("source", {}), Sink("sink", sliding_layout())
    with nullcontext() if accepted else pytest.raises(ValueError, match="not those of the manifest"):
        _, (request, _) = sink.open(agree(me, me), reservation(hits, kv, window))
        assert request.wanted == {"kv": sorted(kv), "window": window}


@pytest.mark.parametrize(
    ("wanted", "accepted"),
    [
        ({"kv": [2, 0], "window": [3, 5]}, True),
        ({"kv": [3, 0]}, False),
        ({"window": [2, 4]}, False),
        ({"other": []}, False),
    ],
)
def test_a_source_offers_nothing_outside_the_manifest(wanted, accepted):
    me, pins = Greeting("source", {}), {"kv": PagePool(8), "window": PagePool(8)}
    source = Source(me, sliding_layout(), pins, 1.0)
    [command] = source.receive(Open(LeaseId("sink", 1), agree(me, me), 1, range(11), b"", wanted, 0))
    assert isinstance(command, Compute if accepted else Abort)


def test_an_offer_out_of_order_is_refused_since_its_partial_page_would_be_sealed():
    me, sink = Greeting("source", {}), Sink("sink", sliding_layout())
    lease, _ = sink.open(agree(me, me), reservation([], [0, 1, 2], [4, 5]))
    abort, *_ = sink.receive(Offer(lease, 0, "kv", [2, 0], [7, 8], [1, 1], [0]))
    assert abort == Abort(lease, Cause.FAILED, "the source offered pages out of order")
