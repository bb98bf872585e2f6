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
from orchestrator.api.completion.completion import Completion
from orchestrator.api.replies.custom_input import custom_input
from orchestrator.api.replies.openai import ChoicesReply, finite
from orchestrator.api.requests.chat import ChatBody
from workers.api.request import Output

_CHUNK = b'%b"delta":%b,"logprobs":null,"finish_reason":null}]}\n\n'


class ChatReply(ChoicesReply):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, completion: Completion, body: ChatBody) -> None:
        super().__init__(completion, body)
        self._custom = body.custom_names()
        self._held: list[Part] = []
        """Calls to custom tools, until they are whole. Free text that is cut short looks like any other."""

    def shows_broken(self, call: Part) -> bool:
        return call.name not in self._custom

    def start(self) -> bytes:
        opening = {"delta": {"role": "assistant", "content": ""}}
        return b"".join(self.chunk(choice, opening, token=False) for choice in self.completion.choices)

    def delta(self, choice: CompletionChoice, deltas: list[Delta]) -> bytes:
        if len(deltas) == 1 and not (self._custom or self.detailed or choice.finish_reason):
            return _CHUNK % (self.heads[choice.index], orjson.dumps(_change(*deltas[0])))
        if self._custom:
            changes = self._changes_with_custom(deltas)
        else:
            changes = [_change(part, text) for part, text in deltas]
        if self.detailed:
            changes = changes or [{}]
            chunks = [self.chunk(choice, {"delta": change}, token=not i) for i, change in enumerate(changes)]
        else:
            head = self.heads[choice.index]
            chunks = [_CHUNK % (head, orjson.dumps(change)) for change in changes]
        if choice.finish_reason:
            chunks.append(self.chunk(choice, {"delta": {}}, token=False, last=True))
        return b"".join(chunks)

    def whole(self) -> dict[str, Any]:
        return super().whole() | self.prompt_logprobs(self.completion.choices[0].echo)

    def answer(self, choice: CompletionChoice) -> dict[str, Any]:
        calls = [
            _custom_call(part) if part.name in self._custom else _call(part, part.text)
            for part in choice.parts
            if part.kind is CALL and (self.shows_broken(part) or not part.open_call)
        ]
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

    def _changes_with_custom(self, deltas: list[Delta]) -> list[dict[str, Any]]:
        changes: list[dict[str, Any]] = []
        for part, text in deltas:
            if part.name not in self._custom:
                changes += [*self._release(), _change(part, text)]
            elif not text:
                self._held.append(part)
        return changes + self._release()

    def _release(self) -> list[dict[str, Any]]:
        whole = [part for part in self._held if not part.open_call]
        self._held = [part for part in self._held if part.open_call]
        return [{"tool_calls": [{"index": part.call_index, **_custom_call(part)}]} for part in whole]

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


def _custom_call(part: Part) -> dict[str, Any]:
    return {
        "id": part.call_id,
        "type": "custom",
        "custom": {"name": part.name, "input": custom_input(part.text)},
    }
