"""`baton scale`."""

import time
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import typer

from orchestrator.cli.remote import DEFAULT_URL, AdminKey, NoServer, Url, call
from orchestrator.operations.findings import describe_pool
from orchestrator.tools.terminal import give_up, plain

WAIT_SECONDS = 3600
POLL_SECONDS = 1.0
_OVERVIEW = "overview?wait"
"""With the pools' sizes, even if Ray's dashboard is slow to give them."""

State = Mapping[str, Any]


class NotReady(Exception):
    """The pools will not reach their sizes, or have not in time."""


def scale(
    prefill: Annotated[int | None, typer.Option(metavar="N", help="Prefill workers.")] = None,
    decode: Annotated[int | None, typer.Option(metavar="N", help="Decode workers.")] = None,
    release: Annotated[bool, typer.Option("--release", help="Hand the pools back to the planner.")] = False,
    wait: Annotated[
        bool, typer.Option("--wait", help="End when the pools are ready, or fail with the cause.")
    ] = False,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="How long --wait may take.")
    ] = WAIT_SECONDS,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """Resize the pools of a running server. The planner leaves them alone until --release."""
    sizes = {role: size for role, size in (("prefill", prefill), ("decode", decode)) if size is not None}
    if (release and sizes) or not (release or sizes or wait):
        give_up("give --prefill, --decode or both, or else --release")
    try:
        if release or sizes:
            state = call(url, admin_key, "scale", {**sizes, "release": release})
        elif "pools" not in (state := call(url, admin_key, _OVERVIEW)):
            give_up(state["scaling_error"])
    except NoServer as error:
        give_up(error)
    if wait:
        try:
            state = wait_until_ready(lambda: call(url, admin_key, _OVERVIEW), state, sizes, timeout)
        except NotReady as error:
            typer.echo(f"baton: {plain(str(error))}", err=True)
            raise typer.Exit(1) from None
    for role, pool in state["pools"].items():
        typer.echo(plain(f"{role}: {describe_pool(pool)}"))
    if state["planner"] != "off":
        typer.echo(plain(f"planner: {state['planner']}"))


def wait_until_ready(
    look: Callable[[], State], first: State, sizes: Mapping[str, int], seconds: float
) -> State:
    """Until each pool has its workers and no others. Raises `NotReady`."""
    deadline, shown, was_ready = time.monotonic() + seconds, "", all(map(_is_ready, first["pools"].values()))
    while True:
        time.sleep(POLL_SECONDS)
        try:
            state = look()
        except NoServer as error:  # Its router may be restarting.
            state = {"scaling_error": str(error)}
        pools = state.get("pools", {})
        for role, pool in pools.items():
            _check(role, pool, first["pools"].get(role, {}), sizes.get(role))
        ready = bool(pools) and all(map(_is_ready, pools.values()))
        late = time.monotonic() > deadline
        # Twice in a row, since the other routers may find a new worker a moment later.
        if ready and (was_ready or late):
            return state
        was_ready = ready
        line = state.get("scaling_error") or ", ".join(f"{r} {describe_pool(p)}" for r, p in pools.items())
        if late:
            causes = [
                f"; a {r} worker failed to start: {p['failure']}"
                for r, p in pools.items()
                if p.get("failure")
            ]
            raise NotReady(f"not ready after {seconds:g} s: {line}{''.join(causes)}")
        if line != shown and not ready:
            typer.echo(plain(shown := line), err=True)


def _is_ready(pool: State) -> bool:
    return bool(pool["ready"] == pool["target"] and not pool.get("starting") and not pool.get("leaving"))


def _check(role: str, pool: State, before: State, asked: int | None) -> None:
    if asked not in (None, pool["target"]):
        raise NotReady(f"someone else has since set the {role} pool to {pool['target']}")
    # A failure from before this command may have had its cause removed.
    if pool.get("failure") and (pool["given_up"] or pool["failure_id"] != before.get("failure_id")):
        then = "Serve has stopped trying" if pool["given_up"] else "Serve tries again"
        raise NotReady(f"a {role} worker failed to start: {pool['failure']} ({then})")
