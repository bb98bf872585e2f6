"""`baton scale`."""

from typing import Annotated

import typer

from orchestrator.cli.remote import DEFAULT_URL, AdminKey, NoServer, Url, call
from orchestrator.tools.terminal import give_up, plain


def scale(
    prefill: Annotated[int | None, typer.Option(metavar="N", help="Prefill workers.")] = None,
    decode: Annotated[int | None, typer.Option(metavar="N", help="Decode workers.")] = None,
    release: Annotated[bool, typer.Option("--release", help="Hand the pools back to the planner.")] = False,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """Resize the pools of a running server. The planner leaves them alone until --release."""
    if release != (prefill is None and decode is None):
        give_up("give --prefill, --decode or both, or else --release")
    try:
        state = call(url, admin_key, "scale", {"prefill": prefill, "decode": decode, "release": release})
    except NoServer as error:
        give_up(error)
    for role, pool in state["pools"].items():
        typer.echo(plain(f"{role}: {pool['ready']} of {pool['target']} ready"))
    if state["planner"] != "off":
        typer.echo(plain(f"planner: {state['planner']}"))
