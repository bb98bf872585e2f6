"""What a sequence of prose and tags means: which slips are recovered, and which end the turn."""

from collections.abc import Sequence

from orchestrator.chat.conversation import Tool, ToolChoice
from orchestrator.chat.events import CallArguments, CallEnd, CallStart, Event, Malformed
from orchestrator.chat.grammar.schemas import Parameters
from orchestrator.chat.tool_formats.dsml.call import Call
from orchestrator.chat.tool_formats.dsml.faults import Fault, Unreadable
from orchestrator.chat.tool_formats.dsml.markup import Tag


class Turn:
    def __init__(self, tools: Sequence[Tool], choice: ToolChoice, in_reasoning: bool) -> None:
        self.events: list[Event] = []
        """Ready to go out."""
        self.in_reasoning = in_reasoning
        self.call: Call | None = None
        self.drafts: list[Event] = []
        """Calls written inside the think block. They count only if nothing follows them."""
        self._tools = tools
        self._choice = choice
        self._called = False
        self._wrapper_open = False
        self._awaits_call = False
        """A wrapper has opened, and no call has followed yet."""
        self._after_call = False
        """No prose has come since the last call."""

    def tag(self, tag: Tag) -> None:
        """Takes any tag but those of a parameter in a call."""
        if self.drafts and not self.in_reasoning:
            raise Unreadable(Fault.DRAFT_CALL)
        if tag.kind == "parameter":
            raise Unreadable(Fault.ORPHAN_TAG)
        if tag.kind == "invoke" and tag.closing:
            self._close_call()
        elif tag.kind == "invoke":
            self._open_call(tag.attributes.get("name", ""))
            if tag.self_closing:
                self._close_call()
        elif tag.closing:
            if self._awaits_call:
                raise Unreadable(Fault.EMPTY_BLOCK)
            if self.call or not self._after_call:
                self._close_call()
            self._wrapper_open = False
        elif self.call:
            raise Unreadable(Fault.UNCLOSED_TAG)
        else:
            self._wrapper_open = self._awaits_call = True

    def close_reasoning(self) -> None:
        if self.call or self._awaits_call:
            raise Unreadable(Fault.UNCLOSED_TAG)
        self.in_reasoning = self._wrapper_open = False

    def resume_prose(self) -> None:
        if self.call or self._wrapper_open:
            raise Unreadable(Fault.GARBLED)
        if self.drafts:
            raise Unreadable(Fault.DRAFT_CALL)
        self._after_call = False

    def end(self, *, truncated: bool, in_tag: bool) -> None:
        more_was_due = self._wrapper_open or bool(self.drafts)
        if in_tag or self.call or self._awaits_call or (truncated and more_was_due):
            raise Unreadable(Fault.TRUNCATED if truncated else Fault.EARLY_STOP)
        if self._choice.mode == "required" and not self._called and not truncated:
            raise Unreadable(Fault.MISSING_CALL)
        self.events += self.drafts

    def fail(self, fault: Fault) -> None:
        self.events.append(Malformed(fault.value, in_call=self.call is not None and not self.drafts))

    def _open_call(self, name: str) -> None:
        if self.call:
            # Either a closing tag is missing or the model broke off, and only the schema can tell which.
            if not self.call.has_required:
                raise Unreadable(Fault.UNCLOSED_TAG)
            self._close_call()
        choice = self._choice
        if choice.mode == "none" or (self._called and not choice.parallel):
            raise Unreadable(Fault.FORBIDDEN_CALL)
        tool = next((tool for tool in self._tools if tool.name == name), None)
        if tool is None:
            raise Unreadable(Fault.UNKNOWN_TOOL)
        if choice.name not in (None, name):
            raise Unreadable(Fault.FORBIDDEN_CALL)
        self.call = Call(Parameters(tool.parameters), lambda text: self._send(CallArguments(text)))
        self._called, self._awaits_call = True, False
        self._send(CallStart(name))

    def _close_call(self) -> None:
        if self.call is None:
            raise Unreadable(Fault.ORPHAN_TAG)
        self.call.close()
        self._send(CallEnd())
        self.call, self._after_call = None, True

    def _send(self, event: Event) -> None:
        (self.drafts if self.in_reasoning else self.events).append(event)
