"""The `baton` command. Each command imports what is heavy only when it runs."""

import re
from importlib.metadata import version
from typing import Annotated

import typer

from orchestrator.cli.bench import bench
from orchestrator.cli.doctor import doctor
from orchestrator.cli.layout import layout
from orchestrator.cli.parse import parse
from orchestrator.cli.render import render
from orchestrator.cli.scale import scale
from orchestrator.cli.serve import serve
from orchestrator.cli.serve_command import ServeCommand
from orchestrator.cli.status import status
from orchestrator.cli.tiny_model import tiny_model
from orchestrator.cli.verify import verify

app = typer.Typer(
    help="Disaggregated LLM serving on Ray.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Its tables cut long flags off.
)
for command in (serve, status, scale, doctor, verify, bench, render, parse, layout, tiny_model):
    # Left to itself, the list of commands would cut this sentence off.
    summary = re.split(r"(?<=\.)\s", command.__doc__ or "")[0]
    app.command(cls=ServeCommand if command is serve else None, short_help=summary)(command)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"baton {version('baton-serve')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None: ...


def main() -> None:
    app(prog_name="baton")
