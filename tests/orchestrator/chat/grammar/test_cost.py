"""Costly schemas, through each chat format as the API calls it."""

import pytest

from benchmarks.costly.schemas import ALL_OF, PATTERN_PROPERTIES, REFERENCES, patterns
from orchestrator.chat.conversation import ResponseFormat
from orchestrator.chat.deepseek.format import DeepSeekFormat
from orchestrator.chat.deepseek.profiles import PROFILES
from orchestrator.chat.template.format import TemplateFormat
from orchestrator.config.errors import InvalidRequest
from orchestrator.text.tokenizing import PromptTokenizer
from tests.support.dsml import block
from tests.support.grammars import REQUIRED, compiled_grammar, request, shape, small

pytestmark = pytest.mark.timeout(60)


def as_tool(schema):
    conversation = request({"plain": shape(pattern={"type": "string"}), "costly": schema}, strict=True)
    return DeepSeekFormat(PROFILES["v4"], PromptTokenizer(small().tokenizer)), conversation


def as_response(schema):
    return as_tool({})[0], request({}, response_format=ResponseFormat(schema))


def with_template(schema):
    tokenizer = small().tokenizer
    return TemplateFormat("a", {}, PromptTokenizer(tokenizer)), as_response(schema)[1]


def grammar(chat, conversation):
    return compiled_grammar(chat, conversation, chat.prompt(conversation, ""))


@pytest.mark.parametrize(
    ("path", "subject"),
    [(as_tool, "tool 'costly'"), (as_response, "response_format"), (with_template, "response_format")],
)
@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (ALL_OF, "an `allOf` has more than 16 patterns"),
        (PATTERN_PROPERTIES, "`patternProperties` has more than 100 patterns"),
        (shape(p={"type": "string", "allOf": patterns(1, 8)}), "too complex.*`pattern` and `allOf`"),
    ],
    ids=["all_of", "pattern_properties", "fuel"],
)
def test_a_refusal_names_the_tool_and_the_keyword(path, subject, schema, cause):
    with pytest.raises(InvalidRequest, match=f"{subject}.*{cause}") as refusal:
        grammar(*path(schema))
    assert "Regex" not in str(refusal.value)


def test_without_strict_the_costly_part_is_left_out():
    assert small().admits(request({"a": ALL_OF}, REQUIRED), block([("a", {"p": "1"})], json_body=True))


@pytest.mark.parametrize("path", [as_tool, as_response, with_template])
def test_a_definition_is_written_once_however_often_it_is_used(path):
    assert 1 <= grammar(*path(REFERENCES)).count("v2999") <= 2
