"""The options, progress display and exits of the commands that talk to a server."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NoReturn, TypeVar

import typer

Url = Annotated[str, typer.Argument(metavar="URL", help="An OpenAI-compatible server, with or without /v1.")]
Model = Annotated[str | None, typer.Option(help="The model to ask. Default: the one that the server lists.")]
ApiKey = Annotated[str | None, typer.Option(envvar="OPENAI_API_KEY", help="The server's API key.")]
Timeout = Annotated[float, typer.Option(min=0.1, help="Seconds for one request, waits after a 429 included.")]
JsonFile = Annotated[
    Path | None,
    typer.Option(
        "--json", metavar="FILE", dir_okay=False, help="Write the report as JSON; - for standard output."
    ),
]

Stage = Callable[[str, int], Callable[[], None]]
"""Begins a stage, given its name and number of steps. Returns what to call after each step."""

Result = TypeVar("Result")


def plain(text: str) -> str:
    """A server's text, with nothing in it that a terminal would obey."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def give_up(cause: object) -> NoReturn:
    typer.echo(f"baton: {plain(str(cause))}", err=True)
    raise typer.Exit(2)


def run(work: Callable[[Stage], Awaitable[Result]], *outputs: Path | None) -> Result:
    """Run `work` with its progress on standard error, if there will be somewhere to write `outputs`."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from orchestrator.tools.client.streaming import Unusable

    for path in outputs:
        if path and not path.parent.is_dir():
            give_up(f"cannot write {path}: there is no folder {path.parent}.")
    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    progress = Progress(*columns, console=console, transient=True, refresh_per_second=2)

    def stage(name: str, steps: int) -> Callable[[], None]:
        if console.is_terminal:
            progress.start()
        else:
            typer.echo(f"{name}: {steps} requests", err=True)
        return partial(progress.advance, progress.add_task(name, total=steps))

    async def shown() -> Result:
        try:
            return await work(stage)
        finally:
            if console.is_terminal:
                progress.stop()

    try:
        return asyncio.run(shown())
    except Unusable as error:
        give_up(error)


def publish(lines: list[str], report: dict[str, Any], json_file: Path | None) -> None:
    piped = str(json_file) == "-"
    typer.echo("\n".join(map(plain, lines)), err=piped)
    if piped:
        typer.echo(json.dumps(report, indent=2))
    elif json_file:
        write(json_file, json.dumps(report, indent=2) + "\n")


def write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        give_up(f"cannot write {path}: {error.strerror}.")
