"""What is taken out of system text, and what is added to it."""

import re
from collections.abc import Sequence

from orchestrator.api.requests.content import PART_SEPARATOR, AnyText, parts_of
from orchestrator.chat.conversation import Message

# Its fields, or else its line: a gateway may have joined the next block on without a line break.
_BILLING_HEADER = re.compile(r"x-anthropic-billing-header:(?:(?:[ \t]*+[\w.-]++=[^;\n]*+;?)++|.*)\s*")


def system_text(content: str | Sequence[AnyText] | None) -> str:
    """Without Claude Code's billing line, which differs between sessions and would part their caches."""
    texts = []
    for part in parts_of(content):
        text = part if isinstance(part, str) else part["text"]
        if not (header := _BILLING_HEADER.match(text)):
            texts.append(text)
        elif rest := text[header.end() :]:
            texts.append(rest)
    return PART_SEPARATOR.join(texts)


def note_unavailable(messages: list[Message], tools: Sequence[str]) -> list[Message]:
    """Tells the model which tools were left out. Asked to search, it might otherwise make up the results."""
    if not tools:
        return messages
    note = f"[Tools that are not available here: {', '.join(dict.fromkeys(tools))}]"
    if messages[0].role != "system":
        return [Message("system", note), *messages]
    return [Message("system", f"{messages[0].content}{PART_SEPARATOR}{note}"), *messages[1:]]
