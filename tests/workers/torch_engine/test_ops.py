"""The blocks of deterministic mode keep their bits, also where the libraries below them do not."""

import pytest
import torch
from torch.nn import functional

from workers.torch_engine import ops
from workers.torch_engine.models.base import ModelOptions


@pytest.mark.parametrize("name", ["silu", "sigmoid", "softplus"])
def test_activations(name):
    x = torch.linspace(-110, 110, 1001) ** 3 / 110**2
    ours = getattr(ops, name)
    torch.testing.assert_close(ours(x), getattr(functional, name)(x))
    assert torch.equal(ours(x), torch.cat([ours(part) for part in x.split(7)]))


@pytest.mark.parametrize("fickle", [False, True])
def test_a_linear_row_ignores_its_batch(monkeypatch, fickle):
    if fickle:
        product = ops.Linear.product
        monkeypatch.setattr(ops, "_agrees_with_tiles", {})
        monkeypatch.setattr(
            ops.Linear, "product", lambda self, x, activate: product(self, x, activate) + 1e-5 * (len(x) < 4)
        )
    torch.manual_seed(0)
    weight, bias, x = torch.randn(50, 300), torch.randn(50), torch.randn(70, 300)
    linear = ops.Linear(weight, bias, ModelOptions(torch.float32, torch.device("cpu"), deterministic=True))
    torch.testing.assert_close(linear(x), functional.linear(x, weight, bias), atol=1e-3, rtol=0)
    for rows in (1, 3, 16, 33):
        assert torch.equal(torch.cat([linear(part) for part in x.split(rows)]), linear(x))
        activated = [linear(part, activate=True) for part in x.split(rows)]
        assert torch.equal(torch.cat(activated), linear(x, activate=True))


def test_an_ordered_product_ignores_shape_and_padding():
    torch.manual_seed(0)
    a, b = torch.randn(2, 24, 100), torch.randn(2, 100, 48)
    whole = ops.ordered_matmul(a, b)
    torch.testing.assert_close(whole, a @ b, atol=1e-4, rtol=0)
    assert torch.equal(ops.ordered_matmul(a[:1, :1], b[:1, :, :5]), whole[:1, :1, :5])
    assert torch.equal(
        ops.ordered_matmul(functional.pad(a, (300, 300)), functional.pad(b, (0, 0, 300, 300))), whole
    )
