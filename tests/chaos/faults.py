"""Faults inside a worker's process. Each one wraps serving code, which has no switch for any of them."""

import asyncio
import itertools
import math
import os
import signal
import threading
from collections import Counter
from dataclasses import replace

from tests.support.damage import flip_bit, hit_at_rest
from tests.support.weights import change_weights
from transfer.pages.digester import LocalDigester
from transfer.protocol.messages import Cause, Commit
from transfer.protocol.sink import Sink
from transfer.protocol.source import Source
from transfer.transports.shard import LocalShard
from workers.api.config import WorkerConfig
from workers.engines.torch.engine import TorchEngine
from workers.engines.torch.runner import Runner
from workers.engines.torch.scheduler import Scheduler
from workers.server.lifecycle import RequestHandler
from workers.server.worker import Worker

SOURCE_STEPS = ["source.Open", "source.computed", "source.sealed", "source.sending", "source.Commit"]
SINK_STEPS = [
    *["sink.open", "sink.fenced", "sink.Offer", "sink.reading", "sink.read_ended", "sink.digested"],
    *["sink.committing", "sink.Confirm", "sink.decoding"],
]
"""A capital names a message that has just come. The process is struck before it acts on the step."""


def steps(transport):
    """Each step, with the role of the worker that takes it. A NIXL source plays no part in a read."""
    at_source = [step for step in SOURCE_STEPS if (step, transport) != ("source.sending", "nixl")]
    return [("prefill", step) for step in at_source] + [("decode", step) for step in SINK_STEPS]


def wrap(owner, name):
    """Replace a method with the decorated function, which gets the original as its first argument."""

    def install(wrapper):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **keywords: wrapper(original, *args, **keywords))

    return install


