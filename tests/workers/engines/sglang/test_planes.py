"""The layout of buffers that no model here registers, and the holds on pages. These need no SGLang."""

from types import SimpleNamespace

import numpy as np
import pytest

from workers.engines.sglang.holds import HeldPages
from workers.engines.sglang.planes import Geometry, map_buffers

PAGE, PAGES, WINDOW_PAGES = 16, 100, 30


def planes_of(components, **geometry):
    """`components` has each one's type and number of rows."""
    args = SimpleNamespace(
        page_size=PAGE,
        kv_data_ptrs=[1 << 20, 0],
        kv_data_lens=[PAGES * 64, 0],
        kv_item_lens=[64, 0],
        state_types=[SimpleNamespace(value=kind) for kind, _ in components],
        state_data_ptrs=[[(2 + number) << 20] for number in range(len(components))],
        state_data_lens=[[rows * 8] for _, rows in components],
        state_item_lens=[[8] for _ in components],
    )
    return [part.plane for part in map_buffers(args, Geometry(window_tokens=20, **geometry))]


@pytest.mark.parametrize(
    ("kind", "rows", "geometry", "role", "span"),
    [
        ("dsa", PAGES, {}, "index_k", range(7)),
        ("mamba", PAGES, {}, "other", range(1)),
        ("dsa_tail", 9, {"groups": {"dsa_tail": 8}}, "compressor", range(12, 13)),
        ("dsa_tail", 9, {"groups": {"dsa_tail": 4}}, "compressor", range(0)),
        ("draft_ring", 90, {"rings": {"draft_ring": 6}}, "window", range(94, 100)),
        ("draft_ring", 90, {"blocks": {"draft_ring": 10}}, "other", range(10)),
        ("unheard_of", PAGES, {}, "other", range(7)),
        ("unheard_of", WINDOW_PAGES, {}, "other", range(5, 7)),
        ("unheard_of", 9, {}, "other", range(1)),
    ],
)
def test_each_type_of_state_travels_at_the_end_with_the_rows_of_100_tokens(kind, rows, geometry, role, span):
    *_, plane = planes_of([("swa", WINDOW_PAGES), (kind, rows)], **geometry)
    assert (plane.name, plane.role, plane.span(100), plane.slides) == (kind, role, span, True)


def test_components_of_one_type_get_names_of_their_own_and_empty_buffers_no_place():
    planes = planes_of([("swa", 30), ("swa", 30), ("request_row", 0)])
    assert [(plane.name, plane.page_bytes) for plane in planes] == [("kv", 64), ("swa", 8), ("swa_2", 8)]


def test_a_holder_stays_only_for_pinned_pages_that_no_other_holds():
    pool, first, second = HeldPages(8, lambda: None), np.array([1, 2]), np.array([1, 3])
    for pages in (first, second):
        pool.hold(pages)
        pool.pin(pages.tolist())
    assert not pool.can_let_go(first)
    pool.unpin([1, 2])
    assert pool.can_let_go(first)
    pool.let_go(first)
    pool.unpin([3])
    assert not pool.can_let_go(second)


def test_a_page_keeps_its_generation_until_it_may_have_been_written():
    pool, pages = HeldPages(8, lambda: None), np.array([4, 5, 6])

    def changed(written):
        before = pool.generations(pages)
        pool.hold(pages, written)
        pool.let_go(pages)
        return [new != old for new, old in zip(pool.generations(pages), before, strict=True)]

    assert changed([1, 1, 2]) == [True, True, True]
    assert changed([1, 1, 3]) == [False, False, True]
    pool.hold(pages[:2], [1, 1])
    assert changed(None) == [False, False, True]
    assert changed([1, 4, 3]) == [False, True, False]


def test_no_lease_is_confirmed_on_pages_that_sglang_has_freed():
    pool, pages = HeldPages(8, lambda: None), np.array([1, 2])
    pool.hold(pages)
    offered = pool.pin([1, 2])
    pool.lose(pages)
    assert pool.generations([1, 2]) != offered
