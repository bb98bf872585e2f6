"""A router weighs loading a prefix from a tier against computing it."""

from dataclasses import replace

import pytest

from orchestrator.routing.policy import RouteQuery, RoutingPolicy
from orchestrator.routing.room import Candidate
from orchestrator.routing.short_hashes import short_hashes
from transfer.pages.pool import PageCounts
from workers.api import wire
from workers.api.cache_events import CacheEvents
from workers.api.status import WorkerStatus
from workers.api.tier_status import TierStatus
from workers.api.work import Work

PROMPT = list(range(2048))
QUERY = RouteQuery(10, short_hashes(PROMPT, b""), tokens=len(PROMPT))


def events(length):
    return CacheEvents(1, [short_hash for _, short_hash in short_hashes(PROMPT[:length], b"")])


def status(name, pool=0, load_seconds=None, **tiers):
    """It computes 1,000 tokens a second, and has loaded 100,000 in `load_seconds`."""
    plain = WorkerStatus(name, "decode", 1, "same", 9999, 0, 0, PageCounts(), healthy=True, draining=False)
    loaded = {"loaded_tokens": 100_000, "load_seconds": load_seconds} if load_seconds else {}
    told = replace(
        plain,
        cache=events(pool),
        work=Work(seconds=1, tokens=1000),
        tiers=[TierStatus(tier, **loaded) for tier in tiers],
        tier_events={tier: events(length) for tier, length in tiers.items()},
    )
    return wire.decode_status(wire.encode_status(told))


def policy_of(*statuses, loads=()):
    policy = RoutingPolicy()
    for each in statuses:
        policy.hear(each)
        policy.update(each.id, Candidate(each, dict(loads).get(each.id, 0)))
    return policy


@pytest.mark.parametrize(
    ("loser", "winner"),
    [
        ({}, {"disk": 1024}),
        ({"disk": 2048}, {"host": 2048}),
        ({"host": 2048}, {"pool": 2048}),
        ({"disk": 2048}, {"pool": 1024, "disk": 2048}),
        ({"pool": 1024}, {"disk": 2048, "load_seconds": 10}),
        ({"disk": 2048, "load_seconds": 70}, {"pool": 1024}),
    ],
)
def test_the_cheapest_way_to_the_prompt_wins(loser, winner):
    """A tie would go to `a`."""
    assert policy_of(status("a", **loser), status("b", **winner)).route(QUERY).decode == "b"


def test_a_holder_is_found_among_lighter_workers_and_has_only_the_rest_to_compute():
    policy = policy_of(*map(status, "abcdefg"), status("h", disk=1536), loads={"h": 2})
    route = policy.route(QUERY)
    assert (route.decode, route.tokens, policy.uncached(QUERY)) == ("h", 512, 512)


def test_what_was_evicted_or_went_with_its_worker_is_forgotten():
    policy = policy_of(status("a", host=2048), status("b", disk=1024))
    policy.hear(replace(status("a"), tier_events={"host": CacheEvents(2, evicted=events(2048).stored)}))
    assert policy.uncached(QUERY) == 1024
    policy.forget("b")
    assert policy.uncached(QUERY) == 2048


def test_a_tier_of_a_later_release_is_passed_over():
    assert policy_of(status("a"), status("b", remote=2048)).route(QUERY).decode == "a"
