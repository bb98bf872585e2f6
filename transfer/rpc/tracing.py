"""A request's trace across router, decode and prefill. With tracing off, OpenTelemetry is never imported."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

Attribute = str | int | float | Sequence[str]
Kind = Literal["server", "client"]

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")

PROBE_TENANT = "(probe)"
"""The tenant of a worker's own probes, which no API key has. Its work is not counted, traced or cached."""


class Origin(NamedTuple):
    """The request that a handoff is for. It travels beside the protocol, which takes no notice of it."""

    request_id: str = ""
    traceparent: str = ""
    tenant: str = ""

    @property
    def is_probe(self) -> bool:
        return self.tenant == PROBE_TENANT


NO_ORIGIN = Origin()


class Span:
    """Does nothing: the one span there is while tracing is off. Attributes never hold a user's text."""

    traceparent = ""
    """W3C's header, for the next hop."""

    def set(self, **attributes: Attribute) -> None:
        """Baton's own, which get its prefix."""

    def set_standard(self, attributes: Mapping[str, Attribute]) -> None:
        """Those that OpenTelemetry's conventions name."""

    def end(self, outcome: str, *, failed: bool) -> None: ...


class Exporter(Protocol):
    def begin(self, name: str, traceparent: str, kind: Kind, attributes: Mapping[str, Attribute]) -> Span: ...

    def close(self) -> None: ...


_OFF = Span()
_exporter: Exporter | None = None


def begin(name: str, traceparent: str, kind: Kind = "server", **attributes: Attribute) -> Span:
    """A child of `traceparent`; if that is empty or malformed, the root of a new trace."""
    return _exporter.begin(name, traceparent, kind, attributes) if _exporter else _OFF


def is_requested(environ: Mapping[str, str]) -> bool:
    """Whether OpenTelemetry's variables name a collector."""
    return any(environ.get(name, "").strip() for name in _ENDPOINTS)


def start(exporter: Exporter) -> None:
    global _exporter
    _exporter = exporter


def stop() -> None:
    """Send the spans that are left. Blocks."""
    global _exporter
    exporter, _exporter = _exporter, None
    if exporter:
        exporter.close()
