"""A chat request's translation with no model or server, as `baton render` needs it."""

from typing import Any

from pydantic import TypeAdapter

from orchestrator.api.registry import APIS
from orchestrator.api.requests.validation import validate
from orchestrator.chat.conversation import Conversation
from orchestrator.config.errors import InvalidRequest

_BODIES = {path: TypeAdapter(api.conversation) for api in APIS if api.conversation for path in api.paths}


def conversation_for(path: str, body: dict[str, Any]) -> Conversation:
    """The conversation in a request to `path`. Raises `InvalidRequest`."""
    schema = _BODIES.get(path.partition("?")[0])
    if schema is None:
        raise InvalidRequest(
            f"{path[:64]!r} is not a chat route. Use /v1/chat/completions, /v1/messages or /v1/responses.",
            param="path",
        )
    return validate(schema, body).to_conversation()
