"""Schemas of every kind, and a model that answers at random under their grammars."""

import random
from functools import cache

import jsonschema
import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from orchestrator.chat.conversation import Conversation, Message, Tool, ToolChoice
from orchestrator.chat.grammar.compiler import CompilerLimits, GrammarCompiler
from orchestrator.chat.think import THINK_CLOSE, THINK_OPEN
from orchestrator.chat.tool_formats.answer_grammar import answer_spec
from orchestrator.chat.tool_formats.dsml.dialects import MARKER, V4
from orchestrator.chat.tool_formats.recording import reading
from orchestrator.chat.tool_formats.registry import DEFAULT_TOOL_FORMAT, TOOL_FORMATS
from tests.support.dsml import checked, deepseek_tokenizer

EOS = "<｜end▁of▁sentence｜>"
REQUIRED = ToolChoice("required")


def shape(*, optional=None, **required):
    return {"type": "object", "properties": required | (optional or {}), "required": list(required)}


def string(**constraints):
    return {"type": "string", **constraints}


TREE = shape(
    value={"type": "integer"}, optional={"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}}}
)
FORMATS = {
    "date": "2028-02-29",
    "date-time": "2027-03-31T06:00:00.5+01:00",
    "uuid": "123e4567-e89b-12d3-a456-426614174000",
    "ipv4": "192.0.2.1",
    "ipv6": "2001:db8::1",
    "email": "a.b@example.com",
    "uri": "https://example.com/a?b=%20#c",
}
# Each schema, with arguments that fit it, in an order of the model's own choosing.
SCHEMAS = {
    "plain": (
        shape(body=string(), optional={"n": {"type": "number"}, "on": {"type": "boolean"}}),
        {"n": -5.5e-10, "body": '<p>"a" </think> |DSML| 港\n</p>.'},
    ),
    "none": ({}, {}),
    "enums": (
        shape(
            a={"enum": ["x", "xy", "", 3, None]},
            b={"const": 'q"/\\'},
            c={"type": ["string", "null"], "enum": ["u"]},
        ),
        {"c": "u", "a": "xy", "b": 'q"/\\'},
    ),
    "strings": (
        shape(
            a=string(minLength=2, maxLength=4), b=string(pattern=r"^[A-Z]{2}/\d+$|^-$"), c=string(pattern="x")
        ),
        {"a": "港\n<", "b": "AB/12", "c": "axb"},
    ),
    "formats": (shape(optional={name: string(format=name) for name in FORMATS}), FORMATS),
    "ranges": (
        shape(a={"type": "integer", "minimum": -3, "maximum": 9}, b={"type": "number", "minimum": 0}),
        {"a": -3, "b": 0.25},
    ),
    "nested": (
        shape(
            rows={
                "type": "array",
                "items": shape(k=string(), v={"enum": [1, 12]}),
                "minItems": 1,
                "maxItems": 2,
            }
        ),
        {"rows": [{"v": 12, "k": "a<think>é"}, {"k": "", "v": 1}]},
    ),
    "any_of": (
        shape(a={"anyOf": [string(maxLength=2), {"enum": [[1]]}, {"type": "array"}, {"type": "null"}]}, b={}),
        {"a": [1, 2], "b": {"x": [None]}},
    ),
    "recursive": (
        shape(root={"$ref": "#/$defs/tree"}) | {"$defs": {"tree": TREE}},
        {"root": {"kids": [{"value": 2}], "value": 1}},
    ),
    "all_of": (
        shape(a={"allOf": [{"$ref": "#/definitions/n"}, {"maximum": 5}]})
        | {"definitions": {"n": {"type": "integer", "minimum": 1}}},
        {"a": 5},
    ),
    "map": (
        shape(a=string(), optional={"b": {"const": 1}}) | {"additionalProperties": {"type": "boolean"}},
        {"a": "", "y": True, "b": 1, "z": False},
    ),
    "generated": (
        shape(
            long={"type": "integer", "format": "int64", "minimum": -(2**63), "maximum": 2**63 - 1},
            double={"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308},
            zod={"anyOf": [{"not": {}}, {"type": "boolean"}]},
            titled={
                "anyOf": [{"const": "a", "title": "A"}, {"const": 1}, string(const="b"), string(const="c")]
            },
        ),
        {"long": -(2**60), "double": 0.5, "zod": True, "titled": "c"},
    ),
    "keywords_as_data": (
        shape(
            a={
                "allOf": [
                    shape(**{"$id": {"const": {"$ref": "x"}}}),
                    {"additionalProperties": {"const": {"$ref": "x"}}},
                ]
            }
        ),
        {"a": {"$id": {"$ref": "x"}}},
    ),
    "either": ({"anyOf": [shape(a={"type": "null"}), shape(b={"type": "boolean"})]}, {"b": True}),
    "wide": (shape(optional={f"p{i}": {"type": "null"} for i in range(70)}), {"p3": None, "p69": None}),
    "odd /*+ %json <[1]> \\ 名": (shape(**{"a>b\\ /.*/": string(), "input": {"type": "object"}}), None),
    "quoted": (shape(**{'a"b': {"type": "boolean"}}), None),
}


class RandomModel:
    def __init__(self, tokenizer, markers=(MARKER, THINK_OPEN, THINK_CLOSE)):
        self.tokenizer = tokenizer
        self.eos = tokenizer.token_to_id(EOS)
        self.guide = LLTokenizer(tokenizer.to_str(), eos_token=self.eos)
        ids = {text: tokenizer.token_to_id(text) for text in markers}
        self.ids = {text: token for text, token in ids.items() if token is not None}

    def matcher(self, conversation, dialect=V4, **options):
        """`dialect` is anything with a tool format's name."""
        tool_format, thinking = TOOL_FORMATS[dialect.name], conversation.thinking
        spec = answer_spec(conversation, tool_format, in_reasoning=thinking, marker_ids=self.ids, **options)
        grammar = spec.build(lambda subject: None)
        matcher = LLMatcher(self.guide, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def admits(self, conversation, text, dialect=V4, **options):
        """Whether the mask allows every token of `text`, and then the end."""
        matcher = self.matcher(conversation, dialect, **options)
        for token in [*self.tokenizer.encode(text, add_special_tokens=False).ids, self.eos]:
            mask = matcher.compute_bitmask()
            assert not matcher.is_error(), matcher.get_error()
            if not mask[token // 8] >> token % 8 & 1:
                return False
            matcher.consume_token(token)
        return True

    def walk(self, matcher, seed):
        """A random answer under the mask. Tokens longer than a byte, which end things, come more often."""
        rng, tokens = random.Random(seed), []
        while len(tokens) < 200_000:
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8))
            assert not matcher.is_error(), matcher.get_error()
            long = allowed[allowed >= 256]
            token = int(rng.choice(long if len(long) and rng.random() < 0.4 else allowed))
            if token == self.eos:
                return self.tokenizer.decode(tokens, skip_special_tokens=False)
            assert matcher.consume_token(token)
            tokens.append(token)
        raise AssertionError("the walk found no end")


@cache
def real():
    return RandomModel(deepseek_tokenizer())


def byte_tokenizer():
    vocabulary = {char: at for at, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([EOS])
    return tokenizer


@cache
def small(markers=True):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([f"</{MARKER}", f"<{MARKER}", "|DSML|", '",', '"}', '"]', '":', "e9", "/think>"])
    if markers:
        tokenizer.add_tokens([MARKER, THINK_OPEN, THINK_CLOSE])
    return RandomModel(tokenizer)


def request(schemas, choice=None, *, strict=False, thinking=False, **fields):
    tools = [Tool({"name": name, "parameters": schema, "strict": strict}) for name, schema in schemas.items()]
    return Conversation([Message("user", "Go")], tools, choice or ToolChoice(), thinking=thinking, **fields)


def parsed(conversation, text):
    parser = DEFAULT_TOOL_FORMAT.parser(
        conversation.tools, conversation.tool_choice, in_reasoning=conversation.thinking
    )
    return [*parser.feed(text), *parser.finish(truncated=False)]


def read(conversation, text):
    result = reading(checked(parsed(conversation, text)))
    assert result["outcome"] == "ok", text
    return result


def validate(value, schema):
    jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker()).validate(value)


_COMPILER = GrammarCompiler(CompilerLimits())


def compiled_grammar(chat, conversation, prompt):
    spec = chat.grammar_spec(conversation, prompt)
    return _COMPILER.submit(spec, "").result() if spec else None
