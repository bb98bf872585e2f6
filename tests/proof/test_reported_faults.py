"""Twelve kinds of fault that have been reported against other servers, each as one schedule.

Each runs twice: on the real machines, where it must do no harm, and with one guard out, where it must.
Digests are off in both runs, unless they are the guard.
"""

import pytest

from tests.proof import guards
from tests.proof.exhaustive.script import Holding, play
from tests.proof.exhaustive.sides import Fault
from tests.proof.exhaustive.world import Shape, World
from tests.proof.guards import Machines, without
from tests.proof.violation import Invariant, Violation


def survives(schedule, *, but_not, shape=None, machines=None, harm=Invariant.BYTES):
    shape = shape or Shape()
    with pytest.raises(Violation) as caught:
        play(World(shape, but_not, set(Fault), {harm}), schedule)
    assert caught.value.invariant is harm
    return play(World(shape, machines or without(), set(Fault)), schedule)


def test_late_write_after_an_abort():
    """sglang#24527. A's bytes are on the wire when A is cancelled, and land once B could have the page."""
    played = survives(
        [
            Holding("D/1 kv lands"),
            "client cancels A",
            Holding("D/1 kv lands|finishes B"),
            "read D/1 kv lands",
        ],
        but_not=without(sink=guards.NoQuarantine),
    )
    assert not played.impossible
    assert played.trace.index("read D/1 kv ends") < played.trace.index("sink opens D/2 for B")


def test_send_before_the_kernel_ends():
    """sglang#33970. The source's device is slow to write the pages that its engine has reported."""
    played = survives(
        [Holding("source kernel|gets Confirm"), "source kernel writes"],
        but_not=without(source=guards.OffersAtOnce),
    )
    assert not played.impossible
    assert played.has(r"read D/1 kv takes kv\(a\)")


def test_local_kernel_over_received_pages():
    """vllm#45357. A's last kernel is still queued when B's handoff gets A's pages."""
    played = survives(
        [Holding("sink kernel|finishes B"), r"sink kernel writes kv\(a\.\) to page 0"],
        but_not=without(sink=guards.NoFence),
    )
    assert not played.impossible
    assert played.has(r"lands kv\(b\) in sink page 0")


def test_read_after_the_lease_lapsed():
    """vllm#21570. The source gives A's pages to B, and the sink, not yet told, reads them with success."""
    played = survives(
        [
            "sink opens D/1 for A",
            Holding("D/1 kv takes|for B"),
            "source lets D/1 lapse",
            Holding("D/1 kv takes|Abort D/1"),
            r"read D/1 kv takes kv\(b\)",
            Holding("Abort D/1"),
        ],
        shape=Shape(sink_room=2),
        but_not=without(source=guards.ConfirmsAnything),
    )
    assert not played.impossible
    assert played.has("source gets Commit D/1")
    assert played.has("sink opens D/3 for A")


def test_one_read_fails_while_its_siblings_go_on():
    """vllm#56104. The KV read fails; the index-K read of the same handoff lands much later."""
    played = survives(
        [
            Holding("D/1 .* lands"),
            "read D/1 kv fails",
            Holding("D/1 index_k lands|finishes B"),
            "read D/1 index_k lands",
        ],
        but_not=without(sink=guards.NoQuarantine),
    )
    assert not played.impossible
    assert played.trace.index("read D/1 index_k ends") < played.trace.index("sink opens D/2 for A")


def test_completion_before_the_data():
    """Mooncake#1071. The transport reports a read as done, and its bytes come only after the check."""
    played = survives(
        [
            Holding("D/1 kv lands"),
            "D/1 kv is reported done too early",
            "sink checks D/1 kv",
            Holding("lands|opens"),
        ],
        machines=Machines(),
        but_not=without(),
    )
    assert not played.impossible
    assert not played.has("Commit D/1")


def test_reused_slot():
    """sglang#17259. What was meant for a cancelled request finds another request under the same id."""
    played = survives(
        [
            Holding("gets Offer"),
            "client cancels A",
            r"sink opens D/\d for B",
            Holding("source gets (Abort|Open)"),
        ],
        but_not=without(sink=guards.ReusesLeaseIds),
    )
    assert not played.impossible
    assert played.trace.index("client cancels A") < played.trace.index("sink gets Offer D/1 kv")
    assert not played.has("read D/1")


def test_index_k_through_the_wrong_page_table():
    """sglang#31901. KV arrives whole, but the index-K read takes a page of another request."""
    played = survives(
        [Holding("index_k takes"), r"read D/1 index_k strays to source page \d, takes index_k\(b\)"],
        shape=Shape(2, 2),
        machines=Machines(),
        but_not=without(),
    )
    assert not played.impossible
    assert not played.has("Commit D/1")


def test_decode_goes_on_after_prefill_aborted():
    """sglang#30233. The source's job fails between two chunks, when the first has arrived."""
    played = survives(
        [
            "sink opens D/1 for A",
            "source gets Open D/1",
            "source queues a kernel",
            Holding("source queues a kernel"),
            "source fails the job of D/1",
        ],
        shape=Shape(prompts={"A": "xya.", "B": "xyb."}),
        but_not=without(sink=guards.DecodesAfterAbort),
    )
    assert not played.impossible
    assert played.has("sink checks D/1 kv")
    assert played.has("sink opens D/2 for A")


def test_pages_stranded_by_a_cancel():
    """dynamo#7489. The client leaves while the source has pages pinned and the sink is reading them."""
    played = survives(
        [Holding("lands"), "client cancels A"],
        but_not=without(source=guards.KeepsPinsAfterCancel),
        harm=Invariant.PAGES,
    )
    assert not played.impossible
    assert not played.has("lapse|gives up"), "the pages came back only by a timer"


def test_restarted_peer():
    """vllm#49238. The source restarts under a read, and a repeated Open reaches its successor."""
    played = survives(
        [
            "sink opens D/1 for A",
            "source gets Open D/1, and a copy stays",
            Holding("gets Open|takes"),
            "source restarts",
            "read D/1 kv takes nothing",
            "source gets Open D/1",
            Holding("gets Commit|gets Abort"),
            "source gets Commit D/1",
        ],
        but_not=without(source=guards.IgnoresTerms),
    )
    assert not played.impossible
    assert not played.has("Confirm D/1")


def test_config_difference_that_passes_the_handshake():
    """vllm#49230. The peers' pages have the same shapes and sizes, but come from other weights."""
    played = survives(
        [], shape=Shape(source_weights="other "), but_not=without(agree=guards.agree_to_anything)
    )
    assert played.has("sink refuses P")
    assert played.has("sink computes A itself")
    assert not played.has("Open")
