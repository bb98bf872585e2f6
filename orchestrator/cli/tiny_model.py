"""`baton tiny-model`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from workers.checkpoint.files import CheckpointError


def tiny_model(
    kind: Annotated[Literal["v4", "v32"], typer.Argument(help="The DeepSeek architecture.")],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.", file_okay=False)],
) -> None:
    """Write a small random DeepSeek checkpoint, to try the whole path with no download."""
    from workers.checkpoint.tiny_model import write_tiny_model

    try:
        write_tiny_model(kind, folder.expanduser())
    except (CheckpointError, OSError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from None
    typer.echo(f"Wrote a tiny {kind} model with random weights to {folder}")
