"""Speculative decoding through a handoff, beside a worker that does not speculate and a single vLLM.

The sink is in this process. In the quick case it is its own source, which saves the start of a second one.
"""

import asyncio
import contextlib
import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest
import pytest_asyncio
from xxhash import xxh3_64_intdigest

from tests.support.engines import random_tokens, request
from tests.support.single_vllm import single_vllm
from tests.support.tiny_drafters import write_drafters
from tests.support.vllm_workers import BLOCK, needs_vllm, worker_config, worker_here, worker_process
from workers.api.request import Finish, Sampling, ThinkingBudget
from workers.server.probing.answers import distance, probe
from workers.server.probing.rounding import Rounding

pytestmark = [needs_vllm, pytest.mark.asyncio(loop_scope="module"), pytest.mark.timeout(600)]

METHODS = ("ngram", "draft_model", "eagle")
GREEDY = [request(random_tokens(length, vocabulary=40), 24) for length in (9, 32, 33, 34, 65, 200)]
_PROMPT = random_tokens(45, vocabulary=40)
_SAMPLED = Sampling(temperature=0.8, top_k=20, seed=7, logprobs=2)
VARIED = {
    "best logprobs": request(_PROMPT, 12, Sampling(temperature=0, logprobs=3)),
    "seeded": request(_PROMPT, 12, _SAMPLED),
    "penalties": request(_PROMPT, 12, Sampling(temperature=0, frequency_penalty=2, logprobs=0)),
    "bias": request(_PROMPT, 12, Sampling(temperature=0, logit_bias={50: 4.0, 51: 4.0}, logprobs=0)),
    "min_p": request(_PROMPT, 12, replace(_SAMPLED, top_k=0, min_p=0.3)),
    # It leaves one token to draw from.
    "unseeded": request(_PROMPT, 12, Sampling(2.0, min_p=1.0, unseeded=True, logprobs=0)),
    "grammar": request(_PROMPT, 24, grammar=r"start: /([a-z]{2}[A-Z0-9]){5}\./"),
    "wide grammar": request(_PROMPT, 24, grammar=r"start: /([ -~]{3}[a-z]){5}/"),
    "min_tokens": request(_PROMPT, 24, min_tokens=10, stop_tokens=range(3, 200)),
    "thinking budget": request(_PROMPT, 12, thinking_budget=ThinkingBudget(5, "", "</t>", [50, 51, 52])),
    "scored prompt": request(_PROMPT, 12, prompt_logprobs=1),
    "long": request(random_tokens(20, vocabulary=40), 3 * BLOCK),
}
_salts = (b"%d" % n for n in itertools.count())


def fresh(asked, **fields):
    """Nothing of it is cached."""
    return replace(asked, salt=next(_salts), **fields)


def assert_same(answer, expected):
    assert answer.tokens == expected.tokens
    assert answer.finish == expected.finish
    if scores := expected.outputs[0].prompt_scores:
        assert list(answer.outputs[0].prompt_scores.logprobs) == pytest.approx(
            list(scores.logprobs), abs=1e-3
        )
    assert answer.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
    for ours, theirs in zip(answer.outputs, expected.outputs, strict=True):
        assert dict(ours.top_logprobs) == pytest.approx(dict(theirs.top_logprobs), abs=1e-3)


def keep_kernel_overrides():
    """Each start scans all modules to set them again, and fails on numba's, which n-grams bring in."""
    from vllm.platforms.cpu import CpuPlatform

    CpuPlatform.register_triton_kernel_overrides = staticmethod(lambda: None)


async def plain_answers(model):
    """Those of a worker without a drafter."""
    asked = [*GREEDY, *VARIED.values(), probe(0, 512)]
    async with worker_here(worker_config("decode", model)) as (remote, _):
        answers = await asyncio.gather(*(remote.ask(fresh(one)) for one in asked))
        status = await remote.client.status()
    by_id = {one.id: answer for one, answer in zip(asked, answers, strict=True)}
    return SimpleNamespace(answers=by_id, status=status)


