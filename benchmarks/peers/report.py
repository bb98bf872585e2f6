"""The results as Markdown tables, and as a picture."""

from collections.abc import Iterable, Iterator, Sequence

from benchmarks.peers.results import (
    BATON,
    DYNAMO,
    LLAMA_CPP,
    NO_ROUTER,
    ONE_VLLM,
    VLLM_PAIR,
    VLLM_ROUTER,
    Result,
    Results,
)
from orchestrator.tools.bench.plot import Series, plot

SPEED, GAP, FIRST_TOKEN, HANDOFFS = "tokens_per_second", "gap_p99_ms", "first_token_ms", "handoffs"
_HEADINGS = {
    SPEED: "Output tokens/s",
    FIRST_TOKEN: "First token, median ms",
    "gap_p50_ms": "Gap, median ms",
    GAP: "Gap, p99 ms",
    HANDOFFS: "Handoffs",
}
_SERVING = [
    ("chat", SPEED, ONE_VLLM, "at least 1.25"),
    ("chat", SPEED, VLLM_PAIR, "at least 2.7"),
    ("chat", SPEED, LLAMA_CPP, "at least 1.0"),
    ("chat", GAP, ONE_VLLM, "at most 0.5"),
    *((part, SPEED, peer, "") for part in ("agent", "granite") for peer in (ONE_VLLM, LLAMA_CPP)),
]
_OWN_RATIOS = [
    ("drafting", "copying", "one stream that copies, tokens/s", "at least 2"),
    ("drafting", "not copying", "one stream that does not, tokens/s", "at least 0.97"),
    ("handoff", "ratio", "256 MiB with checksums, bytes/s", "at least 0.8"),
]
_BASELINES = {"drafting": "`--speculate 0`", "handoff": "a raw NIXL READ"}
Row = Sequence[str]


def tables(results: Results) -> str:
    parts = dict.fromkeys(each.part for each in results.all)
    sections = [_figures(found) for part in parts if (found := results.finished(part))]
    sections.append(_table(("Part", "Measure", "Of", "Beside", "Ratio", "Goal"), ratios(results)))
    sections += [
        f"Left out of {each.part}: {each.name}: {each.problem}" for each in results.all if each.problem
    ]
    return "\n\n".join(sections)


def ratios(results: Results) -> Iterator[Row]:
    """Each of Baton's layouts has its own rows, beside the peer's best setting for that measure."""
    for part, figure, system, goal in _SERVING:
        if peers := results.finished(part, system):
            best = (max if figure == SPEED else min)(peers, key=lambda each: each.median(figure))
            for ours in results.finished(part, BATON):
                ratio = ours.median(figure) / best.median(figure)
                yield part, _heading(figure), ours.name, best.name, f"{ratio:.2f}", goal
    for part, figure, measure, goal in _OWN_RATIOS:
        for ours in results.finished(part):
            yield part, measure, ours.name, _BASELINES[part], f"{ours.median(figure):.2f}", goal
    for ours in results.finished("routers", BATON):
        for peer in results.finished("routers", DYNAMO) + results.finished("routers", VLLM_ROUTER):
            goal = "at most 1.5" if peer.system == DYNAMO else ""
            for figure in ours.rounds[0]:
                if figure != FIRST_TOKEN:
                    ratio = ours.median(figure) / peer.median(figure)
                    yield "routers", _heading(figure), ours.name, peer.name, f"{ratio:.2f}", goal
            for direct in results.finished("routers", NO_ROUTER):
                a, b = (each.median(FIRST_TOKEN) - direct.median(FIRST_TOKEN) for each in (ours, peer))
                yield "routers", "Added latency", ours.name, peer.name, f"{a / b:.2f}" if b > 0 else "", goal


def picture(found: list[Result]) -> str:
    return plot(found[0].load, [Series(each.name, each.median(SPEED), each.latencies) for each in found])


def _figures(found: list[Result]) -> str:
    names = list(dict.fromkeys(name for each in found for name in each.rounds[0]))
    rows = [(each.name, *(_cell(each, name) for name in names), str(len(each.rounds))) for each in found]
    title = f"{found[0].part}: {found[0].load}. Medians, with the range of the rounds."
    return f"{title}\n\n{_table(('', *map(_heading, names), 'Rounds'), rows)}"


def _cell(result: Result, figure: str) -> str:
    if figure not in result.rounds[0]:
        return ""
    values = [each[figure] for each in result.rounds]
    spread = f" ({_number(min(values))} to {_number(max(values))})" if len(values) > 1 else ""
    return _number(result.median(figure)) + spread


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _heading(figure: str) -> str:
    if figure.startswith("token_us_at_"):
        return f"CPU for a token at {figure.rpartition('_')[2]} streams, µs"
    return _HEADINGS.get(figure, figure)


def _table(head: Row, rows: Iterable[Row]) -> str:
    first, *rest = (f"| {' | '.join(row)} |" for row in (head, *rows))
    return "\n".join([first, "|---" * len(head) + "|", *rest])
