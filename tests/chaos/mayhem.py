"""Strikes a pool with faults, singly or several at a time, while a crowd of agents checks every answer."""

import asyncio
import contextlib
import math
import os
import random
import signal
from collections import Counter
from functools import partial

from tests.chaos import clients
from tests.chaos.faults import steps
from tests.chaos.pool import STOP_SECONDS
from tests.support.waiting import until

PLANES = ["window", "sparse_kv", "sparse_tail", "index_k", "index_tail", "heavy_kv", "heavy_tail"]
CACHED_PLANES = ["window", "sparse_kv", "index_k"]
STRIKE_SECONDS = 120
COLD_PERIOD = 3
"""Without cold conversations the scripts are soon cached everywhere, and some planes never move again."""

DISABLING = {"trap", "partition", "throttle", "crash_engine", "lose_read"}
"""These put a worker out of order for seconds. A worker has one of them at a time."""
_REPORTS = {
    "flip": "flipped",
    "flip_at_rest": "flipped at rest",
    "delay": "late",
    "lapse": "lapsed",
    "lose_read": "endless",
    "crash_engine": "engine crashed",
}
"""The name under which a `Saboteur` reports each fault."""
RESTART_REASONS = {"crash_engine": "its engine failed", "lose_read": "quarantine"}
"""The faults after which a worker must ask for a restart, and what it must say."""


def repertoire(transport, *, apart=False):
    """Every fault, as a role and an order for one worker in that role."""
    faults = [
        (role, "trap", step, name) for role, step in steps(transport) for name in ("SIGKILL", "SIGSTOP")
    ]
    faults += [(role, fault) for role in ("prefill", "decode") for fault in ("crash_engine", "throttle")]
    faults += [("decode", "lose_read", "index_k")]
    faults += [("decode", "flip", plane, 1) for plane in PLANES]
    faults += [(role, "flip_at_rest", plane, 1) for role in ("prefill", "decode") for plane in CACHED_PLANES]
    faults += [("decode", "delay", seconds, 1) for seconds in (0.1, 0.5, STOP_SECONDS)]
    faults += [("prefill", "lapse"), ("client", "storm"), ("client", "hang_up")] * 2
    faults += [("client", "stop_reading"), ("client", "stall_upload")]
    return faults + [("prefill", "partition"), ("decode", "partition")] * 2 * apart


