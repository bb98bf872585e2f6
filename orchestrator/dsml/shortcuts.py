"""Remembers what short chunks did in the middle of a text, so that most tokens cost one look-up.

A model's tokens come from a fixed vocabulary. Within prose or a string, what one does depends only on the
`Place`, never on the request, so all parsers share the tables. Only the parser's own steps fill them.
"""

from orchestrator.events import CallArguments, Content, Reasoning

MAX_CHUNK = 20
MAX_STEPS = 50_000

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
        """There are few places, since both of their texts are starts of markup."""
        return self._tables.setdefault(place, {})

    def learn(self, table: Table, chunk: str, step: Step) -> None:
        if len(chunk) <= MAX_CHUNK:
            table[chunk] = step
            self._steps += 1
            if self._steps > MAX_STEPS:
                self.forget()

    def forget(self) -> None:
        self._steps = 0
        for table in list(self._tables.values()):
            table.clear()


SHORTCUTS = Shortcuts()
