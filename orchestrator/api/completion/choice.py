"""One of a completion's answers as it grows: a worker's tokens in, parts of text out."""

import secrets
from dataclasses import dataclass, field
from enum import StrEnum, auto

from orchestrator.api.completion.echo import Echo
from orchestrator.api.completion.params import CompletionParams
from orchestrator.chat.events import CallArguments, CallEnd, CallStart, Content, Event, Malformed, Reasoning
from orchestrator.chat.format import OutputParser
from orchestrator.text.detokenizer import Detokenizer, Vocabulary
from orchestrator.text.stop_strings import StopStrings
from workers.api.request import Finish, Output, Request


class PartKind(StrEnum):
    REASONING = auto()
    CONTENT = auto()
    CALL = auto()


# Each token needs one of these, and a global is read faster than an enum's attribute.
REASONING, CONTENT, CALL = PartKind.REASONING, PartKind.CONTENT, PartKind.CALL


class FinishReason(StrEnum):
    """Why an answer is over. Each API has its own words for these."""

    STOP = auto()
    LENGTH = auto()
    CALLS = auto()
    MALFORMED = auto()


@dataclass(slots=True, eq=False)
class Part:
    """A run of reasoning or content, or one call with its arguments as the text."""

    kind: PartKind
    index: int
    pieces: list[str] = field(default_factory=list)
    name: str = ""
    call_id: str = ""
    call_index: int = 0
    open_call: bool = False
    """Whether this is a call that is not known to be whole. Its arguments do not parse."""

    @property
    def text(self) -> str:
        return "".join(self.pieces)


Delta = tuple[Part, str]
"""More text for a part. A call's first delta, and no other, has no text."""


class CompletionChoice:
    def __init__(
        self,
        index: int,
        request: Request,
        vocabulary: Vocabulary,
        parser: OutputParser | None,
        params: CompletionParams,
        echo: Echo | None = None,
    ) -> None:
        self.index = index
        self.request = request
        self.echo = echo
        self.parts: list[Part] = []
        self.tokens: list[int] = []
        self.scored: list[tuple[Output, int]] = []
        """If logprobs were asked for: each output, and where its text starts in the answer."""
        self.first_token_seconds: float | None = None
        """From the request's arrival."""
        self.cached_tokens = 0
        self.reasoning_tokens = 0
        self.finish_reason: FinishReason | None = None
        self.stop_string: str | None = None
        self.fault: Malformed | None = None
        self._detokenizer = Detokenizer(vocabulary)
        self._parser = parser
        self._stops = StopStrings(params.stop, keep=params.keep_stop) if params.stop else None
        self._params = params
        self._calls = 0
        self._length = len(echo.text) if echo else 0

    def take(self, token: int, output: Output) -> list[Delta]:
        """Read one more token. Afterwards `finish_reason` says whether the answer is over."""
        if not self.tokens:
            self.cached_tokens = output.cached_tokens
            if self.echo and not self.index % self._params.n:
                self.echo.scores = output.prompt_scores
                self.echo.scored.set()
            if self._params.max_tokens == 0:  # A worker always gives a token.
                self.finish_reason = FinishReason.LENGTH
                return []
        self.tokens.append(token)
        if self.request.sampling.logprobs is not None:
            self.scored.append((output, self._length))
        finish = output.finish
        silent = finish is Finish.STOP and token in self.request.stop_tokens and not self._params.keep_stop
        text = "" if silent else self._detokenizer.feed(token)
        if finish:
            text += self._detokenizer.flush()
        self._length += len(text)
        deltas: list[Delta] = []
        if text:
            self._read(self._parser.feed(text) if self._parser else [Content(text)], deltas)
        if finish and self._parser and not (self.fault or self.stop_string):
            self._read(self._parser.finish(truncated=finish is Finish.LENGTH), deltas)
        if finish or self.fault or self.stop_string:
            self._end(finish is Finish.LENGTH, deltas)
        return deltas

    def text(self, kind: PartKind) -> str:
        return "".join(part.text for part in self.parts if part.kind is kind)

    def _read(self, events: list[Event], deltas: list[Delta]) -> None:
        for event in events:
            if type(event) is Content:
                # Stop strings apply to content alone: inside reasoning or a call they would break the answer.
                text = event.text
                if self._stops:
                    text = self._stops.feed(text, may_stop=len(self.tokens) > self._params.min_tokens)
                self._add(CONTENT, text, deltas)
                if self._stops and self._stops.found:
                    self.stop_string = self._stops.found
                    return
            elif type(event) is Reasoning:
                self.reasoning_tokens = len(self.tokens)
                self._add(REASONING, event.text, deltas)
            elif type(event) is CallArguments:
                self._add(CALL, event.text, deltas)
            elif type(event) is CallStart:
                self._release_content(deltas)
                call_id = f"call_{secrets.token_hex(12)}"
                self.parts.append(Part(CALL, len(self.parts), [], event.name, call_id, self._calls, True))
                self._calls += 1
                deltas.append((self.parts[-1], ""))
            elif type(event) is CallEnd:
                self.parts[-1].open_call = False
            elif type(event) is Malformed:
                self.fault = event

    def _add(self, kind: PartKind, text: str, deltas: list[Delta]) -> None:
        if text:
            if not self.parts or self.parts[-1].kind is not kind:
                self.parts.append(Part(kind, len(self.parts)))
            self.parts[-1].pieces.append(text)
            deltas.append((self.parts[-1], text))

    def _release_content(self, deltas: list[Delta]) -> None:
        if self._stops and not self.stop_string:
            self._add(CONTENT, self._stops.flush(), deltas)

    def _end(self, truncated: bool, deltas: list[Delta]) -> None:
        self._release_content(deltas)
        if self.parts and self.parts[-1].open_call and not self.parts[-1].pieces:
            self._add(CALL, "{", deltas)  # Clients read empty arguments as {}, and would run the call.
        if truncated and not self.stop_string:
            self.finish_reason = FinishReason.LENGTH
        elif self.fault:
            self.finish_reason = FinishReason.MALFORMED
        else:
            self.finish_reason = FinishReason.CALLS if self._calls else FinishReason.STOP
