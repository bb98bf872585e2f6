"""Workers with cache tiers, and agents whose contexts need them."""

import asyncio

from tests.support.engines import random_tokens, request
from transfer.tiers.settings import TierSettings
from workers.api.request import Sampling

ROOMY = 256 << 20
HOST = TierSettings(host_bytes=ROOMY)
SEEDED = Sampling(temperature=0.9, seed=7, logprobs=3)


def disk(folder, **more):
    return TierSettings(disk_dir=str(folder), disk_bytes=ROOMY, **more)


def counters(worker, tier):
    return next(store.counters for store in worker._tiering.stores if store.name == tier)


async def flush(*workers):
    for worker in workers:
        if worker._tiering:
            await worker._tiering.flush()


class Agents:
    """In each turn, an agent sends its context with its last answer and some new tokens."""

    def __init__(self, count, length, sampling=SEEDED):
        self.contexts = [random_tokens(length + 7 * number, seed=number) for number in range(count)]
        self._sampling = sampling

    async def turn(self, generate, *, at_once=False, after=None):
        """Each agent's request and answer. Unless they ask `at_once`, `after()` is awaited after each."""

        async def ask(number):
            asked = request(self.contexts[number], 6, self._sampling)
            answer = await generate(asked)
            self.contexts[number] = [*asked.prompt, *answer.tokens, *random_tokens(9, len(asked.prompt))]
            if after:
                await after()
            return asked, answer

        numbers = range(len(self.contexts))
        return await asyncio.gather(*map(ask, numbers)) if at_once else [await ask(n) for n in numbers]
