"""The ways in which a turn can have no safe reading."""

from enum import StrEnum


class Fault(StrEnum):
    TRUNCATED = "truncated"
    EARLY_STOP = "early_stop"
    GARBLED = "garbled"
    ORPHAN_TAG = "orphan_tag"
    EMPTY_BLOCK = "empty_block"
    UNCLOSED_TAG = "unclosed_tag"
    INVALID_JSON = "invalid_json"
    AMBIGUOUS_VALUE = "ambiguous_value"
    DUPLICATE_PARAMETER = "duplicate_parameter"
    UNKNOWN_TOOL = "unknown_tool"
    FORBIDDEN_CALL = "forbidden_call"
    MISSING_CALL = "missing_call"
    DRAFT_CALL = "draft_call"
    INTERNAL = "internal"


class Unreadable(Exception):
    """Ends the reading of a turn. The parser reports it as `Malformed`."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault)
        self.fault = fault
