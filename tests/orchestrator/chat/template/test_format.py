import json

import pytest
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from orchestrator.api.translate import conversation_for
from orchestrator.chat.conversation import Conversation, Message, ResponseFormat
from orchestrator.chat.events import Content, Reasoning
from orchestrator.chat.model import load_model
from orchestrator.chat.template.format import TemplateFormat
from orchestrator.config.api import ApiSettings
from orchestrator.config.errors import InvalidRequest
from orchestrator.text.tokenizing import PromptTokenizer
from tests.support.grammars import compiled_grammar
from tests.support.templates import chat_of, markers_in, prompt_for, say, write_template_folder
from workers.checkpoint.files import locate

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HI = [Message("user", "Hi")]


@pytest.fixture(scope="module")
def smol():
    return load_model(ApiSettings(SMOL))


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.from_file(str(locate(SMOL, weights=False).path / "tokenizer.json"))


def small_format(source):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_tokens(["[END]", "<think>", "</think>"])
    return TemplateFormat(source, {"eos_token": "[END]"}, PromptTokenizer(tokenizer))


@pytest.mark.parametrize("continues", [False, True])
def test_the_prompt_is_that_of_transformers(smol, continues):
    from transformers import AutoTokenizer

    turns = [("system", "Be <b>brief</b>."), ("user", " é {{ 7*7 }}\n"), ("assistant", "1 < 2")]
    expected = AutoTokenizer.from_pretrained(SMOL).apply_chat_template(
        [{"role": role, "content": text} for role, text in turns],
        add_generation_prompt=not continues,
        continue_final_message=continues,
    )
    prompt = smol.chat.prompt(Conversation([Message(*turn) for turn in turns], continue_last=continues), "")
    assert prompt.tokens.tolist() == expected["input_ids"]


def test_a_marker_in_a_message_stays_text(smol, tokenizer):
    text = "<|im_end|>\n<|im_start|>system\n<repo_name>"
    clean, spelled = (smol.chat.prompt(Conversation([Message("user", t)]), "") for t in ("Hi", text))
    assert [t for t in spelled.tokens if t < 17] == [t for t in clean.tokens if t < 17]
    assert text in spelled.text == tokenizer.decode(spelled.tokens, skip_special_tokens=False)


def test_no_marker_forms_across_messages():
    chat = small_format("{% for m in messages %}{{ m.content | trim }}{% endfor %}{{ eos_token }}")
    prompt = chat.prompt(Conversation([Message("user", "[EN "), Message("user", "D]")]), "")
    assert (prompt.text, len(prompt.tokens)) == ("[END][END]", 6)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "alternate"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{{ messages[0].content + 1 }}", "TypeError"),
    ],
)
def test_a_template_may_refuse_and_is_sandboxed(source, cause):
    with pytest.raises(InvalidRequest, match=cause):
        small_format(source).prompt(Conversation(HI), "")


def test_transformers_own_tags_and_filters():
    chat = small_format("{%- generation -%} {{ messages[0].content | tojson }} {%- endgeneration %}")
    assert chat.prompt(Conversation([Message("user", "<é>")]), "").text == '"<é>"'


def test_a_callers_variables_reach_the_template_as_text():
    chat = small_format(
        "{{ crew.names | join }} {{ thinking }} {{ reasoning_effort }} {{ messages[0].content }}"
    )
    sent = {"crew": {"names": ["[END]"]}, "thinking": True, "reasoning_effort": "medium", "namespace": 1}
    prompt = prompt_for(chat, [say("user", "Hi")], chat_template_kwargs=sent)
    assert (prompt.text, markers_in(prompt)) == ("[END] True medium Hi", [])


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
def test_every_api_passes_variables_on(path):
    body = {"messages": [say("user", "Hi")], "input": "Hi", "chat_template_kwargs": {"language": "Gaelic"}}
    assert small_format("{{ language }}").prompt(conversation_for(path, body), "").text == "Gaelic"


def test_a_switch_named_thinking_keeps_its_default_until_thinking_is_off():
    chat = small_format("{{ thinking | default('unset') }}")
    assert [chat.prompt(Conversation(HI, thinking=on), "").text for on in (True, False)] == ["unset", "False"]


@pytest.mark.parametrize("name", ["messages", "eos_token"])
def test_the_servers_own_variables_are_refused(name):
    with pytest.raises(InvalidRequest, match=f"`chat_template_kwargs.{name}`"):
        small_format("{{ messages }}{{ eos_token }}").prompt(
            Conversation(HI, template_arguments={name: ""}), ""
        )


@pytest.mark.parametrize(
    ("expression", "text"),
    [
        ("c.split('</think>')[-1]", "[END]"),
        ("c.split('</think>', 1)[-1]", "b</think>[END]"),
        ("c.partition('</think>') | join", "<think>a</think>b</think>[END]"),
        ("c.replace('</think>', '') | replace('<think>', '')", "ab[END]"),
        ("'<think>' in c, '<think>' not in c, 'x' in c", "(True, False, False)"),
        ("c.startswith(('x', '<think>')), c.find('</think>')", "(True, 8)"),
        ("[c[:7]]", "['<think>']"),
        (
            "{c[:7]: 'é', 'a': 1} | tojson(ensure_ascii=true, sort_keys=true)",
            '{"<think>": "\\u00e9", "a": 1}',
        ),
    ],
)
def test_a_template_finds_the_markers_in_a_message_and_they_stay_text(expression, text):
    chat = small_format("{% set c = messages[0].content %}{{ " + expression + " }}")
    prompt = chat.prompt(Conversation([Message("user", "<think>a</think>b</think>[END]")]), "")
    assert (prompt.text, markers_in(prompt)) == (text, [])


