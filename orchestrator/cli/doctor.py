"""`baton doctor`."""

from dataclasses import asdict

import typer

from orchestrator.cli.remote import DEFAULT_URL, AdminKey, NoServer, Url, call
from orchestrator.cluster.folders import leave_shared_directory
from orchestrator.operations import findings
from orchestrator.tools.terminal import give_up, plain

_COLOURS = {"ok": "green", "warning": "yellow", "fault": "red"}


def doctor(url: Url = DEFAULT_URL, admin_key: AdminKey = None) -> None:
    """Check pools, GPUs, NIXL, free space and each pair's speed; with no server, this machine alone."""
    typer.echo("Checking; each pair of workers makes two handoffs.", err=True)
    try:
        found = list(findings.of_checkup(call(url, admin_key, "checkup", {})))
    except NoServer as error:
        if url != DEFAULT_URL:
            give_up(error)
        leave_shared_directory()
        from workers.server.machine import examine_machine, try_nixl

        found = [*findings.of_machine("this machine", asdict(examine_machine(try_nixl())))]
        found.append(findings.Finding("warning", "workers", f"Not checked: {error}."))
    for level, subject, text in found:
        typer.echo(f"{typer.style(level.ljust(7), fg=_COLOURS[level])}  {plain(subject)}: {plain(text)}")
    if any(finding.level == "fault" for finding in found):
        raise typer.Exit(1)
