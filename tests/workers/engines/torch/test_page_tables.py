import random
from itertools import count

import pytest
import torch

from transfer.pages.layout import Plane, Role
from workers.engines.torch.page_tables import TableBuffer
from workers.engines.torch.paging import step_span

PLANES = [
    Plane("kv", Role.KV, 2, 1, ""),
    Plane("compressed", Role.KV, 8, 1, "", ratio=4),
    Plane("window", Role.WINDOW, 2, 1, "", lookback=5),
    Plane("tail", Role.COMPRESSOR, 2, 1, "", ratio=8, lookback=0),
]


@pytest.mark.parametrize("plane", PLANES, ids=lambda plane: plane.name)
def test_the_buffer_follows_tables_that_grow_pause_end_and_swap_pages(plane):
    rng, numbers, buffer = random.Random(0), count(1), TableBuffer(plane, torch.device("cpu"))
    sequences = [({}, 0) for _ in range(5)]
    for _ in range(300):
        if rng.random() < 0.1:
            sequences[rng.randrange(5)] = {}, rng.choice((0, 300))
        stepping = rng.sample(range(5), rng.randint(1, 5))
        chunks = [(*sequences[n], sequences[n][1] + rng.choice((1, 1, 5, 90))) for n in stepping]
        for table, start, end in chunks:
            table |= {i: next(numbers) for i in step_span(plane, start, end) if i not in table}
        found = buffer.update(chunks)
        for row, (n, (table, start, end)) in enumerate(zip(stepping, chunks, strict=True)):
            span = step_span(plane, start, end)
            pages = found.lookup(torch.tensor(row), torch.arange(span.start - 1, span.stop + 1))
            assert pages[1:-1].tolist() == [table[i] for i in span]
            # Twins replace the pages that filled, and those of rejected drafts go back.
            kept = rng.randint(start + 1, end)
            table |= {i: next(numbers) for i in range(start // plane.page_tokens, kept // plane.page_tokens)}
            for index in range(step_span(plane, start, kept).stop, span.stop):
                del table[index]
            sequences[n] = table, kept


class CountingTable(dict):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__(index)


def test_a_step_reads_only_the_new_entries_and_ended_sequences_leave_the_buffer():
    buffer, long = TableBuffer(PLANES[0], torch.device("cpu")), CountingTable(enumerate(range(2000)))
    sizes = {len(buffer.update([(long, 3000, 3001)]).pages)}
    for start in range(3001, 3300):
        long.reads = 0
        sizes.add(len(buffer.update([(long, start, start + 1), ({0: 0}, 0, 1)]).pages))
        assert long.reads <= 2
    assert len(sizes) > 1 and max(sizes) < 8000


def test_the_buffer_shrinks_once_the_long_sequences_have_ended():
    buffer = TableBuffer(PLANES[0], torch.device("cpu"))
    long, short = (dict(enumerate(range(20_000))), 39_000, 39_001), ({0: 7, 1: 5}, 2, 3)
    buffer.update([long, short])
    found = buffer.update([short])
    assert len(found.pages) < 200 and found.lookup(torch.tensor(0), torch.arange(2)).tolist() == [7, 5]
