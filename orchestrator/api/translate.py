"""The paths of each API, and a chat request's translation with no model or server."""

from typing import Any

from orchestrator.api.fields import Fields
from orchestrator.api.requests import chat, messages, responses
from orchestrator.chat.conversation import Conversation
from orchestrator.config.errors import InvalidRequest

# DeepSeek's base URLs have no /v1, or have /beta or /anthropic.
OPENAI_BASES = ("/v1", "", "/beta")
ANTHROPIC_BASES = ("/v1", "/anthropic/v1")

COMPLETIONS_PATHS = [f"{base}/completions" for base in OPENAI_BASES]
CHAT_PATHS = [f"{base}/chat/completions" for base in OPENAI_BASES]
RESPONSES_PATHS = [f"{base}/responses" for base in OPENAI_BASES]
MESSAGES_PATHS = [f"{base}/messages" for base in ANTHROPIC_BASES]
COUNT_TOKENS_PATHS = [f"{path}/count_tokens" for path in MESSAGES_PATHS]
TOKENIZE_PATH = "/tokenize"

_READERS = {
    **dict.fromkeys([*CHAT_PATHS, TOKENIZE_PATH], chat.conversation),
    **dict.fromkeys(MESSAGES_PATHS + COUNT_TOKENS_PATHS, messages.conversation),
    **dict.fromkeys(RESPONSES_PATHS, responses.conversation),
}


def conversation_for(path: str, body: dict[str, Any]) -> Conversation:
    """The conversation in a request to `path`. Raises `InvalidRequest`."""
    read = _READERS.get(path.partition("?")[0])
    if read is None:
        raise InvalidRequest(
            f"{path[:64]!r} is not a chat route. Use /v1/chat/completions, /v1/messages or /v1/responses.",
            param="path",
        )
    return read(Fields(body))
