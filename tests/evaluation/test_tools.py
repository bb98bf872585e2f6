"""lm-eval and `vllm bench serve`, as their users run them, against a real model."""

import json
import subprocess

import pytest
import yaml

from tests.support.cluster import environment, serve
from tests.support.oracle import distributions
from tests.support.paths import ROOT
from workers.checkpoint.files import locate

pytestmark = pytest.mark.full

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LM_EVAL = ROOT / ".tools/lm-eval/bin/lm_eval"
VLLM = ROOT / ".venv-vllm/bin/vllm"
ITEMS = [
    {"text": "The capital of France is", "choices": ["Paris", "a kind of cheese", "Rome"], "label": 0},
    {"text": "One, two, three,", "choices": ["seven", "four, five", "café"], "label": 1},
    {"text": "Tides are mostly caused by the", "choices": ["price of bread", "Moon"], "label": 1},
]


@pytest.fixture(scope="module")
def baton():
    """Under another name, so that a tool must find the tokenizer by the model's `root`."""
    with serve(MODEL, dtype="float32", cache_tokens=4096, served_model_name="small") as baton:
        yield baton


def run(*command, home):
    offline = {"HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": str(home), "VLLM_NO_USAGE_STATS": "1"}
    done = subprocess.run(command, cwd=home, env=environment() | offline, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.skipif(not LM_EVAL.exists(), reason="needs lm-eval: run `make install-lm-eval`")
def test_lm_evals_loglikelihoods_are_those_of_transformers(baton, tmp_path):
    from tokenizers import Tokenizer

    (tmp_path / "items.jsonl").write_text("\n".join(map(json.dumps, ITEMS)))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "items.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "local.yaml").write_text(yaml.safe_dump(task))
    run(
        *(LM_EVAL, "--model", "local-completions", "--batch_size", "4"),
        *("--model_args", f"model=small,tokenizer={MODEL},base_url={baton.url}/v1/completions"),
        *("--tasks", tmp_path / "local.yaml", "--log_samples", "--output_path", tmp_path / "out"),
        home=tmp_path,
    )
    (log,) = tmp_path.glob("out/**/samples_*.jsonl")
    tokenizer = Tokenizer.from_file(str(locate(MODEL, weights=False).path / "tokenizer.json"))
    verdicts = []
    for item, sample in zip(ITEMS, map(json.loads, log.read_text().splitlines()), strict=True):
        context = tokenizer.encode(item["text"]).ids
        for choice, (score, is_greedy) in zip(item["choices"], sample["filtered_resps"], strict=True):
            rest = tokenizer.encode(f"{item['text']} {choice}").ids[len(context) :]
            expected = distributions(MODEL, context, rest)
            assert float(score) == pytest.approx(expected[range(len(rest)), rest].sum().item(), abs=2e-3)
            assert str(is_greedy) == str(expected.argmax(-1).tolist() == rest)
            verdicts.append(str(is_greedy))
    assert set(verdicts) == {"True", "False"}


@pytest.mark.skipif(not VLLM.exists(), reason="needs vLLM: run `make install-vllm`")
@pytest.mark.parametrize(("backend", "path"), [("vllm", "completions"), ("openai-chat", "chat/completions")])
def test_vllm_bench_serve_completes_every_request(baton, tmp_path, backend, path):
    """The prompts are long enough that some wait for over a second, and get a comment first."""
    run(
        *(VLLM, "bench", "serve", "--base-url", baton.url, "--backend", backend, "--endpoint", f"/v1/{path}"),
        *("--dataset-name", "random", "--random-input-len", "200", "--random-output-len", "6"),
        *(
            "--num-prompts",
            "4",
            "--min-p",
            "0.1",
            "--save-detailed",
            "--save-result",
            "--result-filename",
            "result.json",
        ),
        home=tmp_path,
    )
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["completed"], result["failed"], result["total_output_tokens"]) == (4, 0, 4 * 6), result[
        "errors"
    ]