@pytest_asyncio.fixture(
    scope="module",
    loop_scope="module",
    params=[
        pytest.param(("eagle", False), id="alone"),
        *(pytest.param((method, True), id=method, marks=pytest.mark.full) for method in METHODS),
    ],
)
async def pair(request, tmp_path_factory):
    method, apart = request.param
    model, drafters = write_drafters(tmp_path_factory.mktemp(method), repetitive=method == "ngram")
    options = {"speculative_config": drafters[method]}
    transport = "auto" if apart else "grpc"
    async with contextlib.AsyncExitStack() as stack:
        if apart:
            # A drafter without a cache needs nothing of its source.
            source = worker_config("prefill", model, {} if method == "ngram" else options)
            ready = await stack.enter_async_context(worker_process(source))
        config = worker_config("decode", model, options, silence_seconds=60, transport=transport)
        plain = await plain_answers(model)
        if method == "ngram":
            keep_kernel_overrides()
        single = await asyncio.to_thread(single_vllm, config.engine, GREEDY)
        sink, engine = await stack.enter_async_context(worker_here(config))
        source = await ready() if apart else sink
        yield SimpleNamespace(
            method=method, sink=sink, source=source, engine=engine, single=single, plain=plain
        )


@pytest.fixture
def plain(pair):
    return pair.plain


@pytest.fixture(autouse=True)
def no_handoff_fails(caplog):
    """The sink would compute the prompt, and give the same answer."""
    yield
    assert not [each for each in caplog.get_records("call") if "handoff from" in each.getMessage()]


@contextlib.asynccontextmanager
async def counting(worker):
    """Afterwards, what it gives has the drafts that were accepted and rejected, and the handoffs."""

    async def read():
        return {
            "accepted": await worker.metric("baton_drafted_tokens_total", outcome="accepted"),
            "rejected": await worker.metric("baton_drafted_tokens_total", outcome="rejected"),
            "handoffs": await worker.metric("baton_handoffs_total", outcome="committed"),
        }

    counts, before = SimpleNamespace(), await read()
    yield counts
    await worker.idle()
    vars(counts).update({name: value - before[name] for name, value in (await read()).items()})


def caches_of(pair):
    layers = pair.engine._executor._core.vllm_config.compilation_config.static_forward_context
    return {name: layer.kv_cache for name, layer in layers.items()}


async def accepted_share(pair, plain):
    async with counting(pair.sink) as counts:
        answers = [await pair.sink.ask(fresh(one), pair.source) for one in GREEDY]
    assert counts.handoffs == len(GREEDY)
    for one, answer in zip(GREEDY, answers, strict=True):
        assert_same(answer, plain.answers[one.id])
    return counts.accepted / (counts.accepted + counts.rejected)


async def test_a_handoff_gives_the_plain_tokens_and_accepts_as_many_drafts_as_a_single_vllm(pair, plain):
    share = await accepted_share(pair, plain)
    print(f"{pair.method}: {share:.1%} of the drafts accepted, and {pair.single.share:.1%} by a single vLLM")
    assert pair.single.tokens == [plain.answers[one.id].tokens for one in GREEDY]
    assert 0.1 < pair.single.share < 0.9
    assert share == pytest.approx(pair.single.share, abs=0.02)


async def test_without_the_drafters_pages_far_fewer_are_accepted(pair, plain, monkeypatch):
    if pair.method == "ngram":
        pytest.skip("it has no pages")
    caches = [cache for name, cache in caches_of(pair).items() if "draft" in name or ".layers.2." in name]
    add = pair.engine.add

    def drop_then_add(asked, committed):
        (table,) = committed.reservation.empty.values()
        for cache in caches:
            cache[list(table.values())] = 0
        add(asked, committed)

    monkeypatch.setattr(pair.engine, "add", drop_then_add)
    share = await accepted_share(pair, plain)
    print(f"{pair.method}: {share:.1%} of the drafts accepted without the drafter's pages")
    assert share < pair.single.share - 0.1


async def test_the_pages_of_a_handoff_are_those_of_a_worker_that_computes_the_prompt(pair):
    """The first block ends with the handoff, so EAGLE's last entry in it is made from the token after."""
    asked, blocks = request(random_tokens(pair.engine.layout.resume_tokens + 1), 1), []
    manager = pair.engine._scheduler.kv_cache_manager
    for sources in ([pair.source], []):
        # The sink's own copy: that of a handoff, or else the one that it has just cached.
        await pair.sink.ask(one := fresh(asked), *sources)
        native = pair.engine._translator.request("lookup", one)
        pages = [block.block_id for block in manager.block_pool.get_cached_block(native.block_hashes[0], [0])]
        blocks.append([cache[pages].clone() for cache in caches_of(pair).values()])
    for handed, computed in zip(*blocks, strict=True):
        assert handed.allclose(computed, atol=1e-3)


async def test_a_steps_fence_follows_all_of_its_writes(pair, monkeypatch):
    from workers.engines.vllm.rank import Rank

    record, seen = Rank.record, []

    def contents():
        return [xxh3_64_intdigest(cache.contiguous().numpy()) for cache in caches_of(pair).values()]

    await pair.sink.idle()
    before = contents()
    monkeypatch.setattr(Rank, "record", lambda rank, step: (seen.append(contents()), record(rank, step)))
    await pair.sink.ask(fresh(request(_PROMPT, 1)))
    await pair.sink.idle()
    assert next(each for each in seen if each != before) == contents()


