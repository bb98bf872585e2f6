"""`baton render`"""

import json
import sys
from typing import Annotated

import typer

from orchestrator.chat.deepseek.profiles import PROFILES, Profile
from orchestrator.config.errors import InvalidRequest


def render(
    profile: Annotated[str, typer.Option(help=f"The prompt format: {', '.join(PROFILES)}.")],
) -> None:
    """Read requests, as JSON Lines of {"path", "body"} on standard input, and print the prompt of each."""
    if profile not in PROFILES:
        raise typer.BadParameter(f"use one of {', '.join(PROFILES)}", param_hint="--profile")
    for line in sys.stdin.buffer:
        if not line.removeprefix(b"\xef\xbb\xbf").strip():
            continue
        try:
            result = {"prompt": _prompt(line, PROFILES[profile])}
        except InvalidRequest as error:
            result = {"error": str(error)}
        sys.stdout.buffer.write(json.dumps(result, ensure_ascii=False).encode() + b"\n")
        sys.stdout.buffer.flush()


def _prompt(line: bytes, profile: Profile) -> str:
    from orchestrator.api.registry import COMPLETIONS
    from orchestrator.api.requests.parsing import parse_json
    from orchestrator.api.translate import conversation_for
    from orchestrator.chat.deepseek.encoder import encode
    from orchestrator.text.tokenizing import well_formed

    record = parse_json(line)
    path, body = record.get("path"), record.get("body")
    if not isinstance(path, str) or not isinstance(body, dict):
        raise InvalidRequest('A line needs a "path", such as "/v1/chat/completions", and a "body" object.')
    if path in COMPLETIONS.paths and isinstance(body.get("prompt"), str):
        return str(body["prompt"])
    return well_formed(encode(conversation_for(path, body), profile).text)
