import pytest
import torch

from workers.engines.torch.kernels.sparse import Index, attend, search

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn]


def stored(values, dtype):
    """The entries, and what they stand for."""
    narrow = values.to(dtype)
    if dtype.itemsize > 1:
        return narrow, narrow.float()
    scales = 2.0 ** torch.randint(-1, 2, (len(values), 1))
    return torch.cat([narrow.view(torch.uint8), scales.view(torch.uint8)], 1), narrow.float() * scales


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("heads", "width", "sink"), [(1, 1, 0.0), (7, 43, -torch.inf), (13, 80, 3.0)])
def test_attention_equals_torchs(kernels, set_threads, dtype, heads, width, sink):
    values = torch.randn(300, width)
    values[0] = torch.nan
    entries, keys = stored(values, dtype)
    queries, sinks = torch.randn(5, heads, width) / 2, torch.randn(heads) + sink
    slots, hidden = torch.randint(1, 300, (5, 170)), torch.rand(5, 170) < torch.linspace(0, 0.9, 5)[:, None]
    slots[hidden] = 0
    slots[0, 99] = 0  # The first row sees the NaN.
    parts = [
        (entries, slots[:, a:b].clone(), hidden[:, a:b].clone()) for a, b in ((0, 33), (33, 33), (33, 170))
    ]
    found = attend(kernels, queries, parts, sinks)

    chosen = keys[slots].masked_fill(hidden[..., None], 0)
    scores = (queries @ chosen.mT).masked_fill(hidden[:, None], -torch.inf)
    weights = torch.cat([scores, sinks[:, None].expand(5, -1, 1)], -1).softmax(-1)[..., :-1]
    torch.testing.assert_close(found, weights @ chosen, atol=1e-4, rtol=1e-4, equal_nan=True)
    assert found[0].isnan().all() and found[1:].isfinite().all()
    assert torch.equal(attend(kernels, queries[3:4], [(entries, slots[3:4], hidden[3:4])], sinks), found[3:4])
    set_threads(3)
    assert torch.equal(attend(kernels, queries, parts, sinks)[1:], found[1:])


def test_every_fp8_number_is_read_as_torch_reads_it(kernels):
    entries, keys = stored(torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)[:, None], DTYPES[3])
    own = entries, torch.arange(256)[:, None], torch.zeros(256, 1, dtype=torch.bool)
    found = attend(kernels, torch.zeros(256, 1, 1), [own], torch.tensor([-torch.inf]))
    torch.testing.assert_close(found[:, 0], keys, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("heads", "width", "top_k"), [(1, 1, 1), (2, 11, 70), (13, 40, 5)])
def test_a_search_gives_the_head_of_a_stable_sort(kernels, set_threads, dtype, heads, width, top_k):
    """Small whole numbers make every score exact, and many equal."""
    entries, keys = stored(torch.randint(-2, 3, (100 * 14 - 7, width)).float(), dtype)
    counts = torch.tensor([*range(max(0, top_k - 2), top_k + 70), 0, 350, 64, 129])
    tables, pages = torch.tensor([0] * (len(counts) - 4) + [50, 50, 30, 30]), torch.randperm(100)
    queries, weights = (torch.randint(-2, 3, (len(counts), heads, *more)).float() for more in ([width], []))
    index = Index(counts, tables, pages, 7, 14)
    found = search(kernels, queries, weights, entries, index, top_k)
    for row, count in enumerate(counts.tolist()):
        own = keys[pages[tables[row] + torch.arange(count) // 7] * 14 + torch.arange(count) % 7]
        order = (weights[row] @ (queries[row] @ own.T).relu()).argsort(descending=True, stable=True)
        assert found[row].tolist() == sorted(order[:top_k].tolist() if count > top_k else range(top_k))
    set_threads(3)
    assert torch.equal(search(kernels, queries, weights, entries, index, top_k), found)


def test_nothing_is_read_out_of_bounds(kernels):
    entries, queries, one = torch.zeros(12, 4), torch.zeros(1, 2, 4), torch.tensor([[False]])

    def look(count=8, table=0, pages=(0, 1), entries=entries, top_k=2):
        index = Index(torch.tensor([count]), torch.tensor([table]), torch.tensor(pages), 4, 8)
        return search(kernels, queries, torch.zeros(1, 2), entries, index, top_k)

    def mix(slot=11, entries=entries, hidden=one, heads=2):
        return attend(kernels, queries, [(entries, torch.tensor([[slot]]), hidden)], torch.zeros(heads))

    look(), mix()
    for call, wrong in [
        *((look, {"count": count}) for count in (-1, 9)),
        *((look, {"table": table}) for table in (-1, 1)),
        *((look, {"pages": pages}) for pages in ((0, 2), (-1, 0))),
        *((call, {"entries": other}) for call in (look, mix) for other in (entries[:11], torch.zeros(12, 3))),
        (look, {"top_k": 0}),
        (mix, {"slot": -1}),
        (mix, {"hidden": one[:0]}),
        (mix, {"heads": 1}),
    ]:
        with pytest.raises(IndexError):
            call(**wrong)
