"""A worker with a drafter at its limits: of blocks, of a step's tokens and of the context."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest
import pytest_asyncio

from tests.support.engines import random_tokens, request
from tests.support.tiny_drafters import write_drafters
from tests.support.vllm_workers import BLOCK, needs_vllm, worker_config, worker_here
from workers.api.request import Finish

pytestmark = [
    needs_vllm,
    pytest.mark.full,
    pytest.mark.asyncio(loop_scope="module"),
    pytest.mark.timeout(600),
]

BLOCKS, SEQUENCES = 8, 6
LIMITS = {
    "num_gpu_blocks_override": BLOCKS + 1,
    "max_model_len": BLOCKS * BLOCK,
    "max_num_seqs": SEQUENCES,
    # Too few for three requests with all of their drafts.
    "max_num_batched_tokens": 2 * SEQUENCES,
}
MANY = [request(random_tokens(3, seed, 40), 8) for seed in range(SEQUENCES)]
GROWING = [request(random_tokens(BLOCK - 4, seed, 40), BLOCK + 12) for seed in range(4)]
LONGEST = request(random_tokens(BLOCKS * BLOCK - 6, vocabulary=40), 20)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def worker(tmp_path_factory):
    model, drafters = write_drafters(tmp_path_factory.mktemp("drafters"))
    async with worker_here(worker_config("decode", model, {"max_model_len": BLOCKS * BLOCK})) as (remote, _):
        answers = await asyncio.gather(*map(remote.ask, asked := [*MANY, *GROWING, LONGEST]))
    plain = {one.id: answer.tokens for one, answer in zip(asked, answers, strict=True)}
    options = LIMITS | {"speculative_config": drafters["eagle"]}
    async with worker_here(worker_config("decode", model, options, transport="grpc")) as (remote, engine):
        yield SimpleNamespace(remote=remote, engine=engine, plain=plain)


async def test_drafts_keep_no_running_request_out_of_a_step(worker, monkeypatch):
    scheduler, left_out, widest = worker.engine._scheduler, [], 0
    schedule = scheduler.schedule

    def watched():
        nonlocal widest
        # One whose last token is in flight needs no further step.
        due = [each for each in scheduler.running if each.num_output_tokens < each.max_tokens - 4]
        step = schedule()
        left_out.extend(each for each in due if each.request_id not in step.num_scheduled_tokens)
        widest = max(widest, len(step.num_scheduled_tokens))
        return step

    monkeypatch.setattr(scheduler, "schedule", watched)
    answers = await asyncio.gather(*map(worker.remote.ask, MANY))
    assert [answer.tokens for answer in answers] == [worker.plain[one.id] for one in MANY]
    assert widest == SEQUENCES
    assert not left_out


async def test_preempted_answers_go_on_unchanged_also_under_a_grammar(worker):
    asked = [*GROWING, replace(GROWING[0], id="grammar", grammar="start: /([ -~]{3}[a-z]){10}/")]
    answers = await asyncio.gather(*map(worker.remote.ask, asked))
    assert await worker.remote.metric("baton_preemptions_total")
    expected = [*(worker.plain[one.id] for one in GROWING), (await worker.remote.ask(asked[-1])).tokens]
    assert [answer.tokens for answer in answers] == expected
    assert await worker.remote.metric("baton_damaged_pages_total") == 0
    assert await worker.remote.idle() == BLOCKS


async def test_a_prompt_that_leaves_no_block_for_drafts_is_computed_and_answered_to_the_contexts_end(worker):
    async with asyncio.timeout(120):
        answer = await worker.remote.ask(LONGEST, worker.remote)
    assert (answer.tokens, answer.finish) == (worker.plain[LONGEST.id], Finish.LENGTH)
    assert await worker.remote.metric("baton_handoffs_total", outcome="busy")
