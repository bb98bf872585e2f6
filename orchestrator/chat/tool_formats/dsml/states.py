"""Where the parser can stand in an answer, and where it can go from there."""

from enum import StrEnum, auto


class ParserState(StrEnum):
    START = auto()
    """Before the reasoning or the content, where the model may open a think block."""
    PROSE = auto()
    TAG = auto()
    AFTER_TAG = auto()
    JSON_BODY = auto()
    """In a call whose arguments are one JSON object."""
    VALUE_START = auto()
    STRING_VALUE = auto()
    JSON_VALUE = auto()
    UNDECIDED_VALUE = auto()
    """In a value that is JSON or a raw string, which only its end tells."""
    VALUE_END = auto()
    ENDED = auto()


TRANSITIONS = {
    ParserState.START: {ParserState.PROSE},
    ParserState.PROSE: {ParserState.START, ParserState.TAG},
    ParserState.TAG: {ParserState.AFTER_TAG, ParserState.STRING_VALUE, ParserState.VALUE_START},
    ParserState.AFTER_TAG: {ParserState.TAG, ParserState.JSON_BODY, ParserState.PROSE},
    ParserState.JSON_BODY: {ParserState.AFTER_TAG},
    ParserState.VALUE_START: {ParserState.JSON_VALUE, ParserState.UNDECIDED_VALUE},
    ParserState.STRING_VALUE: {ParserState.VALUE_END},
    ParserState.JSON_VALUE: {ParserState.VALUE_END},
    ParserState.UNDECIDED_VALUE: {ParserState.VALUE_END},
    ParserState.VALUE_END: {ParserState.AFTER_TAG},
}
"""An answer can also end, or prove malformed, in any state. Nothing follows `ENDED`."""
