"""Guesses how a sequence goes on: as it did after the last place where it had the same last tokens."""

from array import array
from collections.abc import Iterator

import numpy as np

INDEXED_AT_ONCE = 8192
"""Tokens in a step. A longer prompt takes several steps to index, and gets no drafts until then."""

_NGRAMS = (8, 4, 2)
_FACTORS = np.array([pow(0x9E3779B97F4A7C15, n + 1, 2**64) for n in range(max(_NGRAMS))], dtype=np.uint64)
_ANSWER_TOKENS = 4096
"""Room in the index. Beyond it, new n-grams displace old ones more often."""

_FIRST_CHANCES = (0.3, 0.55, 0.75, 0.93)
"""That a match of 2-3, 4-7, 8-15 or more tokens goes on for one more, until the sequence shows its own."""
_LONG_MATCH = 2 ** len(_FIRST_CHANCES)
_LEARNING_RATE = 1 / 16


def _grade(matched: int) -> int:
    return min(matched, _LONG_MATCH).bit_length() - 2


class PromptLookup:
    """Follows one sequence's tokens, the answer's included, as they are appended.

    It scores its guess of each token whether or not that was drafted, so it learns for free when drafts
    would miss, and when they would hit again.
    """

    def __init__(self, tokens: "array[int]") -> None:
        self._tokens = tokens
        self._bits = (len(tokens) + _ANSWER_TOKENS).bit_length()
        self._ends = np.zeros((len(_NGRAMS), 2**self._bits), dtype=np.int32)
        """For each size of n-gram, by its hash: where the latest one ended. Collisions are found on use."""
        self._indexed = 0
        self._seen = len(tokens)
        self._source = 0
        """The place from which the sequence seems to copy its next token; 0 if there is none."""
        self._matched = 0
        self._chances = list(_FIRST_CHANCES)

    def guesses(self) -> Iterator[tuple[int, float]]:
        """The next tokens, each with the chance that it and all before it are right. None, or endless."""
        self._follow()
        if not self._source:
            self._look_up()
        chance, period, ahead = 1.0, len(self._tokens) - self._source, 0
        while self._source:
            chance *= self._chances[_grade(self._matched + ahead)]
            yield self._tokens[self._source + ahead % period], chance
            ahead += 1

    def _follow(self) -> None:
        tokens, chances = self._tokens, self._chances
        if len(tokens) - self._seen > 4 * _LONG_MATCH:
            self._source = 0  # The batch was full for a while. A new look-up costs less.
        while self._source and self._seen < len(tokens):
            right, grade = tokens[self._source] == tokens[self._seen], _grade(self._matched)
            chances[grade] += (right - chances[grade]) * _LEARNING_RATE
            self._source = self._source + 1 if right else 0
            self._matched += 1
            self._seen += 1
        self._seen = len(tokens)

    def _look_up(self) -> None:
        """Index more of the tokens. Once all are, find the longest n-gram that has come before."""
        length, longest = len(self._tokens), max(_NGRAMS)
        stop = min(length, self._indexed + INDEXED_AT_ONCE)
        first = max(0, self._indexed - longest)
        tokens = np.array(self._tokens[first:stop], dtype=np.uint64)
        self._indexed = stop
        for size, ends in zip(_NGRAMS, self._ends, strict=True):
            if size < len(tokens):
                slots = (np.correlate(tokens, _FACTORS[:size]) >> np.uint64(64 - self._bits)).view(np.int64)
                # The last n-gram is what we look for, so it enters the index next time.
                ends[slots[:-1]] = np.arange(first + size, stop)
                if stop == length and not self._source:
                    end = int(ends[slots[-1]])
                    if (matched := self._match(end)) >= size:
                        self._source, self._matched = end, matched

    def _match(self, end: int) -> int:
        """How many tokens before `end` equal the last ones, as far as that matters."""
        tokens, most = self._tokens, min(end, _LONG_MATCH)
        return next((n for n in range(most) if tokens[end - 1 - n] != tokens[-1 - n]), most)
