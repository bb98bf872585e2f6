"""Keeps users' text apart from a template's own while the template runs."""

import re
from collections.abc import Collection
from typing import Any

from orchestrator.text.tokenizing import well_formed

# Signs of SignWriting: printable, so that `repr` keeps them, but neither letters nor blanks.
_FIRST_STAND_IN = 0x1D800
# For text that holds those very signs. Well-formed text holds no surrogates.
_FIRST_SURROGATE = 0xD800


class StandIns:
    """Replaces each character that can begin a marker, one for one.

    So no marker can begin in a user's text, whatever the template cuts out of it or puts next to it.
    """

    def __init__(self, initials: Collection[str], markers: re.Pattern[str]) -> None:
        self._markers = markers
        self._pairs = [
            pair
            for rank, initial in enumerate(sorted(initials))
            for pair in (
                (chr(_FIRST_STAND_IN + rank), chr(_FIRST_SURROGATE + rank)),
                (initial, chr(_FIRST_STAND_IN + rank)),
            )
        ]

    def hide(self, text: str) -> str:
        for char, stand_in in self._pairs:
            text = text.replace(char, stand_in)
        return text

    def reveal(self, text: str) -> str:
        for char, stand_in in reversed(self._pairs):
            text = text.replace(stand_in, char)
        return text

    def hide_in(self, value: Any) -> Any:
        """A copy of a JSON value, with its strings and keys hidden."""
        if isinstance(value, str):
            # Templates look up words such as `properties` and `string`, and a marker may begin with a letter.
            is_word = value.isidentifier() and not self._markers.search(value)
            return value if is_word else self.hide(well_formed(value))
        if isinstance(value, dict):
            return {self.hide_in(key): self.hide_in(item) for key, item in value.items()}
        return list(map(self.hide_in, value)) if isinstance(value, list) else value

    def as_spelled_in(self, text: Any, sought: Any) -> Any:
        """What to look for in `text` so that a template finds `sought` there, also where it is hidden."""
        if isinstance(sought, tuple):
            return tuple(self.as_spelled_in(text, item) for item in sought)
        if isinstance(text, str) and isinstance(sought, str):
            hidden = self.hide(sought)
            return hidden if hidden != sought and hidden in text else sought
        return sought