class Saboteur:
    """The public methods are the faults. `report(name, stopping)` hears of each as it strikes."""

    def __init__(self, report):
        self._report = report
        self._traps = {}
        self._pending = Counter()
        self._lateness = 0.0
        self._released = threading.Event()
        self._never = asyncio.Event()
        self._watch_steps()
        self._watch_transfers()
        self._watch_hits()

    def trap(self, step, name, passes=0):
        """Send this process the signal of that name when it takes the step, after so many times unharmed."""
        self._pending["pass", step] = passes
        self._traps[step] = signal.Signals[name]

    def delay(self, seconds, count):
        """The next reads of index-K land late."""
        self._lateness = seconds
        self._pending["late", "index_k"] = count

    def flip(self, plane, count):
        """The next reads of a plane land with one bit flipped."""
        self._pending["flipped", plane] = count

    def spoil(self, plane):
        """The next pages of a plane to arrive are zeroed once their digests have been taken."""
        self._pending["spoiled", plane] = 1

    def lapse(self):
        """The next lease expires as soon as it has made an offer."""
        self._pending["lapsed", None] = 1

    def rot(self):
        """From now on, pages are damaged as soon as their digests have been taken."""
        self._pending["spoiled", "window"] = math.inf

        @wrap(LocalDigester, "digests")
        def _(digests, *args):
            return self._spoil_after(digests, *args)

    def flip_at_rest(self, plane, count):
        """The next requests or jobs to hit a plane's cache find a bit flipped in a page that nobody holds."""
        self._pending["flipped at rest", plane] = count

    def hold(self, steps):
        """After so many more steps, the model waits for `go_on`, so that a test can strike at that point."""
        counter = itertools.count()

        @wrap(Runner, "step")
        def _(step, *args):
            if next(counter) == steps and not self._released.is_set():
                self._report("held", False)
                self._released.wait()
            return step(*args)

    def go_on(self):
        self._released.set()

    def hang(self, seconds):
        """The model never returns from its next step, which reaches the worker's limit after `seconds`."""

        @wrap(TorchEngine, "stats")
        def _(stats, engine):
            now = stats(engine)
            head_start = WorkerConfig.hang_seconds - seconds if now.step_seconds else 0
            return replace(now, step_seconds=now.step_seconds + head_start)

        wrap(Runner, "step")(lambda *_: threading.Event().wait())

    def lose_read(self, plane):
        """The next read of a plane never ends, so its handoff's pages stay in quarantine."""
        self._pending["endless", plane] = 1

    def crash_engine(self):
        """The step loop raises as soon as it has a running sequence. The process lives on."""

        @wrap(Scheduler, "schedule")
        def _(schedule, scheduler):
            if scheduler.running:
                self._report("engine crashed", False)
                raise RuntimeError("the engine was made to crash")
            return schedule(scheduler)

    def change_weights(self):
        """From the next health check on, the model computes wrongly, on either engine."""
        self._pending["weights changed", None] = 1

        @wrap(Worker, "check_health")
        def _(check_health, worker):
            if self._strikes("weights changed"):
                change_weights(worker._engine)
            check_health(worker)

    def stop(self):
        self.trap("once", "SIGSTOP")
        self._reach("once")

    def poison(self, token, fatal):
        """A step that computes this token raises an error, or ends the process."""

        @wrap(Runner, "step")
        def _(step, runner, work):
            if any(token in each.tokens for each in work):
                self._report("poisoned", False)
                if fatal:
                    os.kill(os.getpid(), signal.SIGKILL)
                raise RuntimeError("poisoned")
            return step(runner, work)

    def congest(self, steps, racy):
        """From now on, index-K queues behind the model: it lands after so many steps, or when none runs.

        With `racy`, the worker has the suspected bug: it takes index-K for landed, and checks no digest.
        """
        taken, writes, engine = [0], set(), None

        # Bytes land only in reserved pages, so this comes first.
        @wrap(TorchEngine, "reserve")
        def _(reserve, sink_engine, request):
            nonlocal engine
            engine = sink_engine
            return reserve(engine, request)

        @wrap(Runner, "step")
        def _(step, *args):
            taken[0] += 1
            return step(*args)

        @wrap(LocalShard, "scatter")
        async def _(scatter, shard, plane, pages, data):
            async def land():
                due = taken[0] + steps * (plane == "index_k")
                while taken[0] < due and engine.stats().running:  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
                await scatter(shard, plane, pages, data)

            if racy and plane == "index_k":
                writes.add(write := asyncio.create_task(land()))
                write.add_done_callback(writes.discard)
            else:
                await land()

        if racy:
            wrap(Sink, "_intact")(lambda *_: True)

    def disarm(self):
        self._traps.clear()
        self._pending.clear()

    def _strikes(self, fault, plane=None):
        if due := self._pending[fault, plane] > 0:
            self._pending[fault, plane] -= 1
            self._report(fault, False)
        return due

    def _reach(self, step):
        if self._pending["pass", step] > 0:
            self._pending["pass", step] -= 1
        elif number := self._traps.pop(step, None):
            self._report(f"{number.name} at {step}", number is signal.SIGSTOP)
            os.kill(os.getpid(), number)

    def _watch_steps(self):
        events = {Source: ["computed", "sealed"], Sink: ["open", "fenced", "read_ended", "digested"]}
        for machine, names in events.items():
            for name in ["receive", *names]:
                wrap(machine, name)(self._take_step)

        @wrap(LocalShard, "gather")
        def _(gather, *args):
            self._reach("source.sending")
            return gather(*args)

        @wrap(RequestHandler, "deliver")
        def _(deliver, requests, outputs):
            self._reach("sink.decoding")
            deliver(requests, outputs)

        @wrap(Source, "sealed")
        def _(sealed, source, lease, *args):
            commands = sealed(source, lease, *args)
            if commands and self._strikes("lapsed"):
                commands += source.abort(lease, Cause.LAPSED, "the sink was silent")
            return commands

    def _take_step(self, method, machine, first, *args, **keywords):
        commands = method(machine, first, *args, **keywords)
        event = type(first).__name__ if method.__name__ == "receive" else method.__name__
        self._reach(f"{type(machine).__name__.lower()}.{event}")
        if any(isinstance(command, Commit) for command in commands):
            self._reach("sink.committing")
        return commands

    def _watch_transfers(self):
        async def land(shard, plane, pages, start):
            if self._strikes("endless", plane):
                await self._never.wait()
            if self._strikes("late", plane):
                await asyncio.sleep(self._lateness)
            landing = start()
            self._reach("sink.reading")
            await landing
            if self._strikes("flipped", plane):
                data = bytearray(shard._store.gather(plane, pages))
                data[len(data) // 2] ^= 1
                shard._store.scatter(plane, pages, data)

        @wrap(LocalShard, "read")
        def _(read, shard, peer, plane, theirs, ours):
            return land(shard, plane, ours, lambda: read(shard, peer, plane, theirs, ours))

        @wrap(LocalShard, "scatter")
        def _(scatter, shard, plane, pages, data):
            return land(shard, plane, pages, lambda: scatter(shard, plane, pages, data))

        wrap(LocalShard, "digests")(self._spoil_after)

    async def _spoil_after(self, digests, shard, plane, pages):
        taken = await digests(shard, plane, pages)
        if self._strikes("spoiled", plane):
            shard._store.scatter(plane, pages, bytes(len(shard._store.gather(plane, pages))))
        return taken

    def _watch_hits(self):
        @wrap(TorchEngine, "_enqueue")
        def _(enqueue, engine, sequence):
            for plane in engine.layout.planes:
                if self._pending["flipped at rest", plane.name] > 0:
                    pages = hit_at_rest(engine, sequence, plane)
                    if pages and self._strikes("flipped at rest", plane.name):
                        flip_bit(engine.store, plane.name, pages[-1])
            enqueue(engine, sequence)