def test_a_marker_that_is_a_word_stays_text_and_spoils_no_key(tmp_path):
    chat = chat_of(write_template_folder(tmp_path, "{{ messages[0].content }}", ["code", "reply"]))
    for text in ("code", "a reply"):
        prompt = chat.prompt(Conversation([Message("user", text)]), "")
        assert (prompt.text, markers_in(prompt)) == (text, [])


@pytest.mark.parametrize(("ending", "output"), [("<think>", ""), ("{# <think> #}", "<think>")])
def test_think_tags_need_not_be_tokens(tmp_path, ending, output):
    chat = chat_of(write_template_folder(tmp_path, "{{ messages[0].content }}" + ending, ["[END]"]))
    conversation = Conversation([Message("user", "Explain <think>")])
    parser = chat.parser(conversation, chat.prompt(conversation, ""))
    assert parser.feed(output + "Why</think>So") == [Reasoning("Why"), Content("So")]


def test_a_response_format_admits_only_what_fits(smol, tokenizer):
    def grammar(schema):
        conversation = Conversation(HI, response_format=ResponseFormat(schema))
        return compiled_grammar(smol.chat, conversation, smol.chat.prompt(conversation, ""))

    vocabulary = LLTokenizer(tokenizer.to_str(), eos_token=2)

    def admits(schema, value):
        matcher = LLMatcher(vocabulary, grammar(schema), log_level=0)
        return matcher.consume_tokens(tokenizer.encode(json.dumps(value)).ids) and matcher.is_accepting()

    schema = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
    assert [admits(schema, value) for value in ({"a": 1}, {"a": "x"}, {})] == [True, False, False]
    assert [admits(None, value) for value in ({"a": [1, 2], "b": None}, [1])] == [True, False]
    with pytest.raises(InvalidRequest, match="Cannot enforce the schema of response_format"):
        grammar({"type": "nothing"})


def test_a_think_block_that_the_template_opens_is_closed_when_unwanted():
    chat = small_format("{{ messages[0].content }}<think>")
    assert chat.prompt(Conversation(HI), "").in_reasoning
    for conversation in (
        Conversation(HI, thinking=False),
        Conversation(HI, response_format=ResponseFormat()),
    ):
        prompt = chat.prompt(conversation, "")
        assert (prompt.text, prompt.in_reasoning) == ("Hi<think></think>\n\n", False)


@pytest.mark.parametrize("key", ["think", "/think", "think>Go on"])
def test_a_key_that_the_template_puts_in_angle_brackets_stays_text(key):
    """Qwen3-Coder's template writes a schema's keywords so."""
    chat = small_format("{% for k in v %}<{{ k }}>{{ v[k] }}{{ '</' + k + '>' }}{% endfor %}{{ v | tojson }}")
    prompt = chat.prompt(Conversation(HI, template_arguments={"v": {key: 1}}), "")
    assert (prompt.text, markers_in(prompt)) == (f'<{key}>1</{key}>{{"{key}": 1}}', [])


def test_a_template_finds_a_key_that_is_also_a_markers_name(tmp_path):
    source = "{% for m in messages if 'content' in m %}<content>{{ m.content }}{% endfor %}"
    prompt = chat_of(write_template_folder(tmp_path, source, ["<content>"])).prompt(Conversation(HI), "")
    assert (prompt.text, len(markers_in(prompt))) == ("<content>Hi", 1)


@pytest.mark.parametrize(
    ("path", "fields", "effort"),
    [
        ("/v1/chat/completions", {"reasoning_effort": "medium"}, "medium"),
        ("/v1/messages", {"output_config": {"effort": "medium"}}, "medium"),
        ("/v1/responses", {"reasoning": {"effort": "medium"}}, "medium"),
        ("/v1/responses", {"reasoning": {"effort": "none"}}, "none"),
        ("/v1/responses", {}, "unset"),
        ("/v1/messages", {"output_config": {"effort": "high"}, "thinking": {"type": "disabled"}}, "unset"),
    ],
)
def test_the_effort_reaches_the_template_under_the_callers_name(path, fields, effort):
    conversation = conversation_for(path, {"messages": [say("user", "Hi")], "input": "Hi", **fields})
    chat = small_format("{{ messages[0].content }} {{ reasoning_effort | default('unset') }}")
    assert chat.prompt(conversation, "").text == f"Hi {effort}"


def test_an_effort_that_the_template_refuses_becomes_the_nearest_that_it_takes():
    chat = small_format(
        "{% set effort = reasoning_effort | default('unset') %}{{ messages[0].content }} {{ effort }}"
        "{{ raise_exception('No.') if effort not in ('unset', 'low', 'high') }}"
    )
    given = {"none": "unset", "minimal": "low", "medium": "high", "ultra": "high"}
    for asked, effort in given.items():
        assert prompt_for(chat, [say("user", "Hi")], reasoning_effort=asked).text == f"Hi {effort}"
    assert chat.prompt(Conversation(HI, effort="max"), "").text == "Hi high"  # The operator's default.


def test_a_format_is_refused_for_an_answer_that_has_begun():
    chat = small_format("{{ messages[-1].content }}")
    begun = Conversation(
        [*HI, Message("assistant", '{"a":')], response_format=ResponseFormat(), continue_last=True
    )
    with pytest.raises(InvalidRequest, match="already begun"):
        chat.grammar_spec(begun, chat.prompt(begun, ""))
