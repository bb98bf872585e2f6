"""The blocks of deterministic mode keep their bits, also where the libraries below them do not."""

import pytest
import torch
from torch.nn import functional

from workers.engines.torch.kernels.half_weights import HalfWeight
from workers.engines.torch.layers import ops
from workers.engines.torch.options import ModelOptions

EXACT = ModelOptions(torch.float32, torch.device("cpu"), deterministic=True)
x86_only = pytest.mark.skipif(torch.backends.quantized.engine != "x86", reason="the kernel is for x86")


@pytest.fixture(autouse=True)
def features(monkeypatch):
    """So that every x86 processor tests the kernel for 16-bit weights."""
    found = {**torch.cpu.get_capabilities(), "clwb": True}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: found)
    return found


@pytest.mark.parametrize("name", ["silu", "sigmoid", "softplus"])
def test_activations(name):
    x = torch.linspace(-110, 110, 1001) ** 3 / 110**2
    ours = getattr(ops, name)
    torch.testing.assert_close(ours(x), getattr(functional, name)(x))
    assert torch.equal(ours(x), torch.cat([ours(part) for part in x.split(7)]))


@pytest.mark.parametrize("saved_as", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fickle", [False, True])
def test_a_linear_row_ignores_its_batch(monkeypatch, fickle, saved_as):
    if fickle:
        product = ops.Linear.product
        monkeypatch.setattr(ops, "_agrees_with_tiles", {})
        monkeypatch.setattr(
            ops.Linear, "product", lambda self, x, activate: product(self, x, activate) + 1e-5 * (len(x) < 8)
        )
    torch.manual_seed(0)
    weight, bias, x = torch.randn(50, 300).to(saved_as).float(), torch.randn(50), torch.randn(250, 300)
    linear = ops.Linear(weight, bias, EXACT)
    torch.testing.assert_close(linear(x), functional.linear(x, weight, bias), atol=1e-3, rtol=0)
    for rows in (1, 2, 3, 7, 13, 16, 33, 121, 122, 241):
        assert torch.equal(torch.cat([linear(part) for part in x.split(rows)]), linear(x))
        activated = [linear(part, activate=True) for part in x.split(rows)]
        assert torch.equal(torch.cat(activated), linear(x, activate=True))


@x86_only
@pytest.mark.parametrize("saved_as", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [1e-4, 1, 1e3])
def test_half_weights_and_their_inputs_keep_every_bit(saved_as, size):
    torch.manual_seed(0)
    weight = (torch.randn(50, 300) * size).to(saved_as).float()
    x = torch.randn(300) * 1e6  # Past float16's range and precision.
    linear = ops.Linear(weight, None, EXACT)
    assert linear._half
    assert torch.equal(linear(torch.diag(x)), x[:, None] * weight.T)


@x86_only
@pytest.mark.parametrize(
    ("sse4a", "clwb", "half"), [(True, False, False), (True, True, True), (False, False, True)]
)
def test_only_early_amd_processors_keep_32_bits(features, sse4a, clwb, half):
    features.update(sse4a=sse4a, clwb=clwb)
    assert bool(HalfWeight.of(torch.ones(50, 300), None)) == half


@pytest.mark.parametrize("misfit", [1 + 2**-12, 2**-50, float("inf"), float("nan")])
def test_a_weight_that_16_bits_would_change_stays_in_32(misfit):
    weight = torch.ones(50, 300)
    weight[7, 9] = misfit
    assert HalfWeight.of(weight, None) is None
    found = ops.Linear(weight, None, EXACT)(torch.eye(300))[9]
    torch.testing.assert_close(found, weight[:, 9], atol=0, rtol=0, equal_nan=True)


def test_an_ordered_product_ignores_shape_and_padding():
    torch.manual_seed(0)
    a, b = torch.randn(2, 24, 100), torch.randn(2, 100, 48)
    whole = ops.ordered_matmul(a, b)
    torch.testing.assert_close(whole, a @ b, atol=1e-4, rtol=0)
    assert torch.equal(ops.ordered_matmul(a[:1, :1], b[:1, :, :5]), whole[:1, :1, :5])
    assert torch.equal(
        ops.ordered_matmul(functional.pad(a, (300, 300)), functional.pad(b, (0, 0, 300, 300))), whole
    )