async def test_grammars_logprobs_and_sampling_give_the_plain_answers_in_one_batch(pair, plain):
    async with counting(pair.sink) as counts:
        answers = await asyncio.gather(*(pair.sink.ask(fresh(one), pair.source) for one in VARIED.values()))
    for one, answer in zip(VARIED.values(), answers, strict=True):
        assert_same(answer, plain.answers[one.id])
    assert counts.accepted


async def test_drafts_are_accepted_under_a_grammar(pair, plain):
    # A text that repeats, for the sake of n-grams.
    asked = request(_PROMPT, 30, grammar='start: "abcabcabcabcabcabcabc"')
    async with counting(pair.sink) as counts:
        assert (await pair.sink.ask(fresh(asked), pair.source)).finish is Finish.STOP
        await pair.sink.ask(fresh(VARIED["wide grammar"]), pair.source)
    assert counts.accepted


async def test_an_answer_ends_at_a_stop_token_or_its_length_anywhere_in_a_step(pair, plain):
    tokens = plain.answers[(asked := GREEDY[5]).id].tokens[:8]
    by_length = [fresh(asked, id=f"length {n}", max_tokens=n) for n in range(1, 9)]
    by_token = [fresh(asked, id=f"stop {token}", stop_tokens=[token]) for token in dict.fromkeys(tokens)]
    answers = await asyncio.gather(*(pair.sink.ask(one, pair.source) for one in by_length + by_token))
    expected = [(tokens[: one.max_tokens], Finish.LENGTH) for one in by_length]
    expected += [(tokens[: tokens.index(*one.stop_tokens) + 1], Finish.STOP) for one in by_token]
    assert [(answer.tokens, answer.finish) for answer in answers] == expected


@pytest.mark.parametrize("name", ["seeded", "grammar"])
async def test_an_answer_resumes(pair, plain, name):
    expected = plain.answers[VARIED[name].id].tokens
    answer = await pair.sink.ask(fresh(VARIED[name], generated=expected[:5]), pair.source)
    assert answer.tokens == expected[5:]


async def test_an_answer_moves(pair, plain):
    asked = fresh(VARIED["long"])
    async with pair.sink.stopped(asked, after=BLOCK) as first:
        rest = replace(asked, id="moved", generated=first.tokens, moved=True)
        second = await pair.source.ask(rest, pair.sink)
    assert first.tokens + second.tokens == plain.answers[asked.id].tokens


async def test_each_cached_block_of_an_answer_is_sealed_and_serves_the_next_turn(pair, plain, caplog):
    asked = fresh(VARIED["long"])
    tokens = (await pair.sink.ask(asked, pair.source)).tokens
    damaged = await pair.sink.metric("baton_damaged_pages_total")
    answer = await pair.sink.ask(replace(asked, prompt=[*asked.prompt, *tokens[:-6]], max_tokens=6))
    assert answer.tokens == tokens[-6:]
    assert answer.cached_tokens >= 2 * BLOCK
    assert await pair.sink.metric("baton_damaged_pages_total") == damaged
    assert "had no digest" not in caplog.text


async def test_a_block_that_accepted_drafts_fill_is_sealed(pair):
    asked = [fresh(request(random_tokens(BLOCK - short, vocabulary=40), 14)) for short in range(2, 10)]
    await asyncio.gather(*map(pair.sink.ask, asked))
    await pair.sink.idle()
    blocks = pair.engine._scheduler.kv_cache_manager.block_pool.blocks
    cached = [block.block_id for block in blocks if block.block_hash is not None]
    assert len(cached) >= len(asked)
    assert pair.engine.seals.add(pair.engine.layout.planes[0].name, cached) == 0


async def test_a_probe_gets_the_plain_answer_and_counts_no_drafts(pair, plain):
    asked = probe(0, 512)
    async with counting(pair.sink) as counts:
        answer = await pair.sink.ask(asked, pair.source)
    assert distance(answer.outputs, plain.answers[asked.id].outputs) < Rounding.SMALL.tolerance
    assert counts.accepted == counts.rejected == 0


async def test_only_a_drafter_with_a_cache_changes_the_fingerprint_of_pages_and_none_that_of_answers(
    pair, plain
):
    status = await pair.sink.client.status()
    assert (status.fingerprint == plain.status.fingerprint) == (pair.method == "ngram")
    assert status.answer_fingerprint == plain.status.answer_fingerprint != ""
