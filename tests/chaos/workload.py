"""Agents' conversations with a tiny V4, a quiet worker's answers, and a crowd that checks a pool by them."""

import asyncio
import itertools
import json
import random
import re
import time
from collections import Counter
from dataclasses import dataclass, field

import aiohttp
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from orchestrator.chat.deepseek.wording import v4_tools
from orchestrator.chat.tool_formats.dsml.dialects import MARKER, V4
from tests.support.deepseek import HEAVY, SPARSE
from workers.checkpoint.tiny_model import write_tiny_model

HANG_SECONDS = 300
_BACK_OFF_SECONDS = 1
_END = 1
"""The token that ends an answer."""

_FIELDS = {
    "tide": {"days": {"type": "integer", "minimum": 1, "maximum": 99}},
    "note": {"text": {"type": "string", "maxLength": 4}},
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "parameters": {"properties": fields, "required": [*fields]}},
    }
    for name, fields in _FIELDS.items()
]
_MARKUP = [
    *[
        "\n\n<",
        "tool_calls>\n<",
        'invoke name="',
        'tide">\n<',
        'note">\n<',
        'parameter name="',
        "days",
        "text",
    ],
    *['" string="', 'true">', 'false">', "parameter>\n</", "invoke>\n</", "tool_calls>"],
]
_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
_WORDS = "harbour ferry anchor moon wind north chart rope gull sail".split()  # noqa: SIM905


def write_model(folder):
    """Two layers that have all seven planes, and a tokenizer that keeps prompts and calls short."""
    sizes = {"layer_types": [SPARSE, HEAVY], "compress_rates": {SPARSE: 4, HEAVY: 32}, "hc_sinkhorn_iters": 1}
    write_tiny_model("v4", folder, **sizes)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    fixed = [
        text for part in v4_tools(V4) for text in re.split(f"{MARKER}|</?think>", part) if len(text) > 20
    ]
    phrases = [
        *fixed,
        *_MARKUP,
        *(json.dumps(tool["function"]) for tool in TOOLS),
        *(f" {w}" for w in _WORDS),
    ]
    vocabulary = tokenizer.get_vocab(with_added_tokens=False)
    kept = {token: id for token, id in vocabulary.items() if len(token) != 2}
    pairs = sorted(vocabulary.keys() - kept.keys(), key=vocabulary.get)
    tokens = dict.fromkeys([*map(_spell, phrases), *pairs])
    kept |= dict(zip(tokens, map(vocabulary.get, pairs), strict=False))
    tokenizer.model = models.BPE(kept, [], ignore_merges=True)
    whole = Regex("|".join(map(re.escape, sorted(phrases, key=len, reverse=True))))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(whole, "isolated"), _BYTES])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def _spell(text):
    return _BYTES.pre_tokenize_str(text)[0][0]


@dataclass
class Answer:
    scored: list = field(default_factory=list)
    """Each token, with its logprob."""
    content: str = ""
    calls: list = field(default_factory=list)
    finish: str | None = None
    error: str | None = None

    @property
    def tokens(self):
        return [token for token, _ in self.scored]

    def begins(self, whole):
        return self.scored == whole.scored[: len(self.scored)]

    def take(self, choice):
        if scores := choice["logprobs"]:
            self.scored += zip(choice["token_ids"], [s["logprob"] for s in scores["content"]], strict=True)
        self.content += choice["delta"].get("content") or ""
        for call in choice["delta"].get("tool_calls", ()):
            if name := call["function"].get("name"):
                self.calls.append({"name": name, "arguments": ""})
            self.calls[call["index"]]["arguments"] += call["function"]["arguments"]
        self.finish = choice["finish_reason"] or self.finish


@dataclass
class Turn:
    body: bytes
    expected: Answer

    def salted(self, salt):
        return Turn(json.dumps(json.loads(self.body) | {"cache_salt": salt}).encode(), self.expected)


def session(url):
    connector = aiohttp.TCPConnector(limit=0)
    return aiohttp.ClientSession(url, connector=connector, timeout=aiohttp.ClientTimeout(HANG_SECONDS))


async def ask(http, body, on_chunk=lambda answer: None):
    answer = Answer()
    async with http.post(
        "/v1/chat/completions", data=body, headers={"Content-Type": "application/json"}
    ) as reply:
        if reply.status != 200:
            return Answer(error=(await reply.json())["error"]["message"])
        async for line in reply.content:
            if line.startswith(b"data: {"):
                event = json.loads(line.removeprefix(b"data: "))
                if "error" in event:
                    answer.error = event["error"]["message"]
                else:
                    answer.take(event["choices"][0])
                    on_chunk(answer)
    return answer


