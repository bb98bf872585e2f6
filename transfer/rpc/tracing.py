"""A request's trace across router, decode and prefill. With tracing off, OpenTelemetry is never imported."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from transfer.rpc.otel import Exporter

Attribute = str | int
Kind = Literal["server", "client"]

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
_exporter: "Exporter | None" = None


class Origin(NamedTuple):
    """The request that a handoff is for. It travels beside the protocol, which takes no notice of it."""

    request_id: str = ""
    traceparent: str = ""
    tenant: str = ""


NO_ORIGIN = Origin()


class Span:
    """Does nothing: the one span there is while tracing is off. Attributes never hold a user's text."""

    traceparent = ""
    """W3C's header, for the next hop."""

    def set(self, **attributes: Attribute) -> None: ...

    def end(self, outcome: str, *, failed: bool) -> None: ...


_OFF = Span()


def begin(name: str, traceparent: str, kind: Kind = "server", **attributes: Attribute) -> Span:
    """A child of `traceparent`; if that is empty or malformed, the root of a new trace."""
    return _exporter.begin(name, traceparent, kind, attributes) if _exporter else _OFF


def start(service: str, environ: Mapping[str, str]) -> None:
    """Trace this process, if OpenTelemetry's variables name a collector."""
    global _exporter
    if any(environ.get(name, "").strip() for name in _ENDPOINTS):
        from transfer.rpc.otel import Exporter

        _exporter = Exporter(service, environ)


def stop() -> None:
    """Send the spans that are left. Blocks."""
    global _exporter
    exporter, _exporter = _exporter, None
    if exporter:
        exporter.close()
