"""Each reported input, through `baton render`, `baton parse` or real workers. See tests/data/README.md."""

import json
import re

import jsonschema
import pytest
import pytest_asyncio
from tokenizers import Tokenizer
from typer.testing import CliRunner

from orchestrator.cli.main import app
from tests.support.api import events
from tests.support.paths import DATA
from tests.support.stack import stack
from workers.checkpoint.files import locate
from workers.checkpoint.tiny_model import write_tiny_model

CASES = {
    case["kind"]: case
    for case in map(json.loads, (DATA / "reported_requests.jsonl").read_bytes().splitlines())
}
TINY = "baton tiny-model v4"
in_one_loop = pytest.mark.asyncio(loop_scope="module")


def kinds(via):
    return [kind for kind, case in CASES.items() if case["via"] == via]


def changed_copy(checkpoint, folder):
    changes = checkpoint["with"]
    for file in locate(checkpoint["copy_of"], weights=True).path.iterdir():
        if file.name in changes:
            (folder / file.name).write_text(json.dumps(json.loads(file.read_bytes()) | changes[file.name]))
        else:
            (folder / file.name).symlink_to(file.resolve())
    return folder


def baton(*arguments, record):
    done = CliRunner().invoke(app, arguments, input=json.dumps(record), catch_exceptions=False)
    return json.loads(done.stdout)


def render(path, body, flags=("--profile", "v4")):
    return baton("render", *flags, record={"path": path, "body": body})


@pytest.mark.parametrize("kind", kinds("render"))
def test_the_prompt(kind, tmp_path):
    given, expect = CASES[kind]["input"], CASES[kind]["expect"]
    flags = ("--profile", "v4")
    if "checkpoint" in given:
        flags = ("--model", str(changed_copy(given["checkpoint"], tmp_path)))
    result = render(given["path"], given["body"], flags)
    prompt = result.get("prompt")
    other = render(given["path"], given["other_body"], flags)["prompt"] if "other_body" in given else ""
    checks = {
        "error_has": lambda text: text in result["error"],
        "prompt_has": lambda texts: all(text in prompt for text in texts),
        "prompt_lacks": lambda texts: not any(text in prompt for text in texts),
        "prompt_has_in_order": lambda texts: re.search(".*".join(map(re.escape, texts)), prompt, re.DOTALL),
        "prompt_differs_from_other_body": lambda _: prompt not in (None, other),
        "prompt_shared_with_other_body_has": lambda text: other.startswith(
            prompt[: prompt.index(text)] + text
        ),
    }
    for name in expect.keys() - {"note"}:
        assert checks[name](expect[name]), (name, result)


@pytest.mark.parametrize("chunk", ["0", "1"])
@pytest.mark.parametrize("kind", kinds("parse"))
def test_the_reading(kind, chunk):
    reading, expect = baton("parse", "--chunk", chunk, record=CASES[kind]["input"]), CASES[kind]["expect"]
    if kind != "swallowed-parameter":
        assert {name: reading[name] for name in expect.keys() - {"note"}} | {"note": expect["note"]} == expect
    elif reading["outcome"] == "ok":
        assert [call["arguments"].keys() for call in reading["calls"]] == [{"title", "body"}]
    else:
        assert (reading["outcome"], reading["calls"]) == ("malformed", [])


class Server:
    def __init__(self, http, folder):
        self.http, self.tokenizer = http, Tokenizer.from_file(str(folder / "tokenizer.json"))

    async def ask(self, given, **changes):
        if "body" not in given:
            return (await self.http.get(given["path"])).json()
        return (await self.post(given, **changes)).json()

    async def post(self, given, **changes):
        steering = given.get("logit_bias_by_token_text", {})
        bias = {str(self.tokenizer.token_to_id(text)): value for text, value in steering.items()}
        response = await self.http.post(given["path"], json=given["body"] | {"logit_bias": bias} | changes)
        assert response.status_code == 200, response.text
        return response


def message(reply):
    return reply["choices"][0]["message"]


def arguments(reply):
    return message(reply)["tool_calls"][0]["function"]["arguments"]


def reasoning_item(reply):
    return next(item for item in reply["output"] if item["type"] == "reasoning")


async def is_served(server, given, expect):
    await server.ask(given)


async def carries_its_reasoning(server, given, expect):
    item = reasoning_item(await server.ask(given))

    def prompt(**fields):
        call = {"type": "function_call", "call_id": "c", "name": "tide_table", "arguments": "{}"}
        result = {"type": "function_call_output", "call_id": "c", "output": "High at six."}
        history = [*given["body"]["input"], {"type": "reasoning", **fields}, call, result]
        return render(given["path"], given["body"] | {"input": history})["prompt"]

    assert prompt(encrypted_content=item["encrypted_content"]) == prompt(content=item["content"]) != prompt()
    assert prompt(encrypted_content="gAAAAABo3Zk1") == prompt()


