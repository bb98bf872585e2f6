import asyncio
import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from tests.support.collector import collector, spans_in
from tests.support.paths import ROOT
from tests.support.stack import stack
from tests.support.waiting import until
from transfer.pages.reservations import JobFailure
from transfer.rpc import tracing
from transfer.rpc.otel import OtlpExporter

TRACE, CALLER = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
BODY = {"prompt": "my private words " * 3, "max_tokens": 3, "ignore_eos": True}


@pytest.fixture
def spans(monkeypatch):
    """A function that ends tracing, and gives the spans that the collector got."""
    with collector() as (environ, spans):
        for name, value in environ.items():
            monkeypatch.setenv(name, value)
        tracing.start(OtlpExporter("baton-test", os.environ))
        yield lambda: tracing.stop() or spans
        tracing.stop()


async def test_one_trace_and_one_id_cross_all_three_hops(model, spans, caplog):
    caplog.set_level(logging.INFO)
    headers = {"traceparent": f"00-{TRACE}-{CALLER}-01", "x-api-key": "sk-private"}
    async with stack(model, api_keys="sk-private") as baton:
        reply = await baton.http.post("/v1/completions", json=BODY, headers=headers)
    request_id = reply.json()["id"]
    assert reply.headers["x-request-id"] == request_id
    found = {span.name: span for span in spans()}
    assert len(spans()) == 4
    parent = CALLER
    for name, outcome in [
        ("completions", "200"),
        ("decode", "length"),
        ("handoff", "committed"),
        ("prefill", "committed"),
    ]:
        span = found[name]
        assert (span.trace, span.parent, span.attributes["baton.outcome"]) == (TRACE, parent, outcome)
        assert not span.failed
        parent = span.id
    assert found["prefill"].attributes["baton.request_id"].startswith(request_id)
    assert found["completions"].attributes["baton.output_tokens"] == 3
    usage, standard = reply.json()["usage"], found["completions"].attributes
    expected = {
        "gen_ai.operation.name": "text_completion",
        "gen_ai.request.model": reply.json()["model"],
        "gen_ai.request.max_tokens": 3,
        "gen_ai.response.id": request_id,
        "gen_ai.usage.input_tokens": usage["prompt_tokens"],
        "gen_ai.usage.output_tokens": 3,
    }
    assert expected.items() <= standard.items()
    assert [each.string_value for each in standard["gen_ai.response.finish_reasons"].values] == ["length"]
    conventional = {value for name, value in vars(gen_ai_attributes).items() if name.startswith("GEN_AI")}
    assert {name for name in standard if not name.startswith("baton.")} <= conventional
    writers = {record.name for record in caplog.records if request_id in record.getMessage()}
    assert writers == {
        "orchestrator.api.records.recorder",
        "workers.server.request_log",
        "transfer.handoff.service",
    }
    assert "private" not in caplog.text + repr(spans())


async def test_requests_at_once_keep_their_traces_apart(model, spans):
    sent = ["", "nonsense", f"00-{'0' * 32}-{CALLER}-01", f"00-{TRACE}-{CALLER}-00"]
    async with stack(model) as baton:
        replies = await asyncio.gather(
            *(
                baton.http.post("/v1/completions", json=BODY | {"cache_salt": h}, headers={"traceparent": h})
                for h in sent
            )
        )
    roots = {span.attributes["baton.request_id"]: span.trace for span in spans() if not span.parent}
    # The last caller has chosen not to sample.
    assert roots.keys() == {reply.json()["id"] for reply in replies[:-1]}
    assert sorted(span.trace for span in spans()) == sorted([*roots.values()] * 4)
    for span in spans():
        if span.name != "handoff":
            assert roots[span.attributes["baton.request_id"].rsplit("-0.")[0]] == span.trace


async def test_a_failed_handoff_and_a_cancel_end_their_spans(model, spans, monkeypatch):
    async with stack(model) as baton:
        monkeypatch.setattr(
            baton.prefill._engine, "prefill", lambda job: job.on_failure(JobFailure("out of order"))
        )
        post = baton.http.post("/v1/completions", json=BODY | {"max_tokens": 1900})
        asking = asyncio.create_task(post)
        await until(lambda: baton.decode.status().running)
        asking.cancel()
        await until(lambda: not baton.decode.status().running)
    assert {(span.name, span.attributes["baton.outcome"], span.failed) for span in spans()} == {
        ("completions", "499", False),
        ("decode", "cancelled", False),
        ("handoff", "failed", True),
        ("prefill", "failed", True),
    }


def test_spans_can_leave_over_grpc(monkeypatch):
    got = []

    class Collector(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            got.extend(spans_in(request))
            return trace_service_pb2.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Collector(), server)
    monkeypatch.setenv(
        "OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    )
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    monkeypatch.setenv("no_grpc_proxy", "127.0.0.1")
    server.start()
    tracing.start(OtlpExporter("baton-router", os.environ))
    tracing.begin("chat", "").end("200", failed=False)
    tracing.stop()
    server.stop(None)
    assert [(span.service, span.name) for span in got] == [("baton-router", "chat")]


def test_with_tracing_off_opentelemetry_is_not_imported():
    script = """
import sys, transfer.handoff.handoffs, workers.server.request_log
from transfer.rpc import tracing
assert not tracing.is_requested({"OTEL_EXPORTER_OTLP_ENDPOINT": ""})
assert tracing.begin("decode", "") is tracing.begin("prefill", "")
assert "opentelemetry" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
