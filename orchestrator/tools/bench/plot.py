"""One SVG, which needs nothing else to be shown: throughput, and latency by percentile."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape

from orchestrator.tools.bench.figures import LATENCIES, quantile
from orchestrator.tools.terminal import plain

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
_PANEL, _WIDTH, _TOP, _LEAST_HEIGHT, _BAR_PITCH = 320, 240, 70, 200, 40
_FLOOR_MS = 0.1


@dataclass(frozen=True)
class Series:
    name: str
    tokens_per_second: float
    latencies: dict[str, list[float]]


def plot(title: str, series: Sequence[Series]) -> str:
    width, height = 3 * _PANEL, _TOP + _panel_height(series) + 50
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" role="img"'
        ' font-family="sans-serif" font-size="12" fill="#222">',
        f"<title>{_safe(title)}</title>",
        f'<rect width="{width}" height="{height}" fill="#fff"/>',
        _text(20, 24, title, 'font-size="15" font-weight="bold"'),
        *_bars(series),
        *_curves(_PANEL + 55, "first_token", series),
        *_curves(2 * _PANEL + 55, "gap", series),
    ]
    return "\n".join([*parts, "</svg>\n"])


def _panel_height(series: Sequence[Series]) -> int:
    return max(_LEAST_HEIGHT, _BAR_PITCH * len(series))


def _bars(series: Sequence[Series]) -> Iterator[str]:
    """They are also the legend."""
    yield _text(20, _TOP - 14, "output tokens/s", 'font-weight="bold"')
    most = max(each.tokens_per_second for each in series) or 1
    pitch = _panel_height(series) / max(len(series), 3)
    for index, each in enumerate(series):
        y, length = _TOP + index * pitch, _WIDTH * each.tokens_per_second / most
        yield _text(20, y + 12, each.name[:44])
        yield f'<rect x="20" y="{y + 18:.1f}" width="{length:.1f}" height="18" fill="{_colour(index)}"/>'
        yield _text(26 + length, y + 32, f"{each.tokens_per_second:,.1f}")


def _curves(left: int, kind: str, series: Sequence[Series]) -> Iterator[str]:
    """Percentile across, and milliseconds up on a log scale."""
    yield _text(left, _TOP - 14, f"{LATENCIES[kind]}, ms", 'font-weight="bold"')
    curves = {
        index: [math.log10(max(quantile(values, step / 200) * 1e3, _FLOOR_MS)) for step in range(201)]
        for index, each in enumerate(series)
        if (values := each.latencies.get(kind))
    }
    low = math.floor(min((curve[0] for curve in curves.values()), default=0))
    high = max(math.ceil(max((curve[-1] for curve in curves.values()), default=0)), low + 1)
    height = _panel_height(series)

    def y(power: float) -> float:
        return _TOP + height * (high - power) / (high - low)

    for power in range(low, high + 1):
        yield f'<path d="M{left} {y(power):.1f}h{_WIDTH}" stroke="#ddd"/>'
        yield _text(left - 6, y(power) + 4, f"{10**power:,}", 'text-anchor="end"')
    for percent in range(0, 101, 25):
        yield _text(left + _WIDTH * percent / 100, _TOP + height + 18, str(percent), 'text-anchor="middle"')
    yield _text(left + _WIDTH / 2, _TOP + height + 36, "percentile", 'text-anchor="middle"')
    for index, curve in curves.items():
        points = " ".join(f"{left + _WIDTH * step / 200:.1f},{y(at):.1f}" for step, at in enumerate(curve))
        yield f'<polyline points="{points}" fill="none" stroke="{_colour(index)}" stroke-width="2"/>'


def _colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{_safe(text)}</text>'


def _safe(text: str) -> str:
    return escape(plain(text))
