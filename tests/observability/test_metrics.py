import ast
import re
from collections import Counter

import prometheus_client
import pytest

from orchestrator.cluster.router_metrics import RouterMetrics
from orchestrator.operations.samples import Samples
from tests.support.api import metric
from tests.support.paths import ROOT
from tests.support.pattern import node
from tests.support.scripted import broken_call, call_block, scripted_router
from tests.support.stack import stack
from transfer.handoff.metrics import ReadClock
from transfer.handoff.peer import HandoffFailed
from workers.checkpoint.tiny_model import write_tiny_model

TOKENS = list(range(37))


def documented():
    """The rows of the docs' tables, as (name, labels)."""
    rows = re.findall(
        r"^\| `(baton_\w+)(?:\{(.*?)\})?` \|", (ROOT / "docs/operate/monitoring.md").read_text(), re.M
    )
    return [(name, set(re.findall(r"\w+", labels))) for name, labels in rows]


def declared():
    for package in ("orchestrator", "workers", "transfer"):
        for path in (ROOT / package).rglob("*.py"):
            for call in ast.walk(ast.parse(path.read_bytes())):
                match call:
                    case ast.Call(func, [ast.Constant(str(name)), *_]) if name.startswith("baton_"):
                        kind = ast.unparse(func)
                        if "Counter" in kind:
                            yield name.removesuffix("_total") + "_total"
                        elif re.search("Gauge|Histogram|Summary|Info", kind):
                            yield name


def test_the_docs_list_each_metric_once_and_the_code_declares_it_once():
    names = sorted(declared())
    assert len(names) == len(set(names))
    assert sorted(name for name, _ in documented()) == names


async def test_a_scrape_shows_a_request_under_the_documented_names_and_labels(model):
    async with stack(model) as baton:
        await baton.http.post("/v1/completions", json={"prompt": [5] * 40, "max_tokens": 2})
        text = (await baton.http.get("/metrics")).text
    assert max(Counter(re.findall(r"^# TYPE (\S+)", text, re.M)).values()) == 1
    found, labels = Samples(text), dict(documented())
    for sample in found.all:
        if sample.name.startswith("baton_") and not sample.name.endswith("_created"):
            name = re.sub("_(bucket|count|sum)$", "", sample.name)
            assert sample.labels.keys() - {"le", "worker", "role"} == labels[name] - {"role"}, name
    assert found.total("baton_prompt_tokens_total") == 40
    assert found.total("baton_requests_in_flight") == 0
    assert found.total("baton_request_seconds_count", api="completions") >= 1
    read = found.total("baton_transfer_seconds_total", plane="kv", transport="grpc")
    assert 0 < read < found.total("baton_handoff_seconds_sum")


@pytest.mark.parametrize(
    ("asked", "offered", "fallbacks"), [("auto", "grpc", 1), ("grpc", "grpc", 0), ("auto", "auto", 0)]
)
async def test_only_tcp_that_nobody_asked_for_is_a_fallback(asked, offered, fallbacks):
    async with node(transport=offered) as source, node(transport=asked) as sink:
        assert sink.registry.get_sample_value("baton_tcp_fallbacks_total") == 0
        await sink.fetch(source.address, TOKENS)
        assert sink.metric("baton_tcp_fallbacks_total") == fallbacks


async def test_a_damaged_page_trips_the_digest_guard():
    async with node(transport="grpc") as source, node(transport="grpc") as sink:
        assert sink.registry.get_sample_value("baton_guard_trips_total", {"guard": "digest"}) == 0
        scatter = sink.shards[0].scatter
        sink.shards[0].scatter = lambda plane, pages, data: scatter(plane, pages, bytes(len(data)))
        with pytest.raises(HandoffFailed):
            await sink.pull(source.address, TOKENS)
        assert sink.metric("baton_guard_trips_total", guard="digest") == 1
        assert sink.metric("baton_guard_trips_total", guard="commit") == 0


def test_reads_that_overlap_share_their_time():
    clock = ReadClock()
    long, short = clock.begin(10), clock.begin(12)
    assert (clock.end(14, short), clock.end(17, long)) == (1, 6)
    assert clock.end(31, clock.begin(30)) == 1


def test_each_chat_answer_counts_under_one_outcome(tmp_path):
    scripts = {
        "text": "Hi.",
        "tool_calls": call_block("f", a="b"),
        "malformed": broken_call("f", a="b"),
        "truncated": "word " * 400,
    }
    body = {
        "messages": [{"role": "user", "content": "Hi"}],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}],
        "thinking": {"type": "disabled"},
        "max_tokens": 300,
    }
    with scripted_router(write_tiny_model("v4", tmp_path)) as router:
        for outcome, script in scripts.items():
            expected = {o: metric("baton_parsed_turns_total", outcome=o) + (o == outcome) for o in scripts}
            router.backend.say(script)
            router.http.post("/v1/chat/completions", json=body)
            assert {o: metric("baton_parsed_turns_total", outcome=o) for o in scripts} == expected


async def test_any_router_on_a_port_reports_each_of_them_once():
    routers = []
    for name, count in (("a", 1), ("b", 20), ("c", 300)):
        registry = prometheus_client.CollectorRegistry()
        prometheus_client.Counter("calls", "Calls.", registry=registry).inc(count)
        routers.append(RouterMetrics(name, registry))
    ports = [await router.listen() for router in routers]

    async def seen_by(router):
        router.ports = ports
        text = (await router.page()).decode()
        assert text.count("# TYPE") == 1
        return sorted((sample.labels["router"], sample.value) for sample in Samples(text).all)

    for router in routers:
        assert await seen_by(router) == [("a", 1), ("b", 20), ("c", 300)]
    for router in routers[1:]:
        router.close()
    assert await seen_by(routers[0]) == [("a", 1)]
    routers[0].close()
