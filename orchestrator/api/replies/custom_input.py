"""A custom tool's bare text, out of the JSON arguments of the function that the model called in its place."""

import json
import re

from orchestrator.api.requests.tools import CUSTOM_INPUT
from orchestrator.text.tokenizing import well_formed

_OPENING = re.compile(rf'\s*\{{\s*"{CUSTOM_INPUT}"\s*:\s*"')
_MAX_OPENING = 64
# Whole characters only, so never one half of a surrogate pair.
_CHARACTERS = re.compile(r'(?:[^"\\]++|\\[^u]|\\u(?![dD][89abAB])\w{4}|\\u\w{4}\\u[dD][c-fC-F]\w\w)*+')
_LONGEST_ESCAPE = 12


def custom_input(arguments: str) -> str:
    """Arguments of another shape are passed on as they are, for the tool to complain of to the model."""
    try:
        text = json.loads(arguments).get(CUSTOM_INPUT)
    except ValueError:
        return arguments
    return well_formed(text) if isinstance(text, str) else arguments


class CustomInput:
    """Gives a start of `custom_input` as the arguments arrive. It stops at anything unusual."""

    def __init__(self) -> None:
        self.length = 0
        """Of the text that it has given."""
        self._pending = ""
        self._inside = False

    def feed(self, arguments: str) -> str:
        if len(self._pending) > (_LONGEST_ESCAPE if self._inside else _MAX_OPENING):
            return ""
        self._pending += arguments
        if not self._inside:
            if not (opening := _OPENING.match(self._pending)):
                return ""
            self._pending, self._inside = self._pending[opening.end() :], True
        end = whole.end() if (whole := _CHARACTERS.match(self._pending)) else 0
        text = well_formed(json.loads(f'"{self._pending[:end]}"', strict=False))
        self._pending = self._pending[end:]
        self.length += len(text)
        return text
