"""Conversations with known answers. The history is scripted, so a turn's prompt is the same in every run."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.tools.client.answer import Json
from orchestrator.tools.client.capabilities import prose


def _tool(name: str, description: str, *arguments: str) -> Json:
    properties = {argument: {"type": "string"} for argument in arguments}
    parameters = {"type": "object", "properties": properties, "required": list(arguments)}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


TOOLS = [_tool("read_file", "Read a file.", "path"), _tool("unlock", "Unlock a door.", "code")]
_DOORS = ("red", "green", "blue")


@dataclass(frozen=True)
class Turn:
    messages: list[Json]
    """What this turn adds to the history."""
    expected: str
    """What the answer must hold: its text, or else an argument of its call."""
    tool: str | None = None


@dataclass(frozen=True)
class Conversation:
    name: str
    turns: list[Turn]

    @property
    def uses_tools(self) -> bool:
        return any(turn.tool for turn in self.turns)

    def history(self, turn: int, name: str) -> list[Json]:
        """The name comes first, so that two runs share no prefix that a server could cache."""
        first, *rest = (message for each in self.turns[: turn + 1] for message in each.messages)
        return [_user(f"{name} is this session's name.\n{first['content']}"), *rest]


def make_conversations(chance: random.Random, count: int, words: int, *, tools: bool) -> list[Conversation]:
    """Every fourth has `words` of notes, and the others far fewer."""
    kinds: dict[str, Callable[[random.Random, int], list[Turn]]] = {
        "recall": _recall,
        "multi-turn": _multi_turn,
    }
    if tools:
        kinds["tools"] = _tools
    conversations = []
    for number in range(count):
        kind = list(kinds)[number % len(kinds)]
        share = (32, 16, 8, 1)[(number + number // 4 * (not tools)) % 4]
        conversations.append(
            Conversation(f"{kind} {number + 1}", kinds[kind](chance, max(words // share, 4)))
        )
    return conversations


def called(number: int, name: str, arguments: Json, result: str) -> list[Json]:
    """A call and its result. Some chat templates take only ids of nine letters and digits."""
    id = f"call{number:05}"
    call = {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return [
        {
            "role": "assistant",
            "content": "",
            "reasoning_content": f"I will call {name}.",
            "tool_calls": [call],
        },
        {"role": "tool", "tool_call_id": id, "content": result},
    ]


def _recall(chance: random.Random, words: int) -> list[Turn]:
    """One code at the start of the notes, one in the middle and one near the end."""
    codes = {door: _code(chance) for door in _DOORS}
    notes = " ".join(f"{_fact(door, code)} {prose(chance, words // 3)}." for door, code in codes.items())
    first, second = chance.sample(_DOORS, 2)
    return [
        Turn([_user(f"{notes}\n{_question(first)}")], codes[first]),
        Turn([_assistant(codes[first]), _user(_question(second))], codes[second]),
    ]


def _multi_turn(chance: random.Random, words: int) -> list[Turn]:
    """Each turn gives a code and asks for an earlier one."""
    red, green, blue = (_code(chance) for _ in _DOORS)

    def tell(door: str, code: str, asked: str = "") -> Json:
        return _user(f"{_fact(door, code)} {prose(chance, words // 3)}.\n{asked}".strip())

    opening = [tell("red", red), _assistant("Noted."), tell("green", green, _question("red"))]
    return [
        Turn(opening, red),
        Turn([_assistant(red), tell("blue", blue, _question("green"))], green),
        Turn([_assistant(green), _user(_question("blue"))], blue),
    ]


def _tools(chance: random.Random, words: int) -> list[Turn]:
    """A call, a call that needs the first one's result, and a question about both."""
    path, code = f"doors/{_code(chance)}.txt", _code(chance)
    task = (
        f"{prose(chance, words // 2)}.\nRead the file {path}, then unlock the red door with the code in it."
    )
    contents = f"{_fact('red', code)} {prose(chance, words // 2)}."
    ending = [*called(2, "unlock", {"code": code}, "Unlocked."), _assistant("Done."), _user(_question("red"))]
    return [
        Turn([_user(task)], path, "read_file"),
        Turn(called(1, "read_file", {"path": path}, contents), code, "unlock"),
        Turn(ending, code),
    ]


def _code(chance: random.Random) -> str:
    return f"{chance.choice('BCDFGHKMPRTVXZ')}{chance.randrange(1000, 10000)}"


def _fact(door: str, code: str) -> str:
    return f"The code of the {door} door is {code}."


def _question(door: str) -> str:
    return f"What is the code of the {door} door? Answer with the code alone."


def _user(text: str) -> Json:
    return {"role": "user", "content": text}


def _assistant(text: str) -> Json:
    return {"role": "assistant", "content": text}
