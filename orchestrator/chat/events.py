"""What a model's output is read as. Every API renders its reply from these.

Parsers share text events between requests, so never alter one.
"""

from dataclasses import dataclass
from enum import StrEnum, auto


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


class MalformedKind(StrEnum):
    """Why an answer has no safe reading. The values are the labels of a metric."""

    TRUNCATED = auto()
    EARLY_STOP = auto()
    GARBLED = auto()
    ORPHAN_TAG = auto()
    EMPTY_BLOCK = auto()
    UNCLOSED_TAG = auto()
    INVALID_JSON = auto()
    AMBIGUOUS_VALUE = auto()
    DUPLICATE_PARAMETER = auto()
    UNKNOWN_TOOL = auto()
    FORBIDDEN_CALL = auto()
    MISSING_CALL = auto()
    DRAFT_CALL = auto()
    INTERNAL = auto()


@dataclass(slots=True)
class Malformed:
    """The answer has no safe reading from here on. It is the last event."""

    kind: MalformedKind
    in_call: bool
    """Whether a call is left open, which tells the agent by itself."""


Event = Reasoning | Content | CallStart | CallArguments | CallEnd | Malformed
