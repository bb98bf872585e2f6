"""The compiled layers, beside the same arithmetic in torch, in float64 and without pages."""

import hashlib
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.nn import functional

from workers.engines.torch.kernels import library
from workers.engines.torch.kernels.decoder import Decoder, LayerWeights, Places
from workers.engines.torch.kernels.matrix import Matrix
from workers.engines.torch.kernels.sparse import attend

LAYERS, HIDDEN, INNER, EPS, RESIDUAL = 2, 37, 75, 1e-3, 0.7
LENGTHS = (150, 1, 64, 65)


@dataclass
class Case:
    heads: int = 6
    kv_heads: int = 2
    dim: int = 32
    page_tokens: int = 16
    page_dtype: torch.dtype = torch.float32

    def __post_init__(self):
        self._rng = np.random.Generator(np.random.PCG64(0))
        heads, kv_heads, dim = self.heads, self.kv_heads, self.dim
        norms = [(HIDDEN,), (HIDDEN,), (heads + kv_heads, dim)]
        attention = [((heads + 2 * kv_heads) * dim, HIDDEN), (HIDDEN, heads * dim)]
        matrices = [*attention, (INNER, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER)]
        self.layers = [
            [*(1 + self.noise(*shape) for shape in norms), *(self.noise(*shape) / 2 for shape in matrices)]
            for _ in range(LAYERS)
        ]
        # Each position's input, cosines and sines.
        self.sequences = [[self.noise(n, width) for width in (HIDDEN, dim // 2, dim // 2)] for n in LENGTHS]
        self.table = -(-max(LENGTHS) // self.page_tokens)
        self.pages = torch.from_numpy(self._rng.permutation(self.table * len(LENGTHS)))

    def noise(self, *shape):
        """From integers, so the same on every machine."""
        return torch.from_numpy(self._rng.integers(-128, 128, shape)).float() / 128

    def decoder(self, kernels):
        layers = [LayerWeights(*each[:3], *(Matrix(kernels, w) for w in each[3:])) for each in self.layers]
        shape = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return Decoder(kernels, layers, **shape, eps=EPS, query_scale=0.25, residual_scale=RESIDUAL)

    def cache(self):
        """What was never written is NaN."""
        elements = LAYERS * 2 * self.kv_heads * self.dim * self.page_tokens
        return torch.full((len(self.pages), elements), torch.nan, dtype=self.page_dtype)

    def run(self, kernels, chunk=1000, together=True):
        """Every position's result, end to end."""
        decoder, cache = self.decoder(kernels), self.cache()
        owners = torch.arange(len(LENGTHS)).repeat_interleave(torch.tensor(LENGTHS))
        positions = torch.cat([torch.arange(length) for length in LENGTHS])
        inputs = [torch.cat(parts) for parts in zip(*self.sequences, strict=True)]
        steps, results = positions // chunk + (0 if together else 1000 * owners), torch.empty_like(inputs[0])
        for step in steps.unique():
            (rows,) = (steps == step).nonzero().T
            places, wanted = Places(positions[rows], owners[rows] * self.table, self.pages), rows.argsort()
            wanted = wanted if together else wanted.flip(0)
            results[rows[wanted]] = decoder(*(each[rows] for each in inputs), places, cache, wanted)
        return results

    def expected(self):
        return torch.cat(
            [self._on_torch(*(each.double() for each in parts)) for parts in self.sequences]
        ).float()

    def _on_torch(self, x, cos, sin):
        def norm(x, gain):
            return functional.rms_norm(x, x.shape[-1:], eps=EPS) * gain

        for layer in self.layers:
            attention_norm, mlp_norm, head_norms, qkv, out, gate, up, down = (each.double() for each in layer)
            heads = (norm(x, attention_norm) @ qkv.T).view(len(x), -1, self.dim).transpose(0, 1)
            a, b = norm(heads[: -self.kv_heads], head_norms[:, None]).chunk(2, -1)
            q, k = torch.cat([a * cos - b * sin, b * cos + a * sin], -1).split([self.heads, self.kv_heads])
            k, v = (each.to(self.page_dtype).double() for each in (k, heads[-self.kv_heads :]))
            mixed = functional.scaled_dot_product_attention(
                q, k, v, is_causal=True, scale=0.25, enable_gqa=True
            )
            x = x + RESIDUAL * mixed.transpose(0, 1).flatten(1) @ out.T
            normed = norm(x, mlp_norm)
            x = x + RESIDUAL * (functional.silu(normed @ gate.T) * (normed @ up.T)) @ down.T
        return x


CASES = {
    "in place": {},
    "wide heads, long pages": {"heads": 7, "kv_heads": 1, "dim": 80, "page_tokens": 48},
    "pages longer than a block": {"heads": 2, "dim": 16, "page_tokens": 128},
    "odd": {"heads": 3, "kv_heads": 3, "dim": 22, "page_tokens": 5},
    "least": {"heads": 1, "kv_heads": 1, "dim": 2, "page_tokens": 1},
    "bfloat16": {"page_dtype": torch.bfloat16},
    "odd float16": {"dim": 18, "page_tokens": 7, "page_dtype": torch.float16},
}


@pytest.mark.parametrize("name", CASES)
def test_layers_equal_torchs_and_ignore_chunks_and_batches(kernels, name):
    case = Case(**CASES[name])
    whole = case.run(kernels)
    errors = (whole - case.expected()).abs()
    # A key midway between two 16-bit numbers may round to either.
    assert errors.median() < 2e-4 and errors.max() < (1e-3 if case.page_dtype == torch.float32 else 0.1)
    for chunk, together in [(1, True), (7, True), (61, False)]:
        assert torch.equal(case.run(kernels, chunk, together), whole)


def test_threads_keep_the_bits(kernels, set_threads):
    alone = Case().run(kernels)
    set_threads(3)
    assert torch.equal(Case().run(kernels), alone)


def test_the_version_names_the_bits_of_every_instruction_set(kernels):
    """If this fails after a change to the C, raise `library.VERSION`, and put it here with the new digest."""
    results = [Case(**settings).run(kernels) for settings in CASES.values()]
    noise, slots = Case().noise, torch.arange(300).view(3, 100)
    results.append(attend(kernels, noise(3, 7, 40), [(noise(300, 40), slots, slots % 7 == 0)], noise(7)))
    digest = hashlib.sha256(b"".join(result.numpy().tobytes() for result in results)).hexdigest()[:16]
    assert (library.VERSION, digest) == ("1", "550d1dcf7fa34d05")


@pytest.mark.parametrize("name", ["in place", "bfloat16", "odd float16"])
def test_nan_reaches_the_later_tokens_and_no_others(kernels, name):
    case = Case(**CASES[name])
    case.sequences[0][0][71, 3] = torch.nan
    spoiled = case.run(kernels).isnan()
    assert spoiled[71:150].all() and not spoiled[:71].any() and not spoiled[150:].any()


@pytest.mark.parametrize("half", ["keys", "values"])
def test_one_nan_in_a_page_reaches_the_result(kernels, half):
    case = Case()
    decoder, cache, (x, cos, sin) = case.decoder(kernels), case.cache().zero_(), case.sequences[1]
    places = Places(torch.tensor([100]), torch.tensor([0]), case.pages)
    assert decoder(x.clone(), cos, sin, places, cache, torch.tensor([0])).isfinite().all()
    cache.view(len(cache), LAYERS, 2, -1)[case.pages[2], -1, int(half == "values"), 77] = torch.nan
    assert decoder(x.clone(), cos, sin, places, cache, torch.tensor([0])).isnan().all()


@pytest.mark.parametrize(
    "wrong",
    [
        {"positions": [-1]},
        {"positions": [32]},
        {"positions": [2**63 - 1]},
        {"positions": [0, 1]},
        {"tables": [-1]},
        {"tables": [1]},
        {"pages": [0, -1]},
        {"pages": [40, 0]},
        {"wanted": [1]},
        {"x": [[0.0] * (HIDDEN - 1)]},
        {"cos": [[0.0]]},
        {"cache": [[0.0]] * 40},
    ],
    ids=lambda wrong: str(wrong)[:24],
)
def test_nothing_is_read_or_written_out_of_bounds(kernels, wrong):
    case = Case()
    right = dict(zip(("x", "cos", "sin"), case.sequences[1], strict=True)) | {"cache": case.cache()}
    right |= {"positions": [31], "tables": [0], "pages": [0, 39], "wanted": [0]}

    def call(given):
        x, cos, sin, cache, *places, wanted = map(torch.as_tensor, given.values())
        return case.decoder(kernels)(x, cos, sin, Places(*places), cache, wanted)

    call(right)
    with pytest.raises(IndexError):
        call(right | wrong)


@pytest.mark.parametrize(
    "wrong", [{"heads": 4}, {"kv_heads": 4}, {"dim": 31}, {"dim": 2048}, {"page_tokens": 0}]
)
def test_weights_of_another_shape_are_refused(kernels, wrong):
    case = Case()
    vars(case).update(wrong)
    with pytest.raises(IndexError):
        case.decoder(kernels)
