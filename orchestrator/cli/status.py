"""`baton status`."""

import json
import time
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from orchestrator.cli.remote import DEFAULT_URL, AdminKey, NoServer, Url, call
from orchestrator.operations.findings import describe_pool
from orchestrator.tools.terminal import give_up, plain

ANSWER_SECONDS = 20
"""A router that works answers within 3 s, whatever else hangs."""
_STATES = ("live", "pinned", "quarantined", "cached", "free")
_ANY_WIDTH = 1000


def status(
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show whether a server can serve, its last minutes, and its workers."""
    try:
        overview = call(url, admin_key, "overview", None, ANSWER_SECONDS)
    except NoServer as error:
        give_up(error)
    if as_json:
        typer.echo(json.dumps(overview))
        return
    console = Console(markup=False, emoji=False, highlight=False)
    # At its full width: a terminal may wrap a long line, but a cut id or count is of no use.
    console.width = _ANY_WIDTH
    typer.echo("\n".join(map(plain, [*_verdict(overview), *_summary(overview), *_history(overview)])))
    columns = "worker", "state", "running", "waiting", *_STATES, "replica", "host"
    table = Table(*columns, box=None, pad_edge=False)
    workers = _workers(overview)
    for worker in workers:
        figures = [worker.get("running", "-"), worker.get("waiting", "-")]
        figures += [worker.get("pages", {}).get(state, "-") for state in _STATES]
        figures += [worker.get("replica") or "-", worker.get("host") or "-"]
        table.add_row(*(Text(plain(str(cell))) for cell in (worker["id"], worker["state"], *figures)))
    console.print()
    console.print(table)
    if tiers := [_tier_row(worker["id"], tier) for worker in workers for tier in worker.get("tiers", ())]:
        table = Table("worker", "tier", "used", "limit", "hit rate", "faults", box=None, pad_edge=False)
        for cells in tiers:
            table.add_row(*(Text(plain(cell)) for cell in cells))
        console.print()
        console.print(table)
    if reasons := [f"{w['id']} is {w['state']}: {w['reason']}" for w in workers if w.get("reason")]:
        typer.echo("\n".join(["", *map(plain, reasons)]))


def _workers(overview: dict[str, Any]) -> list[dict[str, Any]]:
    """Those that answered, then the others. An older server gives neither `state` nor `unready`."""
    rows = {}
    for worker in overview["workers"]:
        state = "unhealthy" if not worker["healthy"] else "leaving" if worker["draining"] else "ready"
        rows[worker["id"]] = {"state": state} | worker
    others = (worker for kind in ("unready", "routers", "lost") for worker in overview.get(kind, ()))
    return [*rows.values(), *(worker for worker in others if worker["id"] not in rows)]


def _tier_row(worker: str, tier: dict[str, Any]) -> list[str]:
    sizes = [_size(tier["used_bytes"]), _size(tier["limit_bytes"])]
    hit_rate = "-" if tier["hit_rate"] is None else f"{tier['hit_rate']:.0%}"
    return [worker, tier["name"], *sizes, hit_rate, str(tier["faults"])]


def _size(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def _verdict(overview: dict[str, Any]) -> list[str]:
    """An older server gives none."""
    if not (verdict := overview.get("verdict")):
        return []
    return [verdict["summary"], *(f"  {each['level']}: {each['text']}" for each in verdict["problems"]), ""]


def _summary(overview: dict[str, Any]) -> list[str]:
    sizes = overview.get("pools", {})
    pools = [f"{role} {describe_pool(pool)}" for role, pool in sizes.items()]
    queued = [f"{count} for {role}" for role, count in overview.get("queued", {}).items() if count]
    handoffs = [f"{count} {outcome}" for outcome, count in overview["handoffs"].items()]
    moved = [f"{size / 1e6:.1f} MB over {transport}" for transport, size in overview["moved_bytes"].items()]
    start = time.strftime("%d %b %H:%M:%S", time.localtime(at)) if (at := overview.get("started_at")) else ""
    return [
        f"model     {overview['model']}",
        f"pools     {overview.get('scaling_error') or ', '.join(pools)}",
        f"queued    {', '.join(queued) or 'none'}",
        f"planner   {overview.get('planner', 'unknown')}",
        f"handoffs  {', '.join(handoffs + moved) or 'none'} since {start or 'the start'}",
    ]


def _history(overview: dict[str, Any]) -> list[str]:
    """In the words and digits of the status page. An older server keeps none."""
    if not (history := overview.get("history")):
        return []
    window = history["window"]
    rate = [0, *(step["tokens_a_second"] for step in history["steps"])][-2]
    hits = f"{window['cached_tokens']:,} of {window['prompt_tokens']:,} prompt tokens"
    rows = {
        "queue": f"queued, peak {window['peak_queued']:,}; in flight, peak {window['peak_in_flight']:,}",
        "requests": f"{window['requests']:,}, of which {window['failed']:,} failed (5xx), "
        f"{window['refused']:,} refused (429), {window['invalid']:,} invalid (4xx)",
        "throughput": f"{window['output_tokens']:,} output tokens; "
        f"{rate:,.15g} tokens/s in the last whole {history['step_seconds']} s",
        "time to first token": _percentiles(window["first_token"]),
        "time between tokens": _percentiles(window["token_gap"]),
        "cache hit rate": f"{window['cache_hit_rate']:.0%}, {hits}"
        if window["prompt_tokens"]
        else "no prompts",
    }
    heading = f"The last {history['window_seconds'] / 60:g} minutes, on all routers:"
    return ["", heading, *(f"  {name:21}{text}" for name, text in rows.items())]


def _percentiles(found: dict[str, float] | None) -> str:
    def duration(seconds: float) -> str:
        return f"{seconds * 1000:g} ms" if seconds < 1 else f"{seconds:g} s"

    return ", ".join(f"{rank} {duration(value)}" for rank, value in (found or {}).items()) or "no tokens"
