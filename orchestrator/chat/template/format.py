"""The chat format of models that ship a Jinja chat template: text and reasoning, but no tools."""

import json
import re
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from llguidance import LLMatcher
from tokenizers import Tokenizer

from orchestrator.chat.conversation import Conversation
from orchestrator.chat.events import Content, Event, Reasoning
from orchestrator.config.errors import InvalidRequest
from orchestrator.text.prompt import Prompt
from orchestrator.text.stop_strings import StopStrings
from orchestrator.text.tokenizing import Markup, PromptTokenizer, well_formed
from workers.checkpoint.files import Checkpoint, CheckpointError

_THINK_OPEN, _THINK_CLOSE = "<think>", "</think>"
# Well-formed text holds no surrogates, so they can stand in for characters while the template runs.
_FIRST_STAND_IN = 0xD800
_END_OF_PREFIX = "\udfff"
# transformers' own tag, which marks the spans to train on and renders nothing.
_GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")


class TemplateFormat:
    name = "template"

    def __init__(
        self, source: str, variables: Mapping[str, str], tokenizer: Tokenizer, prompts: PromptTokenizer
    ) -> None:
        """`variables` are those that name tokens, such as `bos_token`. Raises `TemplateError`."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        functions = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        self._template = environment.from_string(
            _GENERATION_TAG.sub(r"\1\2with\3", source), {**variables, **functions}
        )
        self._prompts = prompts
        markers = [entry.content for entry in tokenizer.get_added_tokens_decoder().values()]
        self._thinks = _THINK_CLOSE in markers
        # With these hidden, no marker can begin in a message, whatever the template puts next to it.
        initials = sorted({marker[0] for marker in markers if not marker[0].isspace()})
        self._stand_ins = {char: chr(_FIRST_STAND_IN + rank) for rank, char in enumerate(initials)}

    def prompt(self, conversation: Conversation) -> Prompt:
        _refuse_tools(conversation)
        text = self._render(conversation)
        in_reasoning = self._thinks and text.rstrip().endswith(_THINK_OPEN)
        if in_reasoning and not _may_think(conversation):  # Some templates open the block regardless.
            text, in_reasoning = f"{text}{_THINK_CLOSE}\n\n", False
        return self._prompts.prompt(self._pieces(text), in_reasoning=in_reasoning)

    def grammar(self, conversation: Conversation, prompt: Prompt) -> str | None:
        if conversation.response_format is None:
            return None
        schema = conversation.response_format.schema
        try:
            grammar = LLMatcher.grammar_from_json_schema(
                json.dumps({"type": "object"} if schema is None else schema),
                # Given free whitespace, a weak model pads its answer without end.
                overrides={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
            )
            problem = LLMatcher.validate_grammar(grammar)
        except ValueError as error:
            problem = str(error)
        if problem:
            raise InvalidRequest(
                f"The response schema cannot be enforced: {problem.splitlines()[0]}", param="response_format"
            )
        return grammar

    def parser(self, conversation: Conversation, prompt: Prompt) -> "ThinkParser":
        return ThinkParser(may_open=self._thinks, in_reasoning=prompt.in_reasoning)

    def _render(self, conversation: Conversation) -> str:
        messages = [
            {
                "role": "system" if message.role == "latest_reminder" else message.role,
                "content": self._hide(message.content),
                **({"reasoning_content": self._hide(message.reasoning)} if message.reasoning else {}),
            }
            for message in conversation.messages
        ]
        if conversation.continue_last:
            messages[-1]["content"] += _END_OF_PREFIX
        try:
            text = self._template.render(
                messages=messages,
                tools=None,
                add_generation_prompt=not conversation.continue_last,
                enable_thinking=_may_think(conversation),
            )
        except TemplateError as error:
            raise InvalidRequest(
                f"The model's chat template refuses these messages: {error}", param="messages"
            ) from error
        return text.partition(_END_OF_PREFIX)[0]

    def _hide(self, text: str) -> str:
        text = well_formed(text)
        for char, stand_in in self._stand_ins.items():
            text = text.replace(char, stand_in)
        return text

    def _reveal(self, text: str) -> str:
        for char, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, char)
        return text

    def _pieces(self, text: str) -> Iterator[str]:
        start = 0
        for marker in self._prompts.markers.finditer(text):
            yield self._reveal(text[start : marker.start()])
            yield Markup(marker[0])
            start = marker.end()
        yield self._reveal(text[start:])


class ThinkParser:
    """Reads a think block at the very start of an answer as reasoning, and all else as content."""

    def __init__(self, *, may_open: bool, in_reasoning: bool) -> None:
        self._opening = "" if may_open and not in_reasoning else None
        self._block = StopStrings([_THINK_CLOSE]) if in_reasoning else None
        self._after_tag = False

    def feed(self, text: str) -> list[Event]:
        if self._opening is not None:
            text, self._opening = self._opening + text, None
            if text.startswith(_THINK_OPEN):
                self._block, self._after_tag = StopStrings([_THINK_CLOSE]), True
                text = text.removeprefix(_THINK_OPEN)
            elif _THINK_OPEN.startswith(text):
                self._opening = text
                return []
        if self._after_tag:
            text = text.lstrip("\n")
            self._after_tag = not text
        if self._block is None:
            return [Content(text)] if text else []
        thought = self._block.feed(text)
        events: list[Event] = [Reasoning(thought)] if thought else []
        if self._block.found:
            rest, self._block, self._after_tag = self._block.flush(), None, True
            events += self.feed(rest)
        return events

    def finish(self, *, truncated: bool) -> list[Event]:
        if self._block and (thought := self._block.flush()):
            return [Reasoning(thought)]
        return [Content(self._opening)] if self._opening else []


def template_format(
    checkpoint: Checkpoint, tokenizer: Tokenizer, prompts: PromptTokenizer
) -> TemplateFormat | None:
    """The checkpoint's own chat format, or None for a model that ships no template."""
    file, config_file = checkpoint.path / "chat_template.jinja", checkpoint.path / "tokenizer_config.json"
    try:
        config = json.loads(config_file.read_bytes()) if config_file.exists() else {}
        source = file.read_text("utf-8-sig") if file.exists() else config.get("chat_template")
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}.get("default")
        variables = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in config.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        return TemplateFormat(source, variables, tokenizer, prompts) if source else None
    except (TemplateError, ValueError) as error:
        raise CheckpointError(
            f"The chat template of {checkpoint.path} cannot be read ({error}). "
            f"Repair its {file.name} or {config_file.name}."
        ) from error


def _may_think(conversation: Conversation) -> bool:
    """A response format binds the answer from its first token, which leaves no room for reasoning."""
    return conversation.thinking and conversation.response_format is None


def _refuse_tools(conversation: Conversation) -> None:
    if conversation.tools:
        raise InvalidRequest(
            "This model has no tool format, so `tools` cannot be honoured. "
            "Leave them out, or serve a DeepSeek model.",
            param="tools",
            code="unsupported_parameter",
        )
    if any(message.calls or message.role == "tool" for message in conversation.messages):
        raise InvalidRequest(
            "This model has no tool format, so `messages` cannot hold tool calls or their results.",
            param="messages",
        )


def _to_json(value: Any, **options: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, **{**options, "ensure_ascii": False})


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
