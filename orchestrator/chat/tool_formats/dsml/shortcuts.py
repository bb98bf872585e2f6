"""Remembers what short chunks did in the middle of a text, so that most tokens cost one look-up.

A model's tokens come from a fixed vocabulary. Within prose or a string, what one does depends only on the
`Place`, never on the request, so all parsers share the tables. Only the parser's own steps fill them.
"""

from orchestrator.chat.events import CallArguments, Content, Reasoning

MAX_CHUNK = 20
MAX_STEPS = 50_000
MAX_PLACES = 5_000
"""Ordinary text reaches few, but indentation and near-markup can spell millions."""

Place = tuple[str, str, str]
"""The kind of text, what is held back, and the end of what was sent."""

Text = Reasoning | Content | CallArguments

Step = tuple[Text | None, "Table", str, str]
"""A chunk's event, which nobody may alter; then the next table, held text and end of sent text."""

Table = dict[str, Step]


class Shortcuts:
    def __init__(self) -> None:
        self._tables: dict[Place, Table] = {}
        self._steps = 0

    def table(self, place: Place) -> Table:
        if place not in self._tables:
            if len(self._tables) >= MAX_PLACES:
                self.forget()
            self._tables[place] = {}
        return self._tables[place]

    def learn(self, table: Table, chunk: str, step: Step) -> None:
        if len(chunk) <= MAX_CHUNK:
            table[chunk] = step
            self._steps += 1
            if self._steps > MAX_STEPS:
                self.forget()

    def forget(self) -> None:
        tables, self._tables, self._steps = self._tables, {}, 0
        for table in list(tables.values()):
            table.clear()  # A parser that still holds it would keep all the others alive.


SHORTCUTS = Shortcuts()
