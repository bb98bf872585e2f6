"""Strikes a pool with one fault after another, while a crowd of agents checks every answer."""

import asyncio
import random

from tests.chaos.faults import steps
from tests.chaos.pool import STOP_SECONDS
from tests.support.waiting import until

PLANES = ["window", "sparse_kv", "sparse_tail", "index_k", "index_tail", "heavy_kv", "heavy_tail"]
STRIKE_SECONDS = 300
COLD_PERIOD = 3
"""Without cold conversations the scripts are soon cached everywhere, and some planes never move again."""


def repertoire(transport, *, apart=False):
    """Every fault, as a role and an order for one worker in that role."""
    faults = [
        (role, "trap", step, name) for role, step in steps(transport) for name in ("SIGKILL", "SIGSTOP")
    ]
    faults += [("decode", "flip", plane, 1) for plane in PLANES]
    faults += [("decode", "delay", seconds, 1) for seconds in (0.1, 0.5, STOP_SECONDS)]
    faults += [("prefill", "lapse"), ("decode", "storm")] * 3
    return faults + [("prefill", "partition"), ("decode", "partition")] * 2 * apart


class Mayhem:
    """The first worker of each role is never killed, so its memory and pages tell of the whole run."""

    def __init__(self, pool, crowd, seed=0):
        self._pool, self._crowd = pool, crowd
        self._chosen = random.Random(seed)
        self._losses = 0

    @property
    def false_alarms(self):
        """How often the router gave up a decode worker that no fault had struck, as on a starved machine."""
        return max(0, self._pool.log().count("Lost worker decode") - self._losses)

    def amiss(self):
        """Call it once the pool has healed. A clear error is amiss too, unless there were false alarms."""
        pool = self._pool
        answers = [
            text for text in self._crowd.complaints if not (text.startswith("error") and self.false_alarms)
        ]
        tracebacks = [f"a traceback in the log{text[:2000]}" for text in pool.log().split("Traceback")[1:]]
        return answers + pool.crashes + pool.restarts + tracebacks

    async def run(self, faults, agents=64, answers=0, after_fault=lambda: None):
        """Spread the faults, shuffled, over at least so many answers. Fails if one of them never strikes."""
        faults = self._chosen.sample(faults, len(faults))
        first = self._crowd.answered

        async def strike_all():
            for number, fault in enumerate(faults, 1):
                await self._strike(*fault)
                due = first + answers * number / len(faults)
                await until(lambda due=due: self._crowd.answered >= due, "answers", STRIKE_SECONDS, 0.02)
                after_fault()

        striking = asyncio.create_task(strike_all())
        await self._crowd.run(agents, striking.done, COLD_PERIOD)
        await striking

    async def _strike(self, role, fault, *args):
        pool = self._pool
        before = pool.struck.total()
        needs_spare = fault == "partition" or "SIGKILL" in args
        victim = self._chosen.choice([node for node in pool.serving(role) if node.slot or not needs_spare])
        if fault == "storm":
            pool.struck["cancel storm"] += 1
            await self._crowd.storm(self._chosen)
        elif fault == "partition":
            pool.struck["partition"] += 1
            victim.island.cut_off()
            await asyncio.sleep(STOP_SECONDS)
            victim.island.join()
        else:
            victim.tell(fault, *args)
        await until(
            lambda: pool.struck.total() > before,
            f"{fault} {args} to strike {victim.id}",
            STRIKE_SECONDS,
            0.02,
        )
        if "SIGKILL" in args:
            await until(lambda: victim.doomed, f"{victim.id} to die", STRIKE_SECONDS, 0.02)
        if fault in ("trap", "partition"):
            # No request has cause to fail while a worker of each role stands, and it loses only one.
            self._losses += role == "decode"
            exposed = set(self._crowd.in_flight if role == "decode" else ())
            await asyncio.to_thread(pool.wait_whole)
            await until(
                lambda: exposed.isdisjoint(self._crowd.in_flight),
                "the resumed requests",
                STRIKE_SECONDS,
                0.02,
            )
