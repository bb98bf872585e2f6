import random
from array import array
from itertools import islice

import pytest

from workers.engines.torch.prompt_lookup import INDEXED_AT_ONCE, PromptLookup


def guessed(lookup, count=4):
    return [token for token, _ in islice(lookup.guesses(), count)]


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([], []),
        ([1, 1], []),
        ([1, 2, 3, 4, 2], []),
        ([1, 2, 3, 4, 5, 6, 1, 2], [3, 4, 5, 6]),
        ([1, 2, 3, 1, 2, 4, 5, 6, 7, 1, 2], [4, 5, 6, 7]),
        ([8, 9, 1, 2, 3, 4, 5, 6, 1, 2, 7, 8, 9, 1, 2], [3, 4, 5, 6]),
        ([5, 2**32 - 1, 0, 2**32 - 1, 0], [2**32 - 1, 0, 2**32 - 1, 0]),
    ],
    ids=["empty", "short", "one token", "a copy", "the latest", "the longest", "a loop"],
)
def test_the_guess_is_what_followed_the_best_match(tokens, expected):
    assert guessed(PromptLookup(array("I", tokens))) == expected


def test_a_copy_is_found_again_after_an_edit_also_in_the_answer():
    lookup = PromptLookup(tokens := array("I", range(100)))
    for more, expected in [([10, 11], 12), ([12, 13], 14), ([500, 501, 502], None), ([20, 21], 22)]:
        tokens.extend(more)
        assert guessed(lookup, 1) == [expected] * (expected is not None)
    tokens.extend([500, 501])
    assert guessed(lookup, 1) == [502]


def test_the_chance_falls_with_misses_and_comes_back_with_hits():
    lookup, fresh = PromptLookup(tokens := array("I", range(1000))), iter(range(1000, 9000))

    def chance_after(copied, starts):
        for start in starts:
            tokens.extend([start, start + 1])
            _, chance = next(lookup.guesses())
            tokens.extend([*range(start + 2, start + copied), next(fresh)])
            guessed(lookup)
        return chance

    assert chance_after(2, range(0, 200, 10)) < 0.1
    assert chance_after(5, range(200, 400, 10)) > 0.7


class Watched(array):
    read = 0

    def __getitem__(self, where):
        found = super().__getitem__(where)
        self.read += len(found) if isinstance(where, slice) else 1
        return found


def test_a_long_prompt_is_indexed_over_several_steps_and_then_costs_nothing():
    rng = random.Random(0)
    lookup, reads = PromptLookup(tokens := Watched("I", rng.choices(range(50_000), k=100_000))), []
    for _ in range(30):
        tokens.append(rng.randrange(50_000))
        tokens.read = 0
        guessed(lookup)
        reads.append(tokens.read)
    assert max(reads) < INDEXED_AT_ONCE + 100 and max(reads[15:]) < 100
    # A later n-gram may have taken an early one's place in the index, so a copy may be found a token late.
    for token in tokens[50:60]:
        tokens.append(token)
        found = guessed(lookup)
    assert found == tokens[60:64].tolist()
