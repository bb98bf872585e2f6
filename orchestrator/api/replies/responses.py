"""OpenAI's Responses."""

import json
from dataclasses import dataclass
from itertools import count, cycle
from typing import Any

import orjson

from orchestrator.api.completion.choice import CALL, CONTENT, REASONING, FinishReason, Part
from orchestrator.api.completion.completion import Completion
from orchestrator.api.errors import ApiError
from orchestrator.api.replies.base import named_event
from orchestrator.api.replies.blocks import BlocksReply
from orchestrator.api.replies.custom_input import CustomInput, custom_input
from orchestrator.api.requests.responses import ResponsesBody
from orchestrator.api.requests.responses_items import pack_reasoning
from orchestrator.api.requests.responses_tools import TOOL_SEARCH


@dataclass(frozen=True)
class _Form:
    """How one kind of item is named and streamed."""

    id_prefix: str
    events: str
    part_events: str = ""
    index: str = ""
    text_type: str = ""


_MESSAGE = _Form("msg", "response.output_text", "response.content_part", "content_index", "output_text")
_THOUGHT = _Form("rs", "response.reasoning_text", "response.content_part", "content_index", "reasoning_text")
_SUMMARY = _Form(
    "rs",
    "response.reasoning_summary_text",
    "response.reasoning_summary_part",
    "summary_index",
    "summary_text",
)
_FUNCTION = _Form("fc", "response.function_call_arguments")
_CUSTOM = _Form("ctc", "response.custom_tool_call_input")
_SEARCH = _Form("tsc", "")
# The request's fields that a response repeats, with their defaults.
_ECHOED: dict[str, Any] = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "temperature": 1.0,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": 1.0,
}
_LARGE_BYTES = 64 * 1024
_GAP = b"\0"
"""Stands for a large echoed field, so that a stream's events share one copy. JSON has no such byte."""


