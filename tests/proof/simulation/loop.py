"""An event loop on simulated time, on which the serving code's coroutines run in a seed's order."""

import asyncio
from collections import deque
from heapq import heappop, heappush
from itertools import count


class _Call(list):
    """[time, serial, callback, arguments, context]: a list, so that the heap compares it in C."""

    def cancel(self):
        self[2] = None


class Loop(asyncio.AbstractEventLoop):
    """Unlike asyncio's own, it lets an exception in a callback end the run."""

    def __init__(self):
        self.now = 0.0
        self._ready, self._timers, self._serials = deque(), [], count()
        self._tasks = []

    def time(self):
        return self.now

    def call_soon(self, callback, *arguments, context=None):
        self._ready.append(call := _Call((self.now, 0, callback, arguments, context)))
        return call

    def call_later(self, delay, callback, *arguments, context=None):
        return self.call_at(self.now + delay, callback, *arguments, context=context)

    def call_at(self, when, callback, *arguments, context=None):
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

    def run(self, deadline):
        """Until nothing is left to do, or the deadline."""
        ready, timers = self._ready, self._timers
        outer = asyncio._get_running_loop()
        asyncio._set_running_loop(self)
        try:
            while ready or (timers and timers[0][0] < deadline):
                self.now, _, callback, arguments, _ = ready.popleft() if ready else heappop(timers)
                if callback is not None:
                    callback(*arguments)
        finally:
            asyncio._set_running_loop(outer)
        for task in self._tasks:
            if task.done() and not task.cancelled():
                task.result()
