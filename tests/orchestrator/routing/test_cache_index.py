import asyncio

from orchestrator.routing.cache_index import GUESS_REPORTS, CacheIndex
from orchestrator.routing.short_hashes import SLICE_TOKENS, short_hashes
from tests.support.engines import random_tokens, request
from tests.support.pools import metric, pools, read
from tests.support.waiting import until
from transfer.pages.prefix import Prefix
from workers.api.cache_events import MAX_EVENTS, CacheEvents, Journal, shorten

MARKS = [(64, 1), (128, 2), (192, 3)]


def test_a_router_and_a_worker_hash_the_same_prefixes():
    tokens, journal = random_tokens(2 * SLICE_TOKENS + 300), Journal()
    prefix = Prefix(tokens, b"salt")
    for length in range(16, len(tokens), 16):
        journal.store(prefix.hash(length), length)
    hashes = short_hashes(tokens, b"salt")
    assert [short_hash for _, short_hash in hashes] == journal.since(0).stored
    assert all(short_hash == shorten(prefix.hash(length)) for length, short_hash in hashes)


def test_a_reader_gets_the_net_change_or_a_fresh_start():
    journal, key = Journal(), lambda number: number.to_bytes(16, "little")
    for number in (1, 2):
        journal.store(key(number), 64)
    journal.evict(key(1))
    assert (journal.since(0), journal.since(3)) == (CacheEvents(3, [2], [1]), CacheEvents(3, [], []))
    for number in range(10, 11 + MAX_EVENTS):
        journal.store(key(number), 64)
    events = journal.since(3)
    assert (events.reset, events.stored) == (True, list(range(11, 11 + MAX_EVENTS)))


def test_evictions_and_resets_shorten_a_hit():
    index = CacheIndex()
    index.hear("a", CacheEvents(3, [1, 2, 3]))
    assert index.hits(MARKS, ["b"], 1) == {"a": 192, "b": 0}
    index.hear("a", CacheEvents(4, [], [3]))
    assert index.hits(MARKS, ["a"], 0) == {"a": 128}
    index.hear("a", CacheEvents(9, [1], reset=True))
    assert index.hits(MARKS, ["a"], 0) == {"a": 64}


def test_a_guess_counts_at_once_and_lasts_only_if_confirmed():
    index = CacheIndex()
    index.guess("a", MARKS)
    index.hear("a", CacheEvents(1, [1]))
    assert index.hits(MARKS, [], 1) == {"a": 192}
    for _ in range(GUESS_REPORTS):
        index.hear("a", CacheEvents(1))
    assert index.hits(MARKS, [], 1) == {"a": 64}


def test_memory_is_bounded():
    index = CacheIndex(capacity=100)
    for number in range(1000):
        index.guess("ab"[number % 2], [(64, number), (128, -1)])
    assert len(index) == 100 and index.hits([(64, 998)], [], 1) == {"a": 64}
    index.forget("a")
    index.forget("b")
    assert not index._holders


async def test_a_new_router_learns_what_is_cached_and_what_is_evicted(model):
    async with pools(model, decode=2, cache_tokens=400, page_tokens=4) as cluster:
        # Ties go to the first, so put the prefix on the other.
        first, second = sorted(cluster.workers, key=lambda worker: worker.id)
        prompt = random_tokens(200)
        await cluster.router.follow({second.id: second.address})
        await cluster.generate(request(prompt, 1))
        router = cluster.new_router()
        await cluster.announce()
        answer = await read(router.generate([request([*prompt, 5], 1)])[0])
        assert answer.cached_tokens >= 192 and not metric(first, "baton_prompt_tokens_total")
        await cluster.router.follow({second.id: second.address})
        await cluster.generate(request(random_tokens(390), 1))
        await until(lambda: not router._policy.decode.cache.hits(short_hashes(prompt, b""), [], 1))


async def test_other_work_goes_on_while_a_long_prompt_is_hashed(llama):
    async with pools(llama, decode=1) as cluster:
        closed, kept = (cluster.start(request([3] * 5 * SLICE_TOKENS)) for _ in range(2))
        closed.close()
        pauses = 0
        while not kept.hashes:
            await asyncio.sleep(0)
            pauses += 1
        assert pauses >= 5 and not closed.hashes
        kept.close()
