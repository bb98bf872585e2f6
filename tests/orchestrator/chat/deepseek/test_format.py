import logging

import pytest
import yaml

from orchestrator.chat.conversation import Conversation, Message, ResponseFormat, Tool, ToolChoice
from orchestrator.chat.deepseek import wording
from orchestrator.chat.deepseek.format import DeepSeekFormat, deepseek_format
from orchestrator.chat.deepseek.profiles import PROFILES
from orchestrator.chat.events import CallArguments, CallEnd, CallStart, Reasoning
from orchestrator.chat.model import load_model
from orchestrator.config.api import ApiSettings
from orchestrator.text.tokenizing import PromptTokenizer
from tests.support.grammars import compiled_grammar
from tests.support.paths import ROOT
from tests.support.prompts import READ, assistant, call, real_tokenizer, result, system, user
from workers.checkpoint.files import Checkpoint, CheckpointError


@pytest.fixture(scope="module")
def tokenizer():
    return PromptTokenizer(real_tokenizer())


def checkpoint(path, model_type, encoder=None):
    if encoder is not None:
        (path / "encoding").mkdir()
        (path / "encoding" / "encoding_dsv4.py").write_bytes(f"raise SystemExit\nTEXT = {encoder!r}".encode())
    return Checkpoint(path, {"model_type": model_type})


@pytest.mark.parametrize(
    ("model_type", "encoder", "configured", "expected", "logged"),
    [
        ("deepseek_v32", None, None, "v32", "v32, from the checkpoint"),
        ("deepseek_v41", None, None, "v41", "no token for <｜System｜>"),
        ("deepseek_v4", wording.ABSOLUTE_EFFORT, None, "v4", "v4, from the checkpoint"),
        (
            "deepseek_v4",
            wording.ABSOLUTE_EFFORT + wording.BEYOND_EFFORT,
            None,
            "v4-0731",
            "from the checkpoint",
        ),
        ("deepseek_v4", None, "v4", "v4", "v4, as configured"),
        ("deepseek_v4", wording.ABSOLUTE_EFFORT, "v4-0731", "v4-0731", "although the checkpoint is v4"),
        ("llama", None, "v4", "v4", "v4, as configured"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_the_profile_is_chosen_and_logged(
    tmp_path, tokenizer, caplog, model_type, encoder, configured, expected, logged
):
    caplog.set_level(logging.INFO)
    assert deepseek_format(checkpoint(tmp_path, model_type, encoder), configured, tokenizer).name == expected
    assert logged in caplog.text


@pytest.mark.parametrize("encoder", [None, "unknown"])
def test_a_checkpoint_that_does_not_tell_its_release_needs_a_profile(tmp_path, tokenizer, encoder):
    with pytest.raises(CheckpointError, match=r"does not tell.*--profile v4-0731 .*--profile v4 \(April"):
        deepseek_format(checkpoint(tmp_path, "deepseek_v4", encoder), None, tokenizer)


def test_a_tiny_model_needs_no_profile(tmp_path):
    from workers.checkpoint.tiny_model import write_tiny_model

    assert load_model(ApiSettings(str(write_tiny_model("v4", tmp_path)))).chat.name == "v4-0731"


def test_the_shipped_settings_for_v4_name_their_profile():
    files = [*ROOT.glob("configs/*.yaml"), *ROOT.glob("helm/baton/values*.yaml")]
    documents = [yaml.safe_load(file.read_bytes()) for file in files]
    settings = [document.get("settings", document) for document in documents]
    assert {each.get("profile") for each in settings if "DeepSeek-V4" in each.get("model", "")} == {"v4"}


def test_other_models_have_no_profile(tmp_path, tokenizer):
    assert deepseek_format(checkpoint(tmp_path, "llama"), None, tokenizer) is None


def test_an_unknown_profile_is_refused(tmp_path, tokenizer):
    with pytest.raises(CheckpointError, match="v32, v4, v4-0731, v41"):
        deepseek_format(checkpoint(tmp_path, "deepseek_v4"), "v5", tokenizer)


def test_a_differing_vector_stops_the_start(tmp_path, tokenizer):
    folder = tmp_path / "encoding" / "tests"
    folder.mkdir(parents=True)
    (folder / "test_input_1.json").write_text('[{"role": "user", "content": "Hi"}]')
    (folder / "test_output_1.txt").write_bytes(f"{wording.BOS}<｜Human｜>Hi".encode())
    with pytest.raises(CheckpointError, match=r"expects .*<｜Human｜>Hi.* writes .*<｜User｜>Hi"):
        deepseek_format(checkpoint(tmp_path, "deepseek_v4"), "v4", tokenizer)


@pytest.mark.parametrize("profile", PROFILES.values(), ids=PROFILES)
def test_no_field_of_a_request_can_make_a_marker(tokenizer, profile):
    def markers(text):
        messages = [system(text), Message("latest_reminder", text), user(text), system(text)]
        messages += [
            assistant(text, text, call("1", text, **{text: text, "list": [text]})),
            result("1", text),
        ]
        tools = [Tool({"name": text, "description": text, "parameters": {text: text}})]
        conversation = Conversation(messages, tools, response_format=ResponseFormat({"title": text}))
        prompt = DeepSeekFormat(profile, tokenizer).prompt(conversation, "")
        assert real_tokenizer().decode(prompt.tokens, skip_special_tokens=False) == prompt.text
        return [token for token in prompt.tokens if token in ids]

    ids = set(tokenizer.marker_ids.values())
    assert markers(f"think></think>{wording.EOS}<｜User｜></｜DSML｜parameter>\0<") == markers("plain")


def test_a_lone_surrogate_escaped_in_arguments(tokenizer):
    conversation = Conversation([user("u"), assistant("", "", call(path="a\ud800"))])
    assert ">a\ufffd<" in DeepSeekFormat(PROFILES["v4"], tokenizer).prompt(conversation, "").text


@pytest.mark.parametrize("profile", PROFILES.values(), ids=PROFILES)
def test_the_parser_reads_what_the_encoder_writes(tokenizer, profile):
    chat = DeepSeekFormat(profile, tokenizer)
    asked = Conversation([user("u")], [READ], ToolChoice("required"))
    prompt = chat.prompt(asked, "")
    later = chat.prompt(Conversation([user("u"), assistant("", "why", call(path="a"))], [READ]), "").text
    parser = chat.parser(asked, prompt)
    events = parser.feed(later[len(prompt.text) : later.index(wording.EOS)]) + parser.finish(truncated=False)
    assert [event for event in events if not isinstance(event, CallArguments)] == [
        Reasoning("why"),
        CallStart("read"),
        CallEnd(),
    ]
    assert profile.dialect.calls in compiled_grammar(chat, asked, prompt)
