import math
import random

import pytest

from workers.api.request import NOT_FINITE, Finish, Output
from workers.server.probing.answers import distance
from workers.server.probing.vote import Voter, majority_against


def answer(shift=0.0, best=((1, -1.0), (2, -2.0))):
    return [Output("probe", 42, logprob=-9 + shift, top_logprobs=list(best))]


def voters(*specs):
    """Each is a role's initial, and how far its answer to each probe is shifted."""
    return [Voter(f"{role}{n}", role, list(map(answer, shifts))) for n, (role, *shifts) in enumerate(specs)]


def losers(everyone):
    return [me.id for me in everyone if majority_against(me, [v for v in everyone if v is not me], 0.01)]


@pytest.mark.parametrize(
    ("other", "apart"),
    [
        (answer(), 0),
        (answer(0.5), 0.5),
        (answer(best=((2, -1.0), (1, -2.0))), 1),
        pytest.param(answer(best=((1, -1.0), (3, -2.0))), 0, id="a tie for the last place"),
        (answer(best=((3, -0.5), (1, -1.0))), 1.5),
        (answer(math.nan), math.inf),
        ([Output("probe", None, Finish.ERROR, error=NOT_FINITE)], math.inf),
    ],
)
def test_the_distance_is_the_largest_difference_that_two_answers_prove(other, apart):
    assert distance(answer(), other) == distance(other, answer()) == apart


@pytest.mark.parametrize(
    ("specs", "expected"),
    [
        pytest.param([("d", 1, 1), ("d", 0, 0), ("p", 0, 0)], ["d0"], id="two against one"),
        pytest.param([("d", math.nan, math.nan), ("d", 0, 0), ("d", 0, 0)], ["d0"], id="NaN"),
        pytest.param([("d", 0.005, 0.005), ("d", 0, 0), ("d", 0, 0)], [], id="rounding"),
        pytest.param([("d", 1, 0), ("d", 0, 0), ("d", 0, 0)], [], id="one probe alone"),
        pytest.param([("d", 1, 1), ("d", 0, 0)], [], id="one against one"),
        pytest.param([("d", 1, 1), ("p", 1, 1), ("d", 0, 0), ("p", 0, 0)], [], id="two against two"),
        pytest.param([("d", 1, 1), ("d", 2, 2), ("d", 3, 3)], [], id="no two agree"),
        pytest.param([("d", 1, 1), ("p", 0, 0), ("p", 0, 0)], [], id="the last of its pool"),
        pytest.param([("d", math.nan, math.nan)] * 3, [], id="all NaN"),
    ],
)
def test_only_a_majority_that_agrees_takes_a_worker_out(specs, expected):
    assert losers(voters(*specs)) == expected


def test_no_vote_empties_a_pool():
    chance, votes_lost = random.Random(0), 0
    for _ in range(500):
        shifts = chance.choices([0, 0, 0.008, 0.016, 1, math.nan], k=chance.randint(2, 8))
        everyone = voters(*((chance.choice("pd"), shift, shift) for shift in shifts))
        out = losers(everyone)
        votes_lost += len(out)
        assert {each.role for each in everyone if each.id not in out} == {each.role for each in everyone}
    assert votes_lost > 50
