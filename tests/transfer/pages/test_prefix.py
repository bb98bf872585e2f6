"""A prefix's hash depends on its salt and tokens, and on nothing after it."""

import pytest

from transfer.pages.prefix import Prefix

LENGTHS = [0, 1, 255, 256, 257, 512, 600]


def test_a_growing_sequence_keeps_its_hashes():
    growing, hashes = Prefix([]), []
    for length in LENGTHS:
        growing.tokens.extend(range(len(growing), length))
        hashes.append(growing.hash(length))
    assert hashes == list(map(Prefix(range(700)).hash, LENGTHS))
    assert len(set(hashes)) == len(LENGTHS)


@pytest.mark.parametrize("other", [Prefix(range(700), b"salt"), Prefix([9, *range(1, 700)])])
def test_the_salt_and_the_first_token_reach_every_later_hash(other):
    assert all(other.hash(length) != Prefix(range(700)).hash(length) for length in LENGTHS[1:])


def test_there_is_no_hash_past_the_end():
    with pytest.raises(IndexError):
        Prefix([1]).hash(2)
