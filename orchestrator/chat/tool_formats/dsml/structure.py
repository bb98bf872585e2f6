"""What a sequence of prose and tags means: which mistakes are recovered, and which end the answer."""

from orchestrator.chat.events import CallArguments, CallEnd, CallStart, Event, Malformed, MalformedKind
from orchestrator.chat.tool_formats.allowed_calls import AllowedCalls
from orchestrator.chat.tool_formats.dsml.arguments import ArgumentsWriter
from orchestrator.chat.tool_formats.dsml.tags import Tag
from orchestrator.chat.tool_formats.errors import MalformedOutput


class AnswerStructure:
    def __init__(self, allowed: AllowedCalls, in_reasoning: bool) -> None:
        self.events: list[Event] = []
        """Ready to go out."""
        self.in_reasoning = in_reasoning
        self.arguments: ArgumentsWriter | None = None
        """Those of the open call, if there is one."""
        self._allowed = allowed
        self._calls_in_reasoning: list[Event] = []
        """They count only if nothing follows them."""
        self._in_block = False
        self._awaits_call = False
        """A block has opened, and no call has followed yet."""
        self._after_call = False
        """No prose has come since the last call."""

    def tag(self, tag: Tag) -> None:
        """Takes any tag but those of a parameter in a call."""
        if self._calls_in_reasoning and not self.in_reasoning:
            raise MalformedOutput(MalformedKind.DRAFT_CALL)
        if tag.kind == "parameter":
            raise MalformedOutput(MalformedKind.ORPHAN_TAG)
        if tag.kind == "invoke" and tag.closing:
            self._close_call()
        elif tag.kind == "invoke":
            self._open_call(tag.attributes.get("name", ""))
            if tag.self_closing:
                self._close_call()
        elif tag.closing:
            if self._awaits_call:
                raise MalformedOutput(MalformedKind.EMPTY_BLOCK)
            if self.arguments or not self._after_call:
                self._close_call()
            self._in_block = False
        elif self.arguments:
            raise MalformedOutput(MalformedKind.UNCLOSED_TAG)
        else:
            self._in_block = self._awaits_call = True

    def close_reasoning(self) -> None:
        if self.arguments or self._awaits_call:
            raise MalformedOutput(MalformedKind.UNCLOSED_TAG)
        self.in_reasoning = self._in_block = False

    def resume_prose(self) -> None:
        if self.arguments or self._in_block:
            raise MalformedOutput(MalformedKind.GARBLED)
        if self._calls_in_reasoning:
            raise MalformedOutput(MalformedKind.DRAFT_CALL)
        self._after_call = False

    def end(self, *, truncated: bool, in_tag: bool) -> None:
        more_was_due = self._in_block or bool(self._calls_in_reasoning)
        if in_tag or self.arguments or self._awaits_call or (truncated and more_was_due):
            raise MalformedOutput(MalformedKind.TRUNCATED if truncated else MalformedKind.EARLY_STOP)
        if not truncated:
            self._allowed.stop()
        self.events += self._calls_in_reasoning

    def fail(self, kind: MalformedKind) -> None:
        in_call = self.arguments is not None and not self._calls_in_reasoning
        self.events.append(Malformed(kind, in_call))

    def _open_call(self, name: str) -> None:
        if self.arguments:
            # Either a closing tag is missing or the model broke off, and only the schema can tell which.
            if not self.arguments.has_required:
                raise MalformedOutput(MalformedKind.UNCLOSED_TAG)
            self._close_call()
        schema = self._allowed.call(name).parameters
        self.arguments = ArgumentsWriter(schema, lambda text: self._send(CallArguments(text)))
        self._awaits_call = False
        self._send(CallStart(name))

    def _close_call(self) -> None:
        if self.arguments is None:
            raise MalformedOutput(MalformedKind.ORPHAN_TAG)
        self.arguments.close()
        self._send(CallEnd())
        self.arguments, self._after_call = None, True

    def _send(self, event: Event) -> None:
        (self._calls_in_reasoning if self.in_reasoning else self.events).append(event)