async def record(quiet, folder, conversations, turns, asides=0, tokens=3):
    """Hold conversations with a quiet deployment, one request at a time. Every fourth turn is a call.

    The other answers have so many `tokens`. After each conversation come `asides`, which are lone questions.
    """
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    marker = tokenizer.token_to_id(MARKER)
    in_pieces = {marker: 30} | {tokenizer.token_to_id(_spell(piece)): 30 for piece in _MARKUP}
    calling = {
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "max_tokens": 200,
        "logit_bias": in_pieces,
    }
    prose = {"max_tokens": tokens, "logit_bias": {marker: -100, _END: -100}}
    common = {"tools": TOOLS, "thinking": {"type": "disabled"}, "stream": True}
    common |= {"logprobs": True, "return_token_ids": True}

    async def converse(http, number):
        chosen, messages, script = random.Random(number), [], []
        for turn in range(turns):
            said = " ".join(chosen.choices(_WORDS, k=chosen.randrange(2, 12)))
            role = {"role": "tool", "tool_call_id": f"call_{turn - 1}"} if turn % 4 == 1 else {"role": "user"}
            messages.append({**role, "content": said})
            options = {"seed": chosen.getrandbits(32), **common, **(prose if turn % 4 else calling)}
            body = json.dumps({"messages": messages, **options}).encode()
            answer = await ask(http, body)
            assert answer.error is None, answer
            assert turn % 4 or (answer.finish == "tool_calls" and json.loads(answer.calls[0]["arguments"]))
            calls = [{"id": f"call_{turn}", "function": call} for call in answer.calls]
            messages.append({"role": "assistant", "content": answer.content, "tool_calls": calls})
            script.append(Turn(body, answer))
        for _ in range(asides):
            question = {
                "role": "user",
                "content": " ".join(chosen.choices(_WORDS, k=chosen.randrange(2, 60))),
            }
            options = {**common, **prose, "tools": None, "seed": chosen.getrandbits(32)}
            body = json.dumps({"messages": [question], **options}).encode()
            script.append(Turn(body, await ask(http, body)))
            assert script[-1].expected.scored
        return script

    async with session(quiet.url) as http:
        return [await converse(http, number) for number in range(conversations)]


class _HungUp(Exception):
    pass


class Crowd:
    """Agents that hold recorded conversations, over and over. An answer is right if every bit of it is."""

    def __init__(self, url, scripts):
        self.outcomes = Counter()
        self.complaints = []
        self.errors = Counter()
        """The clear errors, by their messages without numbers and workers' names."""
        self.longest_seconds = 0.0
        self.begun = 0
        self.in_flight = set()
        self._url = url
        self._scripts = itertools.cycle(scripts)
        self._turns = [turn for script in scripts for turn in script]

    async def run(self, agents, enough, cold_period=0):
        """Each agent holds conversations until `enough()`, and at least one.

        One in `cold_period` has a cache salt of its own, and so starts cold.
        """

        async def agent(http):
            while True:
                self.begun += 1
                salt = str(self.begun) if cold_period and self.begun % cold_period == 0 else None
                for turn in next(self._scripts):
                    if await self.check(http, turn.salted(salt) if salt else turn) == "error":
                        await asyncio.sleep(_BACK_OFF_SECONDS)
                if enough():
                    return

        async with session(self._url) as http:
            await asyncio.gather(*(agent(http) for _ in range(agents)))

    async def check(self, http, turn, on_chunk=lambda answer: None):
        self.in_flight.add(request := object())
        began = time.monotonic()
        try:
            answer = await ask(http, turn.body, on_chunk)
        except TimeoutError:
            outcome, answer = "hung", None
        else:
            # What came before an error must be right too.
            if answer.error and answer.begins(turn.expected):
                outcome = "error"
                self.errors[re.sub(r"\S*\d\S*", "_", answer.error)] += 1
            elif answer == turn.expected:
                outcome = "right"
            else:
                outcome = "wrong tokens" if answer.tokens != turn.expected.tokens else "wrong"
        finally:
            self.in_flight.remove(request)
        self.outcomes[outcome] += 1
        self.longest_seconds = max(self.longest_seconds, time.monotonic() - began)
        if outcome != "right":
            self.complaints.append(f"{outcome}: {answer}, for {turn.expected}")
        return outcome

    async def storm(self, chosen, count=32, seconds=0.5):
        """Send so many more requests at once, and hang up on each at a random moment."""

        async def hang_up(http):
            try:
                async with asyncio.timeout(chosen.uniform(0, seconds)):
                    await self.check(http, chosen.choice(self._turns))
            except TimeoutError:
                self.outcomes["cancelled"] += 1

        async with session(self._url) as http:
            await asyncio.gather(*(hang_up(http) for _ in range(count)))

    async def hang_up(self, chosen, count=8):
        """Send so many more requests, and hang up on each after a random token of its answer."""

        async def interrupt(http, turn):
            last = chosen.randrange(1, len(turn.expected.scored))

            def listen(answer):
                # One that is already wrong is heard out, and counts as wrong.
                if len(answer.scored) >= last and answer.begins(turn.expected):
                    raise _HungUp

            try:
                await self.check(http, turn, listen)
            except _HungUp:
                self.outcomes["cancelled"] += 1

        async with session(self._url) as http:
            await asyncio.gather(*(interrupt(http, turn) for turn in chosen.choices(self._turns, k=count)))

    def assert_all_right(self):
        assert not self.complaints, f"{self.outcomes}, such as {self.complaints[0]}"
        assert self.outcomes["right"]