class Mayhem:
    """The first worker of each role is never ended, so its memory and pages tell of the whole run."""

    def __init__(self, pool, crowd, seed=0, at_once=1):
        self.overlaps = Counter()
        """How many faults struck while no worker, one worker, two workers... were still out of order."""
        self._pool, self._crowd, self._at_once = pool, crowd, at_once
        self._chosen = random.Random(seed)
        self._armed = set()
        self._disabled = set()
        self._losses = 0
        self._due_restarts = {}
        self._non_readers, self._uploads = contextlib.AsyncExitStack(), []
        self._complaints = []

    @property
    def false_alarms(self):
        """How often the router gave up a decode worker that no fault had struck, as on a starved machine."""
        return self._pool.log().count("Lost worker decode") - self._losses

    def amiss(self):
        """Call it once the pool has healed.

        No request has cause to fail while it loses only one worker and another stands. So under single
        faults a clear error is amiss too, unless there were false alarms.
        """
        pool, excused = self._pool, self._at_once > 1 or self.false_alarms
        answers = [text for text in self._crowd.complaints if not (text.startswith("error") and excused)]
        restarts = [
            reason
            for reason in pool.restarts
            if not any(id in reason and words in reason for id, words in self._due_restarts.items())
        ]
        tracebacks = [
            f"a traceback in the log{text[:2000]}"
            for text in pool.log().split("Traceback")[1:]
            if "the engine was made to crash" not in text
        ]
        return answers + self._complaints + pool.crashes + restarts + tracebacks

    async def run(self, faults, agents=64, answers=0, after_round=lambda: None):
        """Spread the faults, shuffled, over at least so many right answers. Fails if one never strikes."""
        faults = self._chosen.sample(faults, len(faults))
        count = math.ceil(len(faults) / self._at_once)
        faults.sort(key=lambda fault: fault[1] not in DISABLING)
        rounds = self._chosen.sample([faults[number::count] for number in range(count)], count)
        outcomes = self._crowd.outcomes
        first = outcomes["right"]

        async def strike_all():
            for number, each in enumerate(rounds, 1):
                await self._play(each)
                due = first + answers * number / count
                await _until(lambda due=due: outcomes["right"] >= due, "right answers")
                await asyncio.to_thread(after_round)
            if set(statuses := await asyncio.gather(*self._uploads)) - {408}:
                self._complaints.append(f"stalled uploads got {statuses}, not 408")

        striking = asyncio.create_task(strike_all())
        async with self._non_readers:
            await self._crowd.run(agents, striking.done, COLD_PERIOD)
            await striking

    async def _play(self, faults):
        """The others are armed as soon as the first has struck. Returns once the pool is whole again."""
        before = self.overlaps.total()
        async with asyncio.TaskGroup() as group:
            for fault in faults:
                group.create_task(self._strike(*fault))
                await _until(lambda: self.overlaps.total() > before, f"{faults[0]} to strike")
        if faults[0][1] in DISABLING:
            exposed = set(self._crowd.in_flight if (self._at_once, faults[0][0]) == (1, "decode") else ())
            await asyncio.to_thread(self._pool.wait_whole)
            await _until(lambda: exposed.isdisjoint(self._crowd.in_flight), "the resumed requests")

    async def _strike(self, role, fault, *args):
        if role == "client":
            await self._misbehave(fault)
        elif fault in DISABLING:
            await self._disable(role, fault, *args)
        else:
            # What a worker has found ends with it, so damage at rest goes to one that lasts.
            slot = 0 if fault == "flip_at_rest" else None
            while True:
                async with self._victim(role, fault, slot) as victim:
                    if await self._spring(victim, fault, *args):
                        return

    async def _misbehave(self, fault):
        self._note(name=fault)
        if fault == "storm":
            await self._crowd.storm(self._chosen)
        elif fault == "hang_up":
            await self._crowd.hang_up(self._chosen)
        elif fault == "stop_reading":
            stream = partial(clients.stop_reading, self._pool)
            while (status := await self._non_readers.enter_async_context(stream())) != 200:
                assert status == 503, f"a long stream got {status}"
                await asyncio.sleep(1)
        else:
            self._uploads.append(asyncio.create_task(clients.stall_upload(self._pool)))

    async def _disable(self, role, fault, *args):
        pool, fatal = self._pool, "SIGKILL" in args or fault in RESTART_REASONS
        async with self._victim(role, "disabling", 1 if fatal or fault == "partition" else None) as victim:
            lost = f"Lost worker {victim.id}"
            before = pool.log().count(lost)
            if fault in RESTART_REASONS:
                self._due_restarts[victim.id] = RESTART_REASONS[fault]
            if fault in ("partition", "throttle"):
                self._note(name=fault)
            else:
                assert await self._spring(victim, fault, *args), f"{victim.id} ended before {fault} {args}"
            self._disabled.add(victim)
            if fault == "partition":
                victim.island.cut_off()
                await asyncio.sleep(STOP_SECONDS)
                victim.island.join()
            elif fault == "throttle":
                await _throttle(victim.pid)
            elif fatal:
                place = role, victim.slot
                await _until(
                    lambda: pool.nodes[place] is not victim and pool.nodes[place].address,
                    f"{victim.id} to be replaced after {fault}",
                )
            else:
                await _until(lambda: not victim.stopped, f"{victim.id} to wake")
            self._disabled.remove(victim)
            self._losses += pool.log().count(lost) - before if role == "decode" else 0

    @contextlib.asynccontextmanager
    async def _victim(self, role, kind, slot):
        """A worker that is in order, and is not armed with this kind of fault already."""

        def free():
            nodes = [node for node in self._pool.serving(role) if slot in (None, node.slot)]
            return [node for node in nodes if (node, kind) not in self._armed and node not in self._disabled]

        victim = self._chosen.choice(await _until(free, f"a {role} worker to strike"))
        self._armed.add((victim, kind))
        try:
            yield victim
        finally:
            self._armed.remove((victim, kind))

    async def _spring(self, victim, fault, *args):
        """Arm a fault, and wait until it strikes. False if the worker ends first."""
        name = f"{args[1]} at {args[0]}" if fault == "trap" else _REPORTS[fault]
        before = victim.struck[name]
        victim.tell(fault, *args)
        await _until(
            lambda: victim.struck[name] > before or victim.pipe.closed,
            f"{fault} {args} to strike {victim.id}",
        )
        if struck := victim.struck[name] > before:
            self._note()
        return struck

    def _note(self, name=None):
        """A fault has struck. The pool has counted it already, unless it is named here."""
        self.overlaps[len(self._disabled)] += 1
        if name:
            self._pool.struck[name] += 1


async def _throttle(pid):
    """Leave a process a twentieth of the time, for as long as a stop lasts."""
    for _ in range(int(STOP_SECONDS / 0.1)):
        os.kill(pid, signal.SIGSTOP)
        await asyncio.sleep(0.095)
        os.kill(pid, signal.SIGCONT)
        await asyncio.sleep(0.005)


async def _until(condition, what):
    return await until(condition, what, STRIKE_SECONDS, 0.02)
