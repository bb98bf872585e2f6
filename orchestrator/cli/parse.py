"""`baton parse`"""

import json
import sys
from typing import Annotated

import typer


def parse(
    chunk: Annotated[
        int, typer.Option(min=0, help="Feed the parser this many characters at a time; 0 for all.")
    ] = 0,
    tool_format: Annotated[
        str,
        typer.Option(metavar="NAME", help="The format of the calls; auto tells it from each answer's tags."),
    ] = "dsml",
) -> None:
    """Read recorded answers, as JSON Lines on standard input, and print how each is parsed."""
    from pydantic import ValidationError

    from orchestrator.chat.events import Malformed
    from orchestrator.chat.tool_formats.recording import Recording, reading
    from orchestrator.chat.tool_formats.registry import named_tool_format, tool_format_of_output
    from orchestrator.config.errors import ConfigError

    try:
        named = named_tool_format(tool_format)
    except ConfigError as unknown:
        raise typer.BadParameter(str(unknown), param_hint="--tool-format") from None

    failed = False
    for number, line in enumerate(sys.stdin.buffer, 1):
        if not line.strip():
            continue
        try:
            recording = Recording.model_validate(json.loads(line))
        except (ValueError, RecursionError) as error:
            cause = f"not JSON in UTF-8: {error}"
            if isinstance(error, ValidationError):
                first = error.errors()[0]
                cause = f"{'.'.join(map(str, first['loc'])) or 'the record'}: {first['msg']}"
            typer.echo(f"line {number}: {cause}", err=True)
            result, failed = {"error": f"line {number}: {cause}"}, True
        else:
            output = recording.output
            size = chunk or len(output) or 1
            chunks = (output[at : at + size] for at in range(0, len(output), size))
            events = list(recording.events(chunks, named or tool_format_of_output(output)))
            if events and isinstance(events[-1], Malformed):
                typer.echo(f"line {number}: malformed: {events[-1].kind}", err=True)
            result = reading(events)
        # A lone surrogate comes out as the JSON escape that it came in as.
        sys.stdout.buffer.write(
            json.dumps(result, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
        )
        sys.stdout.buffer.flush()
    if failed:
        raise typer.Exit(1)
