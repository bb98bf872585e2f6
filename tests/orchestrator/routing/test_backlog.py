"""Real workers under a backlog: one that joins takes its part, and a shared prefix is moved once."""

import asyncio
import random

import pytest

from tests.support.deepseek import write_variant
from tests.support.pools import metric, pools, read
from tests.support.waiting import until
from workers.api.request import Request, Sampling

GREEDY = Sampling(temperature=0)
WORK = {"decode": "baton_generated_tokens_total", "prefill": "baton_prompt_tokens_total"}
SHAPES = {"decode": (20, 12), "prefill": (200, 1)}


def text(seed, length):
    return random.Random(seed).choices(range(3, 200), k=length)


@pytest.fixture(scope="module")
def whole_v4(tmp_path_factory):
    return write_variant("v4", tmp_path_factory.mktemp("whole"))


@pytest.mark.parametrize("role", WORK)
@pytest.mark.parametrize(
    ("kind", "routers", "count"),
    [
        ("llama", 2, 60),
        *(pytest.param("whole_v4", routers, 100, marks=pytest.mark.full) for routers in (1, 2)),
    ],
)
async def test_a_worker_that_joins_does_its_part_of_the_backlog(request, kind, routers, count, role):
    model, (prompt, answer) = request.getfixturevalue(kind), SHAPES[role]
    async with pools(model, max_sequences=4, chunk_tokens=64, cache_tokens=8192) as cluster:
        for _ in range(routers - 1):
            cluster.new_router()
        workers = {each: await cluster.add(each) for each in WORK}
        new = await cluster.start_worker(role)
        streams = [
            cluster.routers[n % routers].generate([Request(str(n), text(n, prompt), answer, GREEDY)])[0]
            for n in range(count)
        ]
        await until(lambda: metric(workers["decode"], WORK["decode"]))
        cluster.workers.append(new)
        await cluster.announce()
        before = metric(workers[role], WORK[role])
        answers = await asyncio.gather(*map(read, streams))
        assert {len(each.tokens) for each in answers} == {answer}
        done, left = metric(new, WORK[role]), metric(workers[role], WORK[role]) - before
        print(f"the new {role} worker did {done / (done + left):.0%}")
        assert done >= 0.35 * (done + left)


@pytest.mark.parametrize("own_tokens", [0, 8], ids=["choices", "subagents"])
@pytest.mark.parametrize("kind", ["llama", pytest.param("whole_v4", marks=pytest.mark.full)])
async def test_sixteen_requests_on_one_cold_prefix_move_it_once(request, kind, own_tokens):
    model = request.getfixturevalue(kind)
    length = 490 if kind == "llama" else 2100
    async with pools(model, prefill=2, decode=2, min_handoff_tokens=128, cache_tokens=65536) as cluster:

        async def moved(count, salt):
            """The bytes moved, the tokens computed, and the answers."""
            names = "baton_transfer_bytes_total", WORK["prefill"]
            before = [sum(metric(worker, name) for worker in cluster.workers) for name in names]
            prompts = [text("shared", length) + text(n, own_tokens) for n in range(count)]
            requests = [Request(str(n), prompt, 3, GREEDY, salt=salt) for n, prompt in enumerate(prompts)]
            answers = await asyncio.gather(*map(read, cluster.router.generate(requests)))
            after = [sum(metric(worker, name) for worker in cluster.workers) for name in names]
            return after[0] - before[0], after[1] - before[1], answers

        one, sixteen = await moved(1, b"one"), await moved(16, b"sixteen")
        print(f"bytes {sixteen[0] / one[0]:.2f}, tokens {sixteen[1] / one[1]:.2f}")
        assert one[0] <= sixteen[0] <= 1.5 * one[0]
        assert sixteen[1] <= 2 * one[1]
        assert sixteen[2][0].tokens == one[2][0].tokens
        await cluster.wait_idle()


async def test_those_that_wait_for_a_prefix_go_on_when_its_first_request_is_cancelled(llama):
    async with pools(llama, prefill=1, decode=1) as cluster:
        first, *rest = [cluster.start(Request(str(n), text(0, 490), 3, GREEDY)) for n in range(4)]
        handler = cluster.workers[1]._requests
        while len(handler) < 4:  # noqa: ASYNC110
            await asyncio.sleep(0)
        first.close()
        answers = await asyncio.gather(*map(read, rest))
        assert len({tuple(answer.tokens) for answer in answers}) == 1 and len(answers[0].tokens) == 3
        await cluster.wait_idle()
