"""OpenAI's Chat Completions."""

from collections.abc import Sequence
from typing import Any

import orjson

from orchestrator.api.completion.choice import (
    CALL,
    CONTENT,
    REASONING,
    CompletionChoice,
    Delta,
    Part,
)
from orchestrator.api.replies.openai import ChoicesReply, finite
from workers.api.request import Output

_CHUNK = b'%b"delta":%b,"logprobs":null,"finish_reason":null}]}\n\n'


class ChatReply(ChoicesReply):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def start(self) -> bytes:
        opening = {"delta": {"role": "assistant", "content": ""}}
        return b"".join(self.chunk(choice, opening, token=False) for choice in self.completion.choices)

    def delta(self, choice: CompletionChoice, deltas: list[Delta]) -> bytes:
        if self.detailed:
            changes = [_change(part, text) for part, text in deltas] or [{}]
            chunks = [self.chunk(choice, {"delta": change}, token=not i) for i, change in enumerate(changes)]
        else:
            head = self.heads[choice.index]
            chunks = [_CHUNK % (head, orjson.dumps(_change(part, text))) for part, text in deltas]
        if choice.finish_reason:
            chunks.append(self.chunk(choice, {"delta": {}}, token=False, last=True))
        return b"".join(chunks)

    def answer(self, choice: CompletionChoice) -> dict[str, Any]:
        calls = [_call(part, part.text) for part in choice.parts if part.kind is CALL]
        message: dict[str, Any] = {"role": "assistant", "content": choice.text(CONTENT)}
        if self.completion.in_reasoning or choice.reasoning_tokens:
            message["reasoning_content"] = choice.text(REASONING)
        if calls:
            message |= {"content": message["content"] or None, "tool_calls": calls}
        return {"message": message}

    def logprobs(self, scored: Sequence[tuple[Output, int]]) -> dict[str, Any]:
        content = [
            {
                **self._score(output.token or 0, output.logprob),
                "top_logprobs": [self._score(token, logprob) for token, logprob in output.top_logprobs],
            }
            for output, _ in scored
        ]
        return {"content": content, "refusal": None}

    def _score(self, token: int, logprob: float | None) -> dict[str, Any]:
        data = self.completion.model.vocabulary.bytes_of(token)
        return {"token": self.spell(token), "logprob": finite(logprob), "bytes": list(data)}


def _change(part: Part, text: str) -> dict[str, Any]:
    if part.kind is CONTENT:
        return {"content": text}
    if part.kind is REASONING:
        return {"reasoning_content": text}
    # The openai SDK concatenates a repeated id or name, so only a call's first delta has them.
    call = {"function": {"arguments": text}} if text else _call(part, "")
    return {"tool_calls": [{"index": part.call_index, **call}]}


def _call(part: Part, arguments: str) -> dict[str, Any]:
    return {"id": part.call_id, "type": "function", "function": {"name": part.name, "arguments": arguments}}
