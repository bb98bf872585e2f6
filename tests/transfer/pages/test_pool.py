"""Ownership, generations and eviction of pages."""

import pytest

from transfer.pages.pool import PageCounts, PagePool


def cache(pool, key, **how):
    (page,) = pool.allocate(1)
    pool.release([pool.publish(page, key)], **how)
    return page


def test_eviction_takes_the_disposable_and_then_the_least_recent():
    pool = PagePool(3)
    old, new, disposable = cache(pool, b"old"), cache(pool, b"new"), cache(pool, b"slid", evict_first=True)
    pool.hold([old])
    pool.release([old])
    assert [*pool.allocate(1), *pool.allocate(1)] == [disposable, new]
    assert (pool.find(b"old"), pool.find(b"new")) == (old, None)


def test_a_prefix_is_stored_once():
    pool = PagePool(2)
    first = cache(pool, b"key")
    assert pool.publish(pool.allocate(1)[0], b"key") == first
    assert pool.counts() == PageCounts(free=1, live=1)


def test_a_pin_keeps_the_page_and_its_generation():
    unpins = []
    pool = PagePool(1, lambda: unpins.append(pool.available))
    page = cache(pool, b"key")
    generations = pool.pin([page])
    assert pool.pin([page]) == generations
    pool.unpin([page])
    assert pool.counts() == PageCounts(pinned=1)
    with pytest.raises(MemoryError):
        pool.allocate(1)
    pool.unpin([page])
    assert unpins == [0, 1]
    assert pool.generations(pool.allocate(1)) != generations


def test_quarantine_lasts_until_the_one_release():
    pool = PagePool(1)
    pool.quarantine(pages := pool.allocate(1))
    assert pool.counts() == PageCounts(quarantined=1)
    pool.release(pages)
    assert pool.counts() == PageCounts(free=1)
    with pytest.raises(ValueError, match="not held"):
        pool.release(pages)


def test_a_page_that_is_held_and_pinned_counts_once():
    pool = PagePool(2)
    pool.pin(pages := pool.allocate(1))
    pool.hold(pages)
    assert pool.counts() == PageCounts(free=1, pinned=1)
    pool.unpin(pages)
    assert pool.counts() == PageCounts(free=1, live=1)


def test_a_page_on_no_list_or_on_two_shows_in_the_total():
    pool = PagePool(3)
    pool._free.pop()
    assert pool.counts().total == 2

    pool = PagePool(3)
    pool.pin(pages := pool.allocate(1))
    # One release too many frees a page that its lease still pins.
    pool.release(pages * 2)
    assert pool.counts().total == 4
