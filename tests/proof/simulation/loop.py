"""An event loop on simulated time, on which the coroutines of several processes run in a seed's order."""

import asyncio
import math
from collections import deque
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from heapq import heappop, heappush
from itertools import count

_PROCESS = ContextVar("process")
this_process = _PROCESS.get


class Process:
    """Owns the tasks and callbacks that it starts, and those that they start. None runs while it stalls."""

    def __init__(self, loop, name, skew=None):
        """`skew`, given the time at which an `asyncio.timeout` is due, returns that at which it fires."""
        self.name, self.skew, self._loop = name, skew, loop
        self.stalled_until = 0.0
        self.context = Context()
        self.context.run(_PROCESS.set, self)

    @property
    def alive(self):
        return self.stalled_until < math.inf

    def stall(self, seconds):
        self.stalled_until = max(self.stalled_until, self._loop.now + seconds)

    def die(self):
        self.stall(math.inf)

    def call(self, function, *arguments):
        return self.context.copy().run(function, *arguments)

    def spawn(self, coroutine):
        return self._loop.create_task(coroutine, context=self.context.copy())


class _Call(list):
    """[time, serial, callback, arguments, context]: a list, so that the heap compares it in C."""

    def cancel(self):
        self[2] = None


class Loop(asyncio.AbstractEventLoop):
    """Unlike asyncio's own, it lets an exception in a callback end the run."""

    def __init__(self, lag):
        """It wakes `lag` seconds late, as a busy loop does, and then has several events in one pass."""
        self._lag = lag
        self.now, self.ended = 0.0, False
        self._ready, self._timers, self._serials = deque(), [], count()
        self._tasks = []

    def time(self):
        return self.now

    def call_soon(self, callback, *arguments, context=None):
        self._ready.append(call := _Call((self.now, 0, callback, arguments, context or copy_context())))
        return call

    def call_later(self, delay, callback, *arguments, context=None):
        return self.call_at(self.now + delay, callback, *arguments, context=context)

    def call_at(self, when, callback, *arguments, context=None):
        context = context or copy_context()
        if type(getattr(callback, "__self__", None)) is asyncio.Timeout and (skew := context[_PROCESS].skew):
            when = skew(when)
        heappush(self._timers, call := _Call((when, next(self._serials), callback, arguments, context)))
        return call

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, **options):
        self._tasks.append(task := asyncio.Task(coroutine, loop=self, **options))
        return task

    def get_debug(self):
        return False

    def call_exception_handler(self, context):
        """`run` raises what tasks raise."""

    def run(self, main, deadline):
        """Until the task `main` ends, or the deadline. Returns whether it ended."""
        outer = asyncio._get_running_loop()
        asyncio._set_running_loop(self)
        try:
            self._run(main, deadline)
            for task in self._tasks:
                if task._log_traceback:  # It failed, and nobody has looked.
                    task.result()
            return main.done()
        finally:
            self._unwind()
            asyncio._set_running_loop(outer)

    def _run(self, main, deadline):
        ready, timers = self._ready, self._timers
        while ready or (timers and timers[0][0] < deadline and not main.done()):
            if not ready:
                self.now = max(self.now, timers[0][0]) + self._lag
                while timers and timers[0][0] <= self.now:
                    ready.append(heappop(timers))
            _, _, callback, arguments, context = call = ready.popleft()
            if callback is None:
                continue
            if (until := context[_PROCESS].stalled_until) > self.now:
                call[:2] = until, next(self._serials)
                heappush(timers, call)
            else:
                context.run(callback, *arguments)

    def _unwind(self):
        """End every task. Left to the garbage collector, its `finally` would run in some later schedule."""
        ready = self._ready
        self.ended = True
        ready.extend(self._timers)  # Among them are the steps of stalled and dead processes.
        while tasks := [task for task in self._tasks if not task.done()]:
            for task in tasks:
                task.cancel()
            while ready:
                _, _, callback, arguments, context = ready.popleft()
                if callback is not None:
                    with suppress(Exception):
                        context.run(callback, *arguments)
