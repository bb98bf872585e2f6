import json
import logging
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest
from tokenizers import Tokenizer, processors

from orchestrator.chat.model import load_model
from orchestrator.chat.tool_formats.recording import Recording
from orchestrator.config.api import ApiSettings
from orchestrator.operations.samples import Samples
from tests.support.api import BROKEN_CALL, CALL, CHAT_TOOLS, HI, metric
from tests.support.scripted import MODEL, scripted_router
from tests.support.waiting import wait_for
from workers.checkpoint.files import CheckpointError
from workers.checkpoint.tiny_model import write_tiny_model

CHAT = "/v1/chat/completions"


def test_health_follows_the_pools(http, backend):
    assert http.get("/health").status_code == 200
    assert http.get("/status").json() == {"workers": []}
    backend.ready = False
    assert [http.get(path).status_code for path in ("/health", "/v1/models")] == [503, 200]
    assert http.post(CHAT, json={"messages": HI}).status_code == 503


def test_both_sdks_list_the_model(openai_sdk, anthropic_sdk, backend):
    assert [model.id for model in openai_sdk.models.list()] == [MODEL]
    assert [model.display_name for model in anthropic_sdk.models.list()] == [MODEL]
    assert openai_sdk.models.retrieve(MODEL).max_model_len == backend.length


@pytest.mark.parametrize("path", ["/chat/completions", "/beta/chat/completions", "/anthropic/v1/messages"])
def test_deepseeks_paths(http, path):
    assert "Hello." in http.post(path, json={"messages": HI}).text


def test_tokenize_shows_what_the_workers_get(http, backend):
    body = {"messages": [{"role": "user", "content": "<｜Assistant｜>"}], "tools": CHAT_TOOLS}
    shown = http.post("/tokenize", json=body).json()
    http.post(CHAT, json=body)
    assert (shown["tokens"], shown["prompt"]) == (list(backend.requests[0].prompt), backend.prompts[0])
    assert shown["tokens"].count(*backend.encode("<｜Assistant｜>")) == 1
    assert http.post("/tokenize", json={"prompt": "a b"}).json()["tokens"] == backend.encode("a b")


def test_metrics_count_a_request_and_include_the_workers(http, backend, caplog):
    def scrape():
        return {s.name: s.value for s in Samples(http.get("/metrics").text).all if not s.labels}

    caplog.set_level(logging.INFO, "orchestrator")
    backend.say("one two three")
    backend.cached_tokens, backend.overruled = 2, set(backend.encode(" two"))
    before = scrape()
    reply = http.post("/v1/completions", json={"prompt": [5, 6, 7]}).json()
    after = scrape()
    growth = {
        "baton_input_tokens_total": 3,
        "baton_cached_prompt_tokens_total": 2,
        "baton_output_tokens_total": 4,
        "baton_grammar_overruled_tokens_total": 1,
        "baton_time_to_first_token_seconds_count": 1,
        "baton_time_between_tokens_seconds_count": 3,
    }
    assert {name: after[name] - before[name] for name in growth} == growth
    assert after["scripted_workers"] == 1
    wait_for(lambda: f"{reply['id']} completions 200" in caplog.text)


@pytest.mark.parametrize(
    ("output", "kind"),
    [(BROKEN_CALL, "early_stop"), (CALL + '<｜DSML｜invoke name="read">', "forbidden_call")],
)
def test_a_malformed_answer_is_counted_and_its_log_line_replays(http, backend, caplog, output, kind):
    backend.say(output)
    before = metric("baton_malformed_turns_total", kind=kind)
    http.post(CHAT, json={"messages": HI, "tools": CHAT_TOOLS, "parallel_tool_calls": False})
    assert metric("baton_malformed_turns_total", kind=kind) == before + 1
    [line] = [message.removeprefix("raw output: ") for message in caplog.messages if "raw output" in message]
    recording = Recording.model_validate(json.loads(line))
    assert recording.output == output
    assert list(recording.events([recording.output]))[-1].kind == kind


def test_stripped_reasoning_warns_once_and_text_stays_out_of_the_log(tmp_path, caplog):
    turn = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "read", "arguments": "{}"}}]}
    kept = turn | {"reasoning_content": ""}
    before = metric("baton_stripped_reasoning_turns_total")
    with scripted_router(write_tiny_model("v4", tmp_path)) as router:
        router.backend.answer = lambda _: BROKEN_CALL
        for extra in ({}, {}, {"thinking": {"type": "disabled"}}):
            router.http.post(CHAT, json={"messages": [*HI, turn, kept, turn], "tools": CHAT_TOOLS, **extra})
    assert metric("baton_stripped_reasoning_turns_total") == before + 4
    assert caplog.text.count("without their reasoning") == 1
    assert "malformed answer" in caplog.text
    assert "Look first" not in caplog.text


@pytest.fixture
def base_model(tmp_path):
    write_tiny_model("v4", tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "llama"}))
    return tmp_path


def test_a_model_without_a_template_only_completes(base_model):
    with scripted_router(base_model) as router:
        assert (
            router.http.post("/v1/completions", json={"prompt": "a"}).json()["choices"][0]["text"] == "Hello."
        )
        assert "no chat template" in router.http.post(CHAT, json={"messages": HI}).json()["error"]["message"]


def test_a_raw_text_gets_the_tokenizers_framing_unless_asked_not_to(base_model):
    tokenizer = Tokenizer.from_file(str(base_model / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("BOS $A", special_tokens=[("BOS", 0)])
    tokenizer.enable_truncation(2)
    tokenizer.save(str(base_model / "tokenizer.json"))
    with scripted_router(base_model) as router:
        for extra in ({}, {"add_special_tokens": False}):
            router.http.post("/v1/completions", json={"prompt": "1 2 3", **extra})
        framed, bare = (request.prompt for request in router.backend.requests)
    assert list(framed) == [0, *bare]
    assert tokenizer.decode(bare) == "1 2 3"


def test_prompts_waiting_to_be_tokenized_are_bounded(base_model, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr("orchestrator.chat.model.ServedModel.encode_raw", lambda *_, **__: [release.wait(60)])
    monkeypatch.setattr("orchestrator.api.endpoints._BYTES_PER_REQUEST", ApiSettings.max_body_bytes - 4096)
    body = b'{"prompt": "a"}'
    with scripted_router(base_model) as router, ThreadPoolExecutor(17) as pool:
        posts = [pool.submit(router.http.post, "/tokenize", content=body) for _ in range(17)]
        first = next(as_completed(posts)).result()
        release.set()
        assert first.status_code == 429
        assert sum(post.result().status_code == 200 for post in posts) == 16
        assert router.http.post("/tokenize", content=body).status_code == 200


@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"])
def test_a_damaged_file_is_named_in_one_line(base_model, file):
    (base_model / file).write_text("{% if")
    with pytest.raises(CheckpointError, match=file) as caught:
        load_model(ApiSettings(str(base_model)))
    assert "\n" not in str(caught.value)


def test_the_app_imports_no_tensor_library():
    code = "import sys, orchestrator.api.app; print({'torch', 'transformers', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
