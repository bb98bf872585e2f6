"""Waiting for a condition: `until` on an event loop, and `wait_for` off one."""

import asyncio
import time


async def until(condition, what="a condition", seconds=60, period=0.002):
    """The first true result of `condition`."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        _check(deadline, seconds, what)
        await asyncio.sleep(period)
    return result


def wait_for(condition, what="a condition", seconds=60, period=0.05):
    """The first true result of `condition`."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        _check(deadline, seconds, what)
        time.sleep(period)
    return result


def _check(deadline, seconds, what):
    assert time.monotonic() < deadline, f"waited {seconds} s for {what() if callable(what) else what}"
