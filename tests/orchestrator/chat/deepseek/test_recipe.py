"""Equality with DeepSeek's own `deepseek-recipe`, within the bounds that docs/use/chat.md lists."""

import json
import random

import deepseek_recipe as recipe
import pytest
from tokenizers import Tokenizer

from orchestrator.api.translate import conversation_for
from orchestrator.chat.deepseek.encoder import encode
from orchestrator.chat.deepseek.profiles import PROFILES
from orchestrator.text.tokenizing import PromptTokenizer
from tests.support.prompts import TOKENIZER_FILE, real_tokenizer

ORACLES = {
    "v4": ("DeepSeek-V4-Pro", recipe.DeepseekV4Encoding),
    "v4-0731": ("DeepSeek-V4-Pro", recipe.DeepseekV4Encoding),
    "v41": ("DeepSeek-V4.1-Flash", recipe.DeepseekV41Encoding),
}
WORDS = [
    *(
        "word",
        " and",
        ".",
        " ",
        "\n",
        "\n\n",
        "\t",
        '"',
        "\\",
        "{x}",
        "<",
        "</",
        "12345",
        "汉字",
        "é",
        "🙂",
        "\u2028",
    ),
    *("<think>", "</think>", "<｜User｜>", "<｜end▁of▁sentence｜>", "</｜DSML｜parameter>", "</tool_result>"),
]


def text(rng):
    return "".join(rng.choices(WORDS, k=rng.randint(1, 6)))


def value(rng, depth=0):
    match rng.randrange(5 if depth < 2 else 3):
        case 0 | 1:
            return text(rng)
        case 2:
            return rng.choice([None, True, False, 0, -5, 2**40, 1.5, -0.25, ""])
        case 3:
            return [value(rng, depth + 1) for _ in range(rng.randrange(3))]
    return {text(rng): value(rng, depth + 1) for _ in range(rng.randrange(3))}


def answer(rng, calls=()):
    message = {"role": "assistant", "content": rng.choice(["", text(rng)]) if calls else text(rng)}
    if rng.random() < 0.8:
        message["reasoning_content"] = text(rng)
    return message | ({"tool_calls": calls} if calls else {})


def tool_round(rng, number, profile):
    calls = []
    for i in range(rng.randint(1, 3)):
        arguments = {text(rng): value(rng) for _ in range(rng.randint(0 if profile == "v41" else 1, 3))}
        spelled = rng.choice([json.dumps(arguments)] * 8 + ['{"cut": "sho', "[1, 2]"])
        calls.append(
            {"id": f"c{number}_{i}", "type": "function", "function": {"name": "f0", "arguments": spelled}}
        )
    results = [{"role": "tool", "tool_call_id": call["id"], "content": text(rng)} for call in calls]
    return [answer(rng, calls), *rng.sample(results, len(results))]


def random_request(rng, profile):
    def some(role, counts):
        return [{"role": role, "content": text(rng)} for _ in range(rng.choice(counts))]

    # The recipe continues an answer only in a request without tools, calls or a response format.
    continues = rng.random() < 0.15
    messages = some("system", [0, 1, 1, 2]) + some("latest_reminder", [0, 0, 1])
    for turn in range(rng.randint(1, 4)):
        if turn and rng.random() < 0.8:
            messages.append(answer(rng))
        messages += some("user", [1, 1, 2])
        if profile == "v41":
            messages += some("system", [0, 0, 0, 1])
        for _ in range(0 if continues else rng.randrange(3)):
            messages += tool_round(rng, len(messages), profile)
    if continues:
        messages.append(answer(rng) | {"prefix": True} | rng.choice([{}, {"content": ""}]))
    body = {"model": ORACLES[profile][0], "messages": messages}
    if rng.random() < 0.8 and not continues:
        functions = [
            {
                "name": f"f{i}",
                "description": text(rng),
                "parameters": {"type": "object", "default": value(rng)},
            }
            for i in range(rng.randint(1, 3))
        ]
        body["tools"] = [{"type": "function", "function": function} for function in functions]
        body["tool_choice"] = rng.choice(["auto"] * 5 + ["none"])
    if rng.random() < 0.25:
        body["thinking"] = {"type": "disabled"}
    elif effort := rng.choice([None, "low", "high", "max"]):
        body["reasoning_effort"] = effort
    if rng.random() < 0.2 and not continues:
        schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "object"}}}
        body["response_format"] = rng.choice([{"type": "json_object"}, schema])
        messages[0]["content"] += " json"
    return body


def oracle_conversation(body, profile):
    if profile == "v4" and "thinking" not in body:
        # The recipe is 0731's, whose `high` is April's `max`.
        body = body | {"reasoning_effort": "high" if body.get("reasoning_effort") == "max" else "low"}
    return recipe.ChatCompletionRequest(body).convert(recipe.ConversionOptions()).conversation


@pytest.mark.parametrize("count", [400, pytest.param(10_000, marks=pytest.mark.full)])
@pytest.mark.parametrize("profile", ORACLES)
def test_prompts_equal_the_recipes(profile, count):
    oracle = ORACLES[profile][1]()
    for seed in range(count):
        body = random_request(random.Random(seed), profile)
        ours = encode(conversation_for("/v1/chat/completions", body), PROFILES[profile]).text
        assert ours == oracle.render_conversation(oracle_conversation(body, profile)).prompt, seed


@pytest.mark.parametrize("profile", ["v4-0731", "v41"])
def test_token_ids_equal_the_recipes(profile, tmp_path):
    path, vocabulary = TOKENIZER_FILE, real_tokenizer()
    if profile == "v41":
        # V4's vocabulary, with the one marker that V4.1 adds.
        path, vocabulary = str(tmp_path / "tokenizer.json"), Tokenizer.from_file(TOKENIZER_FILE)
        vocabulary.add_tokens(["<｜System｜>"])
        vocabulary.save(path, pretty=False)
    oracle = ORACLES[profile][1]().with_tokenizer(recipe.Tokenizer.from_file(path))
    tokenizer = PromptTokenizer(vocabulary)
    for seed in range(100):
        body = random_request(random.Random(seed), profile)
        pieces = encode(conversation_for("/v1/chat/completions", body), PROFILES[profile]).pieces
        assert tokenizer.prompt(pieces, "").tokens.tolist() == oracle.encode(
            oracle_conversation(body, profile)
        ), seed
