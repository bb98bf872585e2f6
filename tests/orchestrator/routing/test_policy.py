from collections import Counter as Tally
from dataclasses import replace

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from orchestrator.routing.metrics import merge_expositions, reporter
from orchestrator.routing.policy import OVERLOAD, Route, RouteQuery, RoutingPolicy
from orchestrator.routing.room import Candidate
from orchestrator.routing.short_hashes import short_hashes
from transfer.pages.pool import PageCounts
from workers.api.cache_events import CacheEvents
from workers.api.status import WorkerStatus


def worker(name, load=0, late=False, **changes):
    role = {"p": "prefill", "d": "decode"}[name[0]]
    status = WorkerStatus(name, role, 1, "same", 100, 0, 0, PageCounts(), healthy=True, draining=False)
    return Candidate(replace(status, **changes), load, late)


def policy_of(*workers):
    policy = RoutingPolicy()
    for each in workers:
        policy.update(each.status.id, each)
    return policy


def route(workers, length, **query):
    return policy_of(*workers).route(RouteQuery(length, **query))


def cache(policy, name, tokens, salt=b""):
    policy.hear(
        worker(
            name, cache=CacheEvents(1, [short_hash for _, short_hash in short_hashes(tokens, salt)])
        ).status
    )


def query(tokens, salt=b"", **fields):
    return RouteQuery(10, short_hashes(tokens, salt), **fields)


def test_the_least_loaded_come_first():
    pool = [worker("d1", 5), worker("d2", 2), *(worker(f"p{i}", 9 - i) for i in range(5))]
    assert route(pool, 10) == Route("d2", ("p4", "p3", "p2"))


def test_only_workers_with_one_fingerprint_pair():
    pool = [worker("d1"), worker("p1", fingerprint="other"), worker("p2", 50)]
    assert route(pool, 10) == Route("d1", ("p2",))
    assert route(pool[:2], 10) == Route("d1", ())


def test_an_answer_goes_on_where_only_the_pages_differ_and_takes_them_from_that_workers_sources():
    began = worker("d0", answer_fingerprint="a").status
    others = [worker("d1", answer_fingerprint="b"), worker("p1", answer_fingerprint="a")]
    fit = [worker("d2", 50, fingerprint="new", answer_fingerprint="a"), worker("p2", fingerprint="new")]
    assert route(others, 10, begun_on=began) is None
    assert route(others + fit, 10, begun_on=began) == Route("d2", ("p2",))


def test_beside_a_release_with_one_fingerprint_that_one_decides():
    old, new = worker("d1"), worker("d2", answer_fingerprint="a")
    assert route([new], 10, begun_on=old.status)
    assert route([old], 10, begun_on=new.status)
    assert not route([worker("d3", fingerprint="other")], 10, begun_on=new.status)


def test_unfit_workers_are_never_chosen():
    unfit = [worker("d3", max_length=9), worker("p1")]
    assert route(unfit, 10) is None
    assert route([*unfit, worker("d4", 99)], 10).decode == "d4"


def test_a_worker_that_failed_or_is_late_is_the_last_resort():
    pool = [worker("d1"), worker("d2", late=True), worker("d3", 99)]
    assert [route(pool[:n], 10, avoid=["d1"]).decode for n in (3, 2, 1)] == ["d3", "d2", "d1"]


def test_ties_do_not_depend_on_the_order():
    pool = [worker("d1"), worker("d2"), worker("p1"), worker("p2")]
    assert route(pool, 10) == route(pool[::-1], 10)


def test_the_longest_hit_wins_in_both_pools_under_its_own_salt_only():
    policy = policy_of(*(worker(f"{role}{i}", load=i // 8) for role in "dp" for i in range(10)))
    prompt = range(1000)
    for name, length in {"d3": 400, "d9": 900, "p8": 900, "p9": 600}.items():
        cache(policy, name, prompt[:length], b"salt")
    assert policy.route(query(prompt, b"salt")) == Route("d9", ("p8", "p9", "p0"))
    assert policy.route(query(prompt, b"other")) == Route("d0", ("p0", "p1", "p2"))
    policy.update("d9", None)
    assert policy.route(query(prompt, b"salt")).decode == "d3"


def test_a_short_hit_does_not_outweigh_load():
    policy = policy_of(worker("d1", 3), worker("d2"))
    cache(policy, "d1", range(1000))
    assert [policy.route(query(range(n))).decode for n in (64, 128)] == ["d2", "d1"]


def test_a_popular_prefix_spreads():
    policy, loads = policy_of(*(worker(f"d{i}") for i in range(4))), Tally()
    for number in range(40):
        wanted = query([*range(20_000), *[number] * 100], session=1)
        policy.note(chosen := policy.route(wanted), wanted)
        loads[chosen.decode] += 1
        policy.update(chosen.decode, worker(chosen.decode, loads[chosen.decode]))
        assert number != 4 * OVERLOAD - 1 or set(loads.values()) == {OVERLOAD}
    assert max(loads.values()) - min(loads.values()) <= 5, "but for the pull of the session"


def test_a_session_returns_to_its_workers_but_yields_to_a_real_hit():
    policy = policy_of(worker("d1"), worker("d2", 2), worker("p1"), worker("p2"))
    policy.note(Route("d2", ("p2",)), RouteQuery(10, session=5))
    assert policy.route(RouteQuery(10, session=5)) == Route("d2", ("p2", "p1"))
    assert policy.route(RouteQuery(10, session=6)) == Route("d1", ("p1", "p2"))
    cache(policy, "d1", range(500))
    assert policy.route(query(range(500), session=5)).decode == "d1"


def test_a_decision_looks_at_no_more_workers_among_many(monkeypatch):
    def looks(size):
        policy, seen = policy_of(*(worker(f"{role}{i}", i % 7) for role in "dp" for i in range(size))), []
        for role in "dp":
            for i in range(size):
                cache(policy, f"{role}{i}", range(200))
        monkeypatch.setattr(RouteQuery, "fits", lambda _, status: not seen.append(status))
        assert policy.route(query(range(300)))
        return len(seen)

    assert looks(500) == looks(50)


def test_routers_agree_on_who_reports_a_worker_and_share_the_work():
    workers = [f"w{i}" for i in range(60)]
    owners = [reporter(name, ["a", "b", "c"]) for name in workers]
    assert owners == [reporter(name, ["c", "a", "b"]) for name in workers]
    assert set(owners) == {"a", "b", "c"}
    assert all(
        reporter(name, ["a", "b"]) == old for name, old in zip(workers, owners, strict=True) if old != "c"
    )


def test_merged_metrics_have_each_family_once():
    def text(name):
        registry = CollectorRegistry()
        Counter("tokens", "Tokens.", ["worker"], registry=registry).labels(name).inc(3)
        Histogram("step", "Steps.", ["worker"], registry=registry, buckets=[1]).labels(name).observe(0.5)
        return generate_latest(registry).decode()

    merged = merge_expositions([text("a"), "", text("b")])
    families = list(text_string_to_metric_families(merged))
    assert [family.name for family in families] == [f.name for f in text_string_to_metric_families(text("a"))]
    assert [(s.labels["worker"], s.value) for s in families[0].samples] == [("a", 3), ("b", 3)]
    assert merged.count("# TYPE step histogram") == 1
