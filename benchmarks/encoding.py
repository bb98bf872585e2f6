"""What a long history costs the router, with DeepSeek's real tokenizer.

Measures the longest stall of the event loop while the history is encoded on a thread, and the history's
first turn against its next. Needs the test dependencies.
"""

import argparse
import asyncio
import inspect
import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from itertools import count
from unittest import mock

from tokenizers import Tokenizer

from benchmarks.samples import TOKENIZER_FILE
from orchestrator.chat.conversation import Conversation, Message, Tool, ToolCall
from orchestrator.chat.deepseek.format import DeepSeekFormat
from orchestrator.chat.deepseek.profiles import PROFILES
from orchestrator.text import tokenizing

TOOLS = [Tool({"name": "read", "description": "Read a file.", "parameters": {"type": "object"}})]
FILE_CHARACTERS = 4000


def agent_history(tokenizer: Tokenizer, tokens: int) -> list[Message]:
    """An agent reads Python's standard library, a piece in each tool turn."""
    modules = [argparse, inspect, json.decoder, statistics, mock, asyncio.base_events, asyncio.tasks]
    source = "".join(map(inspect.getsource, modules))
    messages = [Message("system", "You help with code."), Message("user", "Explain this code base.")]
    for turn in count():
        start = turn * FILE_CHARACTERS % len(source)
        text = f"# Part {turn}\n{source[start : start + FILE_CHARACTERS]}"
        call = ToolCall(str(turn), "read", json.dumps({"path": f"part_{turn}.py"}))
        messages.append(Message("assistant", "", f"Part {turn} comes next.", [call]))
        messages.append(Message("tool", text, call_id=call.id))
        tokens -= len(tokenizer.encode(text))
        if tokens <= 0:
            break
    return messages


async def stall(work: Callable[[], object]) -> tuple[float, float]:
    """The longest time that the loop stood still while `work` ran on a thread, and how long it ran."""
    start = last = time.perf_counter()
    task = asyncio.create_task(asyncio.to_thread(work))
    longest = 0.0
    while not task.done():
        await asyncio.sleep(0.001)
        now = time.perf_counter()
        longest, last = max(longest, now - last), now
    await task
    return longest, last - start


def cost(chat: DeepSeekFormat, messages: Sequence[Message]) -> tuple[float, int]:
    """CPU seconds for the prompt, and the characters that reached the tokenizers library."""
    plain = tokenizing._PlainTokenizer
    with mock.patch.object(plain, "encode", autospec=True, side_effect=plain.encode) as spy:
        start = time.process_time()
        chat.prompt(Conversation(messages, TOOLS), "")
        seconds = time.process_time() - start
    return seconds, sum(len(run) for call in spy.call_args_list for run in call.args[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=200_000)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    tokenizer = Tokenizer.from_file(TOKENIZER_FILE)

    def cold() -> DeepSeekFormat:
        return DeepSeekFormat(PROFILES["v4"], tokenizing.PromptTokenizer(tokenizer))

    messages = agent_history(tokenizer, options.tokens)
    history = Conversation(messages, TOOLS)
    pasted = Conversation([Message("user", "".join(message.content for message in messages))])
    prompt = cold().prompt(history, "")
    print(f"{len(prompt.tokens):,} tokens in {len(messages)} messages; medians of {options.repeats} runs")
    print(f"Python switches threads every {sys.getswitchinterval() * 1000:.0f} ms\n")

    def encoding(conversation: Conversation) -> Callable[[], object]:
        chat = cold()
        return lambda: chat.prompt(conversation, "")

    cases: dict[str, Callable[[], Callable[[], object]]] = {
        "nothing (a sleeping thread)": lambda: lambda: time.sleep(0.3),
        "Baton, the history": lambda: encoding(history),
        "Baton, as one message": lambda: encoding(pasted),
        "Tokenizer.encode": lambda: lambda: tokenizer.encode(prompt.text).ids,
    }
    print(f"{'on a thread':<30}{'longest stall':>15}{'duration':>12}{'ratio':>8}")
    for name, prepare in cases.items():
        runs = [asyncio.run(stall(prepare())) for _ in range(options.repeats)]
        longest, duration = map(statistics.median, zip(*runs, strict=True))
        print(f"{name:<30}{longest * 1000:>12.1f} ms{duration * 1000:>9.0f} ms{longest / duration:>8.3f}")

    chats = [cold() for _ in range(options.repeats)]
    print(f"\n{'':<30}{'CPU time':>15}{'characters tokenized':>24}")
    medians = []
    for name, turn in (("first turn", messages[:-2]), ("next turn", messages)):
        seconds, characters = map(statistics.median, zip(*(cost(chat, turn) for chat in chats), strict=True))
        medians.append(seconds)
        print(f"{name:<30}{seconds * 1000:>12.1f} ms{characters:>24,.0f}")
    print(f"{'next / first':<30}{medians[1] / medians[0]:>15.3f}")


if __name__ == "__main__":
    main()
