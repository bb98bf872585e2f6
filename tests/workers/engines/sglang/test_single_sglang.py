"""SmolLM2 through a prefill and a decode worker, beside SGLang by itself."""

import asyncio
import json
import os
import subprocess
import sys

import pytest
from tokenizers import Tokenizer

from tests.support.engines import request
from tests.support.paths import ROOT
from tests.support.sglang_workers import model_package, needs_sglang, worker_config, workers
from workers.checkpoint.files import locate

pytestmark = [needs_sglang, pytest.mark.full]

TOKENS = 12
TEXT = (
    "The harbour was quiet that morning, and the boats lay still while the fishermen mended their nets. " * 9
)


async def test_sixteen_at_once_have_the_tokens_and_logprobs_of_a_single_sglang(tmp_path):
    model = locate("HuggingFaceTB/SmolLM2-135M-Instruct", weights=True).path
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    lengths = [1, 2, 5, 15, 16, 17, 24, 31, 32, 33, 47, 63, 64, 65, 100, 140]
    prompts = [tokenizer.encode(f"{length}. {TEXT}").ids[:length] for length in lengths]
    (file := tmp_path / "prompts.json").write_text(json.dumps(prompts))
    command = [sys.executable, "-m", "tests.support.single_sglang", model, file, str(TOKENS)]
    single = asyncio.to_thread(
        subprocess.run, command, check=True, cwd=ROOT, env=os.environ | model_package()
    )

    async def through_baton():
        configs = (
            worker_config(role, model, handoff={"silence_seconds": 60}) for role in ("prefill", "decode")
        )
        async with workers(*configs) as (source, sink):
            answers = await asyncio.gather(*(sink.ask(request(prompt, TOKENS), source) for prompt in prompts))
            assert await sink.metric("baton_handoffs_total", outcome="committed") == len(prompts)
            assert await sink.metric("baton_prompt_tokens_total") == 0
            return answers

    answers, _ = await asyncio.gather(through_baton(), single)
    for answer, rows in zip(answers, json.loads(file.read_text()), strict=True):
        assert answer.tokens == [token for _, token, _ in rows]
        assert answer.logprobs == pytest.approx([logprob for logprob, _, _ in rows], abs=1e-3)
