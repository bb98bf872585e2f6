"""`baton render`"""

import json
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from orchestrator.chat.conversation import Conversation
from orchestrator.chat.deepseek.profiles import PROFILES
from orchestrator.config.errors import ConfigError, InvalidRequest
from workers.checkpoint.files import CheckpointError


def render(
    model: Annotated[
        str | None, typer.Option(help="A hub name or a folder, whose weights are not needed.")
    ] = None,
    profile: Annotated[
        str | None, typer.Option(help=f"One of DeepSeek's prompt formats: {', '.join(PROFILES)}.")
    ] = None,
    tool_format: Annotated[str, typer.Option(help="As for `baton serve`.")] = "auto",
) -> None:
    """Read requests, as JSON Lines of {"path", "body"} on standard input, and print the prompt of each."""
    write = _writer(model, profile, tool_format)
    for line in sys.stdin.buffer:
        if not line.removeprefix(b"\xef\xbb\xbf").strip():
            continue
        try:
            result = {"prompt": _prompt(line, write)}
        except InvalidRequest as error:
            result = {"error": str(error)}
        sys.stdout.buffer.write(json.dumps(result, ensure_ascii=False).encode() + b"\n")
        sys.stdout.buffer.flush()


def _writer(model: str | None, profile: str | None, tool_format: str) -> Callable[[Conversation], str]:
    from orchestrator.chat.deepseek.encoder import encode
    from orchestrator.chat.model import load_model
    from orchestrator.config.api import ApiSettings
    from orchestrator.text.tokenizing import well_formed

    if profile is not None and profile not in PROFILES:
        raise typer.BadParameter(f"use one of {', '.join(PROFILES)}", param_hint="--profile")
    if model is not None:
        try:
            served = load_model(ApiSettings(model, profile=profile, tool_format=tool_format))
        except (CheckpointError, ConfigError) as error:
            raise typer.BadParameter(str(error)) from error
        return lambda conversation: served.chat_format().prompt(conversation, "").text
    if profile is None:
        raise typer.BadParameter("give --model or --profile")
    return lambda conversation: well_formed(encode(conversation, PROFILES[profile]).text)


def _prompt(line: bytes, write: Callable[[Conversation], str]) -> str:
    from orchestrator.api.registry import COMPLETIONS
    from orchestrator.api.requests.parsing import parse_json
    from orchestrator.api.translate import conversation_for

    record = parse_json(line)
    path, body = record.get("path"), record.get("body")
    if not isinstance(path, str) or not isinstance(body, dict):
        raise InvalidRequest('A line needs a "path", such as "/v1/chat/completions", and a "body" object.')
    if path in COMPLETIONS.paths and isinstance(body.get("prompt"), str):
        return str(body["prompt"])
    return write(conversation_for(path, body))
