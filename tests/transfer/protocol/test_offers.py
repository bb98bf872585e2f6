import random

from transfer.protocol.source import offer_runs

MIB = 2**20


def sizes(count, page_bytes):
    return [len(range(count)[run]) for run in offer_runs(count, page_bytes)]


def test_many_pages_go_in_few_offers_of_which_the_last_are_small():
    assert sizes(256, MIB) == [32] * 6 + [21, 14, 9, 8, 8, 4]


def test_each_page_is_in_one_offer_of_at_most_32_mib_or_alone():
    draw = random.Random(0)
    for _ in range(300):
        count, page_bytes = draw.randrange(3000), int(2 ** draw.uniform(0, 27))
        pages = range(count)
        assert [page for run in offer_runs(count, page_bytes) for page in pages[run]] == list(pages)
        assert all(size == 1 or 0 < size * page_bytes <= 32 * MIB for size in sizes(count, page_bytes))
