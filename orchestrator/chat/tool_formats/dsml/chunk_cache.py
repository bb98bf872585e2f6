"""Remembers what short chunks did in the middle of a text, so that most tokens cost one look-up.

A model's tokens come from a fixed vocabulary. Within prose or a string, what one does depends only on the
`Position`, never on the request, so all parsers share the tables. Only the parser's own reading fills them.
"""

from orchestrator.chat.events import CallArguments, Content, Reasoning

MAX_CHUNK = 20
MAX_EFFECTS = 50_000
MAX_POSITIONS = 5_000
"""Ordinary text reaches few, but indentation and near-markup can spell millions."""

TextEvent = Reasoning | Content | CallArguments

Position = tuple[type[TextEvent], str, str, str]
"""The kind of text, the marker that ends it if it is a raw value, the held text, and the end of sent text."""

Effect = tuple[TextEvent | None, "Effects", str, str]
"""A chunk's event, which nobody may alter; then the next table, held text and end of sent text."""

Effects = dict[str, Effect]
"""One position's table."""


class ChunkCache:
    def __init__(self) -> None:
        self._tables: dict[Position, Effects] = {}
        self._count = 0

    def at(self, position: Position) -> Effects:
        if (table := self._tables.get(position)) is None:
            if len(self._tables) >= MAX_POSITIONS:
                self.clear()
            table = self._tables[position] = {}
        return table

    def add(self, table: Effects, chunk: str, effect: Effect) -> None:
        if len(chunk) <= MAX_CHUNK:
            table[chunk] = effect
            self._count += 1
            if self._count > MAX_EFFECTS:
                self.clear()

    def clear(self) -> None:
        tables, self._tables, self._count = self._tables, {}, 0
        for table in list(tables.values()):
            table.clear()  # A parser that still holds it would keep all the others alive.


CHUNK_CACHE = ChunkCache()
