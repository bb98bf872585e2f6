from dataclasses import replace

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from orchestrator.routing.metrics import merge_expositions, reporter
from orchestrator.routing.policy import Candidate, Route, route
from transfer.pool import PageCounts
from workers.status import WorkerStatus


def worker(name, load=0, late=False, **changes):
    role = {"p": "prefill", "d": "decode"}[name[0]]
    status = WorkerStatus(name, role, 1, "same", 100, 0, 0, PageCounts(), healthy=True, draining=False)
    return Candidate(replace(status, **changes), load, late)


def test_the_least_loaded_come_first():
    pool = [worker("d1", 5), worker("d2", 2), *(worker(f"p{i}", 9 - i) for i in range(5))]
    assert route(pool, 10) == Route("d2", ("p4", "p3", "p2"))


def test_only_workers_with_one_fingerprint_pair():
    pool = [worker("d1"), worker("p1", fingerprint="other"), worker("p2", 50)]
    assert route(pool, 10) == Route("d1", ("p2",))
    assert route(pool[:2], 10) == Route("d1", ())


def test_unfit_workers_are_never_chosen():
    unfit = [
        worker("d1", draining=True),
        worker("d2", healthy=False),
        worker("d3", max_length=9),
        worker("p1"),
    ]
    assert route(unfit, 10) is None
    assert route([*unfit, worker("d4", 99)], 10).decode == "d4"


def test_a_worker_that_failed_or_is_late_is_the_last_resort():
    pool = [worker("d1"), worker("d2", late=True), worker("d3", 99)]
    assert [route(pool[:n], 10, avoid=["d1"]).decode for n in (3, 2, 1)] == ["d3", "d2", "d1"]


def test_ties_do_not_depend_on_the_order():
    pool = [worker("d1"), worker("d2"), worker("p1"), worker("p2")]
    assert route(pool, 10) == route(pool[::-1], 10)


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
