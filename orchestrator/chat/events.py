"""What a model's output is read as. Every API renders its reply from these.

Parsers share text events between requests, so never alter one.
"""

from dataclasses import dataclass


@dataclass(slots=True)
class Reasoning:
    text: str


@dataclass(slots=True)
class Content:
    text: str


@dataclass(slots=True)
class CallStart:
    """A tool call begins. Calls never overlap."""

    name: str


@dataclass(slots=True)
class CallArguments:
    """More of the open call's JSON. What has been sent parses only once the call is known to be whole."""

    text: str


@dataclass(slots=True)
class CallEnd:
    """The open call is whole. A call that never gets this keeps arguments that do not parse."""


@dataclass(slots=True)
class Malformed:
    """The turn has no safe reading from here on. It is the last event."""

    kind: str
    """One of a small fixed set, fit for a metric's label."""
    in_call: bool
    """Whether a call is left open, which tells the agent by itself."""


Event = Reasoning | Content | CallStart | CallArguments | CallEnd | Malformed
