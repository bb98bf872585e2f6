"""Workers on the Python source of the official vLLM 0.35, over the CPU build's compiled kernels.

Its model runner has the V2 interface, as on a GPU, so here vLLM's own sampler draws and resumes.
"""

import asyncio
import sys
import zipfile
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.engines import random_tokens, request
from tests.support.vllm_workers import needs_vllm, worker_config, worker_process, write_hybrid
from workers.request import Sampling

pytestmark = [needs_vllm, pytest.mark.full, pytest.mark.timeout(1800)]


def official_source():
    folder = Path(sys.prefix, "official")
    source = folder / "source"
    if not source.exists():
        (wheel,) = folder.glob("vllm-0.35.*.whl")
        unpacked = folder / "unpacking"
        with zipfile.ZipFile(wheel) as archive:
            names = [name for name in archive.namelist() if name.startswith("vllm/") and name.endswith(".py")]
            archive.extractall(unpacked, names)
        for library in Path(find_spec("vllm").origin).parent.glob("*.so"):
            (unpacked / "vllm" / library.name).symlink_to(library)
        unpacked.rename(source)
    return source


async def test_handoffs_sampling_grammar_and_resuming(tmp_path, capfd):
    model, environment = write_hybrid(tmp_path), {"PYTHONPATH": str(official_source())}
    async with (
        worker_process(worker_config("prefill", model), environment) as source_ready,
        worker_process(worker_config("decode", model), environment) as sink_ready,
    ):
        source, sink = await source_ready(), await sink_ready()
        blocks = await sink.idle()
        asked = [request(random_tokens(length)) for length in (2, 33, 49, 130, 300)]
        sampling = Sampling(1.2, 50, 0.95, 0.5, 0.7, 1.2, {70: 2.0}, seed=2**64 - 1, logprobs=2)
        for seed, grammar in enumerate((None, "start: /([a-f]{5}[0-9]{3}){3}/")):
            asked.append(request(random_tokens(200, seed), 24, sampling, grammar=grammar))

        answers = await asyncio.gather(*(sink.ask(one, source) for one in asked))
        assert await sink.metric("baton_prompt_tokens_total") == len(asked)
        for one, answer in zip(asked, answers, strict=True):
            alone = await sink.ask(replace(one, salt=b"alone"))
            assert answer.tokens == alone.tokens
            assert answer.logprobs == pytest.approx(alone.logprobs, abs=1e-4)
            rest = await sink.ask(replace(one, generated=answer.tokens[:5], salt=b"resumed"), source)
            assert (rest.tokens, rest.finish) == (answer.tokens[5:], answer.finish)
        assert await sink.idle() == await source.idle() == blocks
    assert capfd.readouterr().err.count("engine (v0.35.") == 2
