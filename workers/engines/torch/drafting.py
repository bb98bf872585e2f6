"""Chooses the drafts of a step: those likely enough to be worth their rows. No tensors, clocks or I/O."""

from collections.abc import Iterator, Mapping
from itertools import islice
from math import hypot

from workers.engines.base.sequence import State
from workers.engines.torch.prompt_lookup import PromptLookup
from workers.engines.torch.sequence import PagedSequence

FULL_STEP_TOKENS = 16
"""Drafts fill a step only up to this, so that they never make a long step longer."""
_CHEAP_ROWS = 4
"""Up to about so many rows, a step's time goes to reading the weights. Beyond, it grows with the rows."""
_LEAST_CHANCE = 0.2
"""Even the first rows cost something, with a long context or with experts."""


class Drafter:
    def __init__(self, most: int, max_length: int) -> None:
        """`most` is the most drafted tokens in a step."""
        self.accepted = self.rejected = 0
        self._most, self._max_length = most, max_length
        self._lookups: dict[PagedSequence, PromptLookup] = {}

    def choose(self, ends: Mapping[PagedSequence, int], budget: int) -> dict[PagedSequence, list[int]]:
        """Drafts for a step that computes its sequences up to `ends`, and may take `budget` more tokens."""
        rows = sum(end - sequence.computed for sequence, end in ends.items())
        room = min(self._most, budget, max(FULL_STEP_TOKENS, self._most + 1) - rows)
        if room <= 0:
            return {}
        guesses = [
            (chance, sequence, token)
            for sequence, end in ends.items()
            if sequence.state is State.DECODING and end == len(sequence.prefix) and not sequence.is_probe
            for token, chance in self._guesses(sequence, room)
        ]
        # A sequence's chances never rise and the sort is stable, so its guesses stay in order.
        guesses.sort(key=lambda guess: -guess[0])
        drafts: dict[PagedSequence, list[int]] = {}
        expected = float(rows)
        for chance, sequence, token in guesses[:room]:
            pays = (expected + chance) / hypot(_CHEAP_ROWS, rows + 1) > expected / hypot(_CHEAP_ROWS, rows)
            if chance < _LEAST_CHANCE or not pays:
                break
            drafts.setdefault(sequence, []).append(token)
            expected, rows = expected + chance, rows + 1
        return drafts

    def count(self, drafted: int, accepted: int) -> None:
        self.accepted += accepted
        self.rejected += drafted - accepted

    def forget(self, sequence: PagedSequence) -> None:
        self._lookups.pop(sequence, None)

    def _guesses(self, sequence: PagedSequence, room: int) -> Iterator[tuple[int, float]]:
        assert sequence.request
        longest = min(self._max_length, len(sequence.request.prompt) + sequence.request.max_tokens)
        if (lookup := self._lookups.get(sequence)) is None:
            lookup = self._lookups[sequence] = PromptLookup(sequence.prefix.tokens)
        # The step samples one token more than it has drafts.
        return islice(lookup.guesses(), min(room, longest - len(sequence.prefix) - 1))
