"""`baton status`."""

import json
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from orchestrator.cli.remote import DEFAULT_URL, AdminKey, NoServer, Url, call
from orchestrator.operations.findings import describe_pool
from orchestrator.tools.terminal import give_up, plain

_STATES = ("live", "pinned", "quarantined", "cached", "free")


def status(
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show the pools, workers, pages, cache tiers, handoffs and latency of a running server."""
    try:
        overview = call(url, admin_key, "overview")
    except NoServer as error:
        give_up(error)
    if as_json:
        typer.echo(json.dumps(overview))
        return
    console = Console(markup=False, emoji=False, highlight=False)
    # At its full width: a terminal may wrap a long line, but a cut id or count is of no use.
    console.width = max(console.width, 110)
    console.print("\n".join(map(plain, _summary(overview))))
    table = Table("worker", "state", "running", "waiting", *_STATES, box=None, pad_edge=False)
    workers = _workers(overview)
    for worker in workers:
        figures = [worker.get("running", "-"), worker.get("waiting", "-")]
        figures += [worker.get("pages", {}).get(state, "-") for state in _STATES]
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
    return [*rows.values(), *(worker for worker in overview.get("unready", ()) if worker["id"] not in rows)]


def _tier_row(worker: str, tier: dict[str, Any]) -> list[str]:
    sizes = [_size(tier["used_bytes"]), _size(tier["limit_bytes"])]
    hit_rate = "-" if tier["hit_rate"] is None else f"{tier['hit_rate']:.0%}"
    return [worker, tier["name"], *sizes, hit_rate, str(tier["faults"])]


def _size(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def _summary(overview: dict[str, Any]) -> list[str]:
    sizes = overview.get("pools", {})
    pools = [f"{role} {describe_pool(pool)}" for role, pool in sizes.items()]
    queued = [f"{count} for {role}" for role, count in overview.get("queued", {}).items() if count]
    handoffs = [f"{count} {outcome}" for outcome, count in overview["handoffs"].items()]
    moved = [f"{size / 1e6:.1f} MB over {transport}" for transport, size in overview["moved_bytes"].items()]
    latencies = [
        f"{total['seconds'] / total['tokens'] * 1e3:.0f} ms {name}"
        for name, total in (
            ("to first token", overview["first_token"]),
            ("between tokens", overview["token_gap"]),
        )
        if total["tokens"]
    ]
    return [
        f"model     {overview['model']}",
        f"pools     {overview.get('scaling_error') or ', '.join(pools)}",
        *(f"failed    a {role} worker: {p['failure']}" for role, p in sizes.items() if p.get("failure")),
        f"queued    {', '.join(queued) or 'none'}",
        f"planner   {overview.get('planner', 'unknown')}",
        f"handoffs  {', '.join(handoffs + moved) or 'none yet'}",
        f"latency   {', '.join(latencies) + ' (means since the start)' if latencies else 'no token yet'}",
    ]
