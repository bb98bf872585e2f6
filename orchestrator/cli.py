"""The `baton` command. Each command imports what is heavy only when it runs."""

import typer

from orchestrator.commands.bench import bench
from orchestrator.commands.doctor import doctor
from orchestrator.commands.layout import layout
from orchestrator.commands.parse import parse
from orchestrator.commands.render import render
from orchestrator.commands.scale import scale
from orchestrator.commands.serve import serve
from orchestrator.commands.status import status
from orchestrator.commands.tiny_model import tiny_model
from orchestrator.commands.verify import verify

app = typer.Typer(
    help="Disaggregated LLM serving on Ray.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (serve, status, scale, doctor, verify, bench, render, parse, layout, tiny_model):
    app.command()(command)


def main() -> None:
    app(prog_name="baton")