async def ends_its_turn(server, given, expect):
    choice = (await server.ask(given, return_token_ids=True))["choices"][0]
    assert choice["finish_reason"] == "stop"
    assert server.tokenizer.token_to_id("<|im_end|>") not in choice["token_ids"][:-1]


async def begins_in_reasoning(server, given, expect):
    said = message(await server.ask(given))
    assert said["reasoning_content"] and not said["content"]


async def may_fill_the_object(server, given, expect):
    response = await server.post(given, stream=True)
    deltas = [choice["delta"] for event in events(response) for choice in event.get("choices", ())]
    calls = [call for delta in deltas for call in delta.get("tool_calls") or ()]
    assert re.search(expect["arguments_match"], "".join(call["function"]["arguments"] for call in calls))


async def has_the_arguments(server, given, expect):
    assert json.loads(arguments(await server.ask(given))) == expect["arguments"]


async def fits_the_tool(server, given, expect):
    schema = given["body"]["tools"][0]["function"]["parameters"]
    jsonschema.validate(json.loads(arguments(await server.ask(given))), schema)


async def fits_but_for_uniqueness(server, given, expect):
    harbours = json.loads(message(await server.ask(given))["content"])["harbours"]
    assert len(harbours) <= 2 and set(harbours) <= {"Oban", "Ayr"}


async def is_long_enough(server, given, expect):
    least, most = expect["completion_tokens_from_to"]
    assert least <= (await server.ask(given))["usage"]["completion_tokens"] <= most


async def scores_its_prompt(server, given, expect):
    reply = await server.ask(given, return_token_ids=True)
    choice = reply["choices"][0]
    scores = choice["logprobs"]["token_logprobs"]
    assert len(scores) == len(choice["logprobs"]["top_logprobs"]) == reply["usage"]["prompt_tokens"] + 1
    assert scores[0] is None
    tokens = choice["prompt_token_ids"] + choice["token_ids"]
    again = await server.ask(given, prompt=tokens, max_tokens=0)
    assert again["choices"][0]["logprobs"]["token_logprobs"][1:] == pytest.approx(scores[1:], abs=1e-4)


async def has_the_context(server, given, expect):
    assert (await server.ask(given))["data"][0]["max_model_len"] == expect["max_model_len"]


async def stops_thinking(server, given, expect):
    thinking, text = (await server.ask(given))["content"]
    assert 1000 <= len(thinking["thinking"]) <= 1024
    assert text["text"]


async def has_a_summary(server, given, expect):
    assert reasoning_item(await server.ask(given))["summary"][0]["text"]


async def is_greedy(server, given, expect):
    drawn, greedy = [await server.ask(given, **changes) for changes in ({}, {"temperature": 0, "min_p": 0})]
    assert drawn["choices"] == greedy["choices"]


SERVED = {
    "model-alias": is_served,
    "encrypted-reasoning": carries_its_reasoning,
    "tokenizer-eos-ignored": ends_its_turn,
    "think-tags-not-tokens": begins_in_reasoning,
    "free-object-forced-empty": may_fill_the_object,
    "nullable-ignored": has_the_arguments,
    "discriminated-union": fits_the_tool,
    "unknown-format": fits_the_tool,
    "non-strict-format-refused": fits_but_for_uniqueness,
    "benchmark-field-refused": is_long_enough,
    "echo-logprobs": scores_its_prompt,
    "yarn-context": has_the_context,
    "thinking-budget": stops_thinking,
    "reasoning-summary": has_a_summary,
    "min-p-refused": is_greedy,
    "no-limit-as-minus-one": is_served,
}
ON_TINY = [kind for kind in kinds("serve") if CASES[kind]["input"]["checkpoint"] == TINY]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def tiny(tmp_path_factory):
    folder = write_tiny_model("v4", tmp_path_factory.mktemp("v4"))
    async with stack(folder, served_model_name="m", model_alias="claude-*") as started:
        yield Server(started.http, folder)


@in_one_loop
@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.full] * (kind == "thinking-budget")) for kind in ON_TINY]
)
async def test_the_tiny_models_answer(tiny, kind):
    await SERVED[kind](tiny, CASES[kind]["input"], CASES[kind]["expect"])


@pytest.mark.full
@pytest.mark.parametrize("kind", [kind for kind in kinds("serve") if kind not in ON_TINY])
async def test_a_changed_checkpoints_answer(kind, tmp_path):
    given = CASES[kind]["input"]
    folder = changed_copy(given["checkpoint"], tmp_path)
    async with stack(folder, prefill=0, dtype="float32", cache_tokens=32768) as started:
        await SERVED[kind](Server(started.http, folder), given, CASES[kind]["expect"])
