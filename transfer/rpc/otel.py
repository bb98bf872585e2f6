"""Spans in OpenTelemetry, which reads the rest of its settings from its own variables."""

from collections.abc import Mapping

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from transfer.rpc.tracing import Attribute, Kind, Span

_W3C = TraceContextTextMapPropagator()


class _Span(Span):
    def __init__(self, span: trace.Span) -> None:
        self._span = span
        headers: dict[str, str] = {}
        _W3C.inject(headers, trace.set_span_in_context(span))
        self.traceparent = headers.get("traceparent", "")

    def set(self, **attributes: Attribute) -> None:
        self._span.set_attributes(_named(attributes))

    def set_standard(self, attributes: Mapping[str, Attribute]) -> None:
        self._span.set_attributes(attributes)

    def end(self, outcome: str, *, failed: bool) -> None:
        self.set(outcome=str(outcome))
        if failed:
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.end()


class OtlpExporter:
    """Has a provider of its own, since Ray or vLLM may have set the global one."""

    def __init__(self, service: str, environ: Mapping[str, str]) -> None:
        resource = Resource.create({"service.name": environ.get("OTEL_SERVICE_NAME") or service})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_span_exporter(environ)))
        self._tracer = self._provider.get_tracer("baton")

    def begin(self, name: str, traceparent: str, kind: Kind, attributes: Mapping[str, Attribute]) -> Span:
        parent = _W3C.extract({"traceparent": traceparent}, Context())
        return _Span(self._tracer.start_span(name, parent, trace.SpanKind[kind.upper()], _named(attributes)))

    def close(self) -> None:
        self._provider.shutdown()


def _named(attributes: Mapping[str, Attribute]) -> dict[str, Attribute]:
    return {f"baton.{key}": value for key, value in attributes.items()}


def _span_exporter(environ: Mapping[str, str]) -> SpanExporter:
    protocol = environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter()