class ResponsesReply(BlocksReply):
    def __init__(self, completion: Completion, body: ResponsesBody) -> None:
        super().__init__(completion, body)
        toolbox = body.toolbox()
        self._names = toolbox.namespaced
        self._calls = dict.fromkeys(toolbox.custom, _CUSTOM) | (
            {TOOL_SEARCH: _SEARCH} if toolbox.searches else {}
        )
        """The forms of the calls that are not a function's."""
        self._reasoning = _SUMMARY if body.reasoning.wants_summary() else _THOUGHT
        self._packs_reasoning = body.wants_encrypted_reasoning()
        # Written by json, which unlike orjson takes integers of any size.
        echo = {
            key: json.dumps(body.sent.get(key, default), ensure_ascii=False).encode()
            for key, default in _ECHOED.items()
        }
        self.echo_bytes = sum(map(len, echo.values()))
        self._large = {
            key: value for key, value in echo.items() if self.streams and len(value) > _LARGE_BYTES
        }
        self._echo = {key: orjson.Fragment(_GAP if key in self._large else echo[key]) for key in echo}
        self._sequence = count()
        self._delta_head = b""
        self._input: CustomInput | None = None
        """While a call to a custom tool is open."""

    def shows_broken(self, call: Part) -> bool:
        """Only a function's call carries its arguments as text, which then does not parse."""
        return call.name not in self._calls

    def start(self) -> bytes:
        response = self._response("in_progress")
        return b"".join(
            self._event(f"response.{name}", response=response) for name in ("created", "in_progress")
        )

    def open_part(self, part: Part) -> bytes:
        form, place = self._form(part), self._place(part)
        self._delta_head = named_event({"type": f"{form.events}.delta", **place, **_no_logprobs(part)})[:-3]
        self._input = CustomInput() if form is _CUSTOM else None
        added = self._event(
            "response.output_item.added", output_index=part.index, item=self._item(part, False)
        )
        if part.kind is CALL:
            return added
        return added + self._event(f"{form.part_events}.added", **place, part=_text(form, ""))

    def extend_part(self, part: Part, text: str) -> bytes:
        if part.kind is CALL and self._form(part) is _SEARCH:
            return b""
        if self._input and not (text := self._input.feed(text)):
            return b""
        return self._delta(text)

    def close_part(self, part: Part) -> bytes:
        if self._is_withheld(part):
            return b""
        form, place, item = self._form(part), self._place(part), self._item(part, True)
        name = f"{form.events}.done"
        if self._input:
            rest = item["input"][self._input.length :]
            events = (self._delta(rest) if rest else b"") + self._event(name, **place, input=item["input"])
        elif form is _SEARCH:
            events = b""
        elif part.kind is CALL:
            events = self._event(name, **place, name=item["name"], arguments=item["arguments"])
        else:
            events = self._event(name, **place, text=part.text, **_no_logprobs(part))
            events += self._event(f"{form.part_events}.done", **place, part=_text(form, part.text))
        return events + self._event("response.output_item.done", output_index=part.index, item=item)

    def end(self) -> bytes:
        response = self.whole()
        return self.close_last() + self._event(f"response.{response['status']}", response=response)

    def error(self, error: ApiError) -> bytes:
        failure = {"code": "server_error" if error.retryable else "invalid_prompt", "message": error.message}
        return self._event("response.failed", response=self._response("failed", error=failure))

    def pieces(self, events: bytes) -> list[bytes]:
        first, *rest = events.split(_GAP)
        return [first, *(piece for pair in zip(cycle(self._large.values()), rest) for piece in pair)]

    def whole(self) -> dict[str, Any]:
        usage, cut = self.completion.usage(), self.choice.finish_reason is FinishReason.LENGTH
        return self._response(
            "incomplete" if cut else "completed",
            incomplete_details={"reason": "max_output_tokens"} if cut else None,
            output=[self._item(part, True) for part in self.choice.parts if not self._is_withheld(part)],
            usage={
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.output,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.output,
            },
        )

    def _is_withheld(self, part: Part) -> bool:
        """Clients run any call that is done, so one that is cut off and does not show it never is."""
        return part.open_call and not self.shows_broken(part)

    def _form(self, part: Part) -> _Form:
        if part.kind is CALL:
            return self._calls.get(part.name, _FUNCTION)
        return self._reasoning if part.kind is REASONING else _MESSAGE

    def _delta(self, text: str) -> bytes:
        values = (self._delta_head, orjson.dumps(text), next(self._sequence))
        return b'%b,"delta":%b,"sequence_number":%d}\n\n' % values

    def _event(self, kind: str, /, **fields: Any) -> bytes:
        return named_event({"type": kind, **fields, "sequence_number": next(self._sequence)})

    def _response(self, status: str, **fields: Any) -> dict[str, Any]:
        return {
            "id": self.completion.id,
            "object": "response",
            "created_at": self.created,
            "model": self.completion.model.name,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "store": False,
            **self._echo,
            **fields,
        }

    def _item_id(self, part: Part) -> str:
        return f"{self._form(part).id_prefix}_{self.completion.id.partition('_')[2]}_{part.index}"

    def _place(self, part: Part) -> dict[str, Any]:
        place = {"item_id": self._item_id(part), "output_index": part.index}
        return place if part.kind is CALL else {**place, self._form(part).index: 0}

    def _item(self, part: Part, done: bool) -> dict[str, Any]:
        last = part is self.choice.parts[-1]
        cut = part.open_call or (
            part.kind is not CALL and last and self.choice.finish_reason is FinishReason.LENGTH
        )
        item = {
            "id": self._item_id(part),
            "status": ("incomplete" if cut else "completed") if done else "in_progress",
        }
        text = part.text if done else ""
        if self._form(part) is _SEARCH:
            call = {
                "call_id": part.call_id,
                "execution": "client",
                "arguments": orjson.Fragment(text or "{}"),
            }
            return {"type": "tool_search_call", **item, **call}
        if part.kind is CALL:
            item |= {"call_id": part.call_id, **(self._names.get(part.name) or {"name": part.name})}
            if self._form(part) is _CUSTOM:
                return {"type": "custom_tool_call", **item, "input": custom_input(text)}
            return {"type": "function_call", **item, "arguments": text}
        if part.kind is CONTENT:
            content = [_text(_MESSAGE, text)] if done else []
            return {"type": "message", **item, "role": "assistant", "content": content}
        if done and self._packs_reasoning:
            item["encrypted_content"] = pack_reasoning(text)
        summary = [_text(_SUMMARY, text)] if done and self._reasoning is _SUMMARY else []
        content = [_text(_THOUGHT, text)] if done else []
        return {"type": "reasoning", **item, "summary": summary, "content": content}


def _text(form: _Form, text: str) -> dict[str, Any]:
    return {"type": form.text_type, "text": text, **({"annotations": []} if form is _MESSAGE else {})}


def _no_logprobs(part: Part) -> dict[str, Any]:
    return {"logprobs": []} if part.kind is CONTENT else {}
