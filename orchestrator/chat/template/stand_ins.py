"""Keeps users' text apart from a template's own while the template runs."""

import re
from collections.abc import Collection
from typing import Any, Self

from orchestrator.chat.think import THINK_OPEN
from orchestrator.text.tokenizing import well_formed

# Signs of SignWriting: printable, so that `repr` keeps them, but neither letters nor blanks.
_FIRST_STAND_IN = 0x1D800
# For text that holds those very signs. Well-formed text holds no surrogates.
_FIRST_SURROGATE = 0xD800


class StandIns:
    """Replaces each character that can begin a marker, one for one.

    So no marker can begin in a user's text, whatever the template cuts out of it or puts next to it.
    """

    def __init__(self, names: Collection[str], markers: re.Pattern[str]) -> None:
        """`markers` matches any of `names`."""
        self._markers = markers
        self._tag_names = {_tag_name(name[1:]) for name in names if name[0] == "<"}
        initials = {name[0] for name in (*names, THINK_OPEN) if not name[0].isspace()}
        self._pairs = [
            pair
            for rank, initial in enumerate(sorted(initials))
            for pair in (
                (chr(_FIRST_STAND_IN + rank), chr(_FIRST_SURROGATE + rank)),
                (initial, chr(_FIRST_STAND_IN + rank)),
            )
        ]
        self._fence = chr(_FIRST_STAND_IN + len(initials))
        """Stands for nothing."""
        self._pairs.append((self._fence, chr(_FIRST_SURROGATE + len(initials))))

    def hide(self, text: str) -> str:
        for char, stand_in in self._pairs:
            text = text.replace(char, stand_in)
        return text

    def reveal(self, text: str) -> str:
        text = text.replace(self._fence, "")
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
            return {self._hide_key(key): self.hide_in(item) for key, item in value.items()}
        return list(map(self.hide_in, value)) if isinstance(value, list) else value

    def _hide_key(self, key: str) -> str:
        """Some templates write a key as a tag, so the template's own `<` would begin the marker."""
        hidden: str = self.hide_in(key)
        return _FencedKey(self._fence, hidden) if _tag_name(key) in self._tag_names else hidden

    def as_spelled_in(self, text: Any, sought: Any) -> Any:
        """What to look for in `text` so that a template finds `sought` there, also where it is hidden."""
        if isinstance(sought, tuple):
            return tuple(self.as_spelled_in(text, item) for item in sought)
        if isinstance(text, str) and isinstance(sought, str):
            hidden = self.hide(sought)
            return hidden if hidden != sought and hidden in text else sought
        return sought


class _FencedKey(str):
    """Is written after a fence, but equals the bare key, so that a template can still look it up."""

    _key: str

    def __new__(cls, fence: str, key: str) -> Self:
        fenced = super().__new__(cls, fence + key)
        fenced._key = key
        return fenced

    def __eq__(self, other: object) -> bool:
        return other == self._key

    def __ne__(self, other: object) -> bool:
        return other != self._key

    def __hash__(self) -> int:
        return hash(self._key)


def _tag_name(text: str) -> str:
    return text.removeprefix("/").partition(">")[0]
