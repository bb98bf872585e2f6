import pytest
import torch

from transfer.pages.layout import Role
from workers.engines.torch.batch import Batch, Chunk, Table
from workers.engines.torch.models.deepseek.pages import ForwardContext, Paged, Vectors
from workers.engines.torch.options import ModelOptions


@pytest.mark.parametrize(("index_dtype", "precision"), [("auto", 0), ("bfloat16", 2**-8), ("fp8", 2**-4)])
def test_keys_of_any_size_come_back_within_their_precision(index_dtype, precision):
    options = ModelOptions(torch.float32, torch.device("cpu"), 4, index_dtype)
    vectors = Vectors("index_k", Role.INDEX_K, 2, 11, options)
    rows, pool = torch.arange(6), torch.zeros(3, vectors.plane.page_bytes, dtype=torch.uint8)
    table = Table(torch.tensor([2, 0]), *torch.tensor([[0], [0], [2]]))
    batch = Batch(rows, rows, rows * 0, [Chunk(0, 0, 6)], {"index_k": table}, rows)
    paged = Paged(vectors, ForwardContext(batch, {"index_k": pool}, options))
    sizes = torch.tensor([0, 1e-6, 1e-2, 1, 1e3, 1e9])[:, None]
    keys = (torch.rand(6, 11, generator=torch.Generator().manual_seed(0)) - 1.1) * sizes

    paged.write(1, paged.new_slots(), keys)

    torch.testing.assert_close(paged.read(1, paged.new_slots()), keys, rtol=precision, atol=0)
    assert not paged.read(0, paged.new_slots()).any()
    assert not pool[1].any()
