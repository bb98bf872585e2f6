"""Sampling, on logits that the tests choose."""

from collections import Counter

import pytest
import torch

from workers.api.request import Request, Sampling
from workers.engines.base.sampler import Sampler, sample

PROBABILITIES = torch.tensor([0.15, 0.5, 0.05, 0.3])


def sampler(prompt=(0,), generated=(), **settings):
    return Sampler(Request("r", prompt, 10**6, Sampling(**settings), generated=generated))


def draw(logits, sampler):
    return sample(torch.as_tensor(logits)[None].clone(), [sampler])[0]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, PROBABILITIES.tolist()),
        ({"temperature": 0.5}, (PROBABILITIES**2 / (PROBABILITIES**2).sum()).tolist()),
        ({"top_k": 2}, [0, 0.625, 0, 0.375]),
        ({"top_k": 99}, PROBABILITIES.tolist()),
        ({"top_p": 0.81}, [0.158, 0.526, 0, 0.316]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
        ({"min_p": 0.25}, [0.158, 0.526, 0, 0.316]),
        ({"min_p": 0.25, "temperature": 0.5}, [0, 0.735, 0, 0.265]),
        ({"min_p": 0.5, "top_p": 0.6}, [0, 1, 0, 0]),
        ({"top_p": 0.0}, [0, 1, 0, 0]),
        ({"temperature": 1e-300}, [0, 1, 0, 0]),
        ({"logit_bias": {1: -100.0}}, [0.3, 0, 0.1, 0.6]),
    ],
)
def test_draws_follow_the_distribution(settings, expected):
    one, draws = sampler(**settings), 800
    counts = Counter(draw(PROBABILITIES.log(), one).token for _ in range(draws))
    assert [counts[token] / draws for token in range(4)] == pytest.approx(expected, abs=0.05)
    assert set(counts) == {token for token, share in enumerate(expected) if share}


@pytest.mark.parametrize("top_k", [0, 1, 40, 10**6])
@pytest.mark.parametrize("top_p", [0.0, 0.5, 0.95, 1 - 1e-9, 1.0])
def test_ranking_only_the_best_draws_what_a_whole_sort_does(monkeypatch, top_k, top_p):
    torch.manual_seed(0)
    rows = torch.cat([(torch.randn(10, 2000) * spread).round(decimals=1) for spread in (0, 1, 5, 50)])

    def tokens():
        return [draw(row, sampler(top_k=top_k, top_p=top_p, seed=n)).token for n, row in enumerate(rows)]

    found = tokens()
    monkeypatch.setattr(
        "workers.engines.base.sampler._rank_best", lambda odds, _: odds.sort(descending=True).values
    )
    assert found == tokens()


def test_seeds_differ():
    flat = torch.zeros(10000)
    assert len({draw(flat, sampler(seed=seed)).token for seed in (0, 1, 2**32, 2**64 - 1)}) == 4


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"presence_penalty": 0.5}, [2, 1.5, -2.5, 2]),
        ({"frequency_penalty": 0.5}, [2, 1, -2.5, 2]),
        ({"repetition_penalty": 2.0}, [1, 1, -4, 2]),
    ],
)
def test_penalties_count_the_answer_and_only_repetition_the_prompt(settings, expected):
    logits = torch.tensor([2.0, 2.0, -2.0, 2.0])
    sampler(prompt=[0], generated=[1, 1, 2], **settings).adjust(logits)
    assert logits.tolist() == expected


def test_a_penalty_grows_with_each_token_drawn():
    one = sampler(temperature=0, frequency_penalty=1.0)
    assert [draw([0.0, 2.5], one).token for _ in range(5)] == [1, 1, 1, 0, 1]


def test_logprobs_are_the_models_own():
    output = draw(PROBABILITIES.log() + 7, sampler(temperature=0.1, logit_bias={2: 100.0}, logprobs=2))
    assert (output.token, output.logprob) == (2, pytest.approx(PROBABILITIES[2].log().item()))
    assert [token for token, _ in output.top_logprobs] == [1, 3]
