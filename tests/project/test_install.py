"""A copy that install.sh has installed outside the checkout works, with the dependencies that it got."""

import json
import os
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support import cluster
from tests.support.collector import collector
from tests.support.dependencies import PACKAGES
from tests.support.paths import ROOT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture
def venv(monkeypatch, tmp_path):
    """The installed copy's environment. What the test starts has no way to the checkout."""
    if "INSTALLED_VENV" not in os.environ:
        pytest.skip("needs an installed copy: run `make test-install`")
    path = Path(os.environ["INSTALLED_VENV"]).resolve()
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cluster, "BATON", str(path / "bin" / "baton"))
    return path


def output(*command):
    return subprocess.check_output(command, env=cluster.environment(), text=True)


def files(root):
    paths = (path for package in PACKAGES for path in (root / package).rglob("*"))
    return {
        path.relative_to(root): path.read_bytes()
        for path in paths
        if path.is_file() and path.suffix not in (".pyc", ".so")
    }


def test_it_has_the_files_of_the_checkout_and_no_others(venv):
    found = output(venv / "bin" / "python", "-c", "import orchestrator; print(orchestrator.__path__[0])")
    site = Path(found.strip()).resolve().parent
    assert site.is_relative_to(venv)
    installed, source = files(site), files(ROOT)
    assert installed.keys() == source.keys()
    assert [path for path in source if installed[path] != source[path]] == []


def test_the_commands_that_need_no_server(venv):
    assert "--handoff" in output(cluster.BATON, "serve", "--help")
    output(cluster.BATON, "tiny-model", "v4", "tiny")
    assert "index_k" in output(cluster.BATON, "layout", "tiny")


def test_it_answers_a_chat_through_a_handoff(venv):
    ask = {"model": "test", "messages": QUESTION, "temperature": 0, "max_tokens": 16}
    schema = {"name": "city", "schema": {"enum": ["Paris"]}}
    with (
        collector() as (variables, spans),
        cluster.serve(MODEL, embedded=True, env=variables, dtype="float32", cache_tokens=1024) as baton,
    ):
        create = baton.openai().chat.completions.create
        reply = create(**ask)
        assert "Paris" in reply.choices[0].message.content
        assert baton.metric("baton_prompt_tokens_total", role="prefill") == reply.usage.prompt_tokens - 1
        assert baton.metric("baton_prompt_tokens_total", role="decode") == 1

        # Each of these needs a dependency that a plain chat does not.
        chunks = create(**ask, stream=True, response_format={"type": "json_schema", "json_schema": schema})
        assert json.loads("".join(chunk.choices[0].delta.content or "" for chunk in chunks)) == "Paris"
        assert "/v1/chat/completions" in baton.http.get("/openapi.json").json()["paths"]
        assert "prefill" in output(cluster.BATON, "status", "--url", baton.url)
        cluster.wait_for(lambda: spans, "a span")

        processes = psutil.Process(baton.process.pid).children(recursive=True)
        mapped = {Path(each.path) for process in processes for each in process.memory_maps()}
        torches = [path for path in mapped if path.name == "libtorch_cpu.so"]
        assert torches and all(path.is_relative_to(venv) for path in torches)
        kernels = [path for path in mapped if path.parent.match("workers/engines/torch/kernels")]
        assert kernels and all(path.is_relative_to(venv) for path in kernels)
