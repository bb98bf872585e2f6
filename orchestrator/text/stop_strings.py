"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Passes text on up to the stop string that is completed first, however the text is split."""

    def __init__(self, stops: Sequence[str], *, keep: bool = False) -> None:
        """With `keep`, the stop string itself is passed on too."""
        self._keep = keep
        self._stops = stops
        self._initials = frozenset(stop[0] for stop in stops)
        self._longest = max(map(len, stops), default=0)
        self._held = ""
        self.found: str | None = None

    def feed(self, text: str, *, may_stop: bool = True) -> str:
        """The text that is now known to come before any stop string.

        Without `may_stop`, a stop string that ends in this piece does not count.
        """
        seen, text = len(self._held), self._held + text
        if self._initials.isdisjoint(text):
            return text
        matches = [
            (at + len(stop), at, stop)
            for stop in self._stops
            if may_stop and (at := text.find(stop, max(0, seen - len(stop) + 1))) >= 0
        ]
        if matches:
            end, start, self.found = min(matches)
            self._held = text[end:]
            return text[: end if self._keep else start]
        start = self._start_of_partial(text)
        self._held = text[start:]
        return text[:start]

    def flush(self) -> str:
        """Give up the text held back: what might have begun a stop string, or what followed the one found."""
        held, self._held = self._held, ""
        return held

    def _start_of_partial(self, text: str) -> int:
        for start in range(max(0, len(text) - self._longest + 1), len(text)):
            if text[start] in self._initials:
                tail = text[start:]
                if any(stop.startswith(tail) for stop in self._stops):
                    return start
        return len(text)
