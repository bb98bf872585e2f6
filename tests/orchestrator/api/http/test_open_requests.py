import asyncio
import gc
import threading

import pytest

from orchestrator.api.http.open_requests import OpenRequests
from orchestrator.api.http.threads import FairThreads
from orchestrator.routing.backend import Overloaded


async def hold(requests, tenant, size, silent=0):
    with requests.open(tenant) as opened:
        opened.received_at -= silent
        requests.resize(opened, size)
        await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("held", "ended"),
    [
        pytest.param([("a", 30), ("a", 35), ("b", 40)], [1], id="the key that holds the most"),
        pytest.param([("a", 40), ("b", 10), ("b", 51)], [2], id="the newcomer, if that is its key"),
        pytest.param([("", 30, 9), ("", 30, 9), ("", 80)], [0, 1], id="stalled uploads first"),
        pytest.param([("a", 50), ("b", 50)], [], id="nobody while there is room"),
    ],
)
async def test_who_gives_way_when_memory_runs_out(held, ended):
    requests = OpenRequests(100, 0)
    tasks = [asyncio.create_task(hold(requests, *each)) for each in held]
    await asyncio.sleep(0.01)
    for task in tasks:
        task.cancel()
    results = await asyncio.gather(*tasks, return_exceptions=True)
    assert [n for n, result in enumerate(results) if isinstance(result, Overloaded)] == ended
    with requests.open("c") as opened:
        requests.resize(opened, 100)


async def test_the_queue_refuses_the_largest_key_early_and_uploads_do_not_touch_it():
    requests = OpenRequests(100, 90)
    with requests.open("a") as first, requests.open("b") as other, requests.open("a") as upload:
        requests.enqueue(first, 50)
        with pytest.raises(Overloaded), requests.open("a") as second:
            requests.enqueue(second, 20)
        requests.enqueue(other, 20)
        requests.resize(upload, 100)
        requests.grow(first, 20)
        with pytest.raises(Overloaded):
            requests.grow(first, 1)


async def test_keys_alternate_on_threads_small_bodies_go_first_and_cancelled_work_is_dropped():
    threads, release, order = FairThreads(1, "test"), threading.Event(), []
    first = asyncio.create_task(threads.run("a", 0, release.wait))
    jobs = [("a", 200_000), ("a", 100_000), ("a", 2), ("a", 1), ("b", 200_000)]
    tasks = [asyncio.create_task(threads.run(*job, lambda job=job: order.append(job))) for job in jobs]
    await asyncio.sleep(0)
    first.cancel()
    tasks[3].cancel()
    await asyncio.sleep(0.01)
    release.set()
    await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), 30)
    assert order == [("a", 2), ("b", 200_000), ("a", 100_000), ("a", 200_000)]


async def test_work_that_fails_after_its_caller_has_gone_logs_nothing(caplog):
    threads, release = FairThreads(1, "test"), threading.Event()
    gone = asyncio.create_task(threads.run("a", 0, lambda: release.wait() / 0))
    await asyncio.sleep(0)
    gone.cancel()
    await asyncio.wait([gone])
    release.set()
    await threads.run("a", 0, int)
    del gone
    gc.collect()
    assert caplog.text == ""
