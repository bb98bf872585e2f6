"""The chat format of models that ship a Jinja chat template: text and reasoning, but no tools."""

import json
import re
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from orchestrator.chat.conversation import Conversation
from orchestrator.chat.format import ChatFormat
from orchestrator.chat.grammar.response import response_spec
from orchestrator.chat.grammar.spec import GrammarSpec
from orchestrator.chat.template.parser import ThinkParser
from orchestrator.chat.think import THINK_CLOSE, THINK_OPEN, THINK_TAGS
from orchestrator.config.errors import InvalidRequest
from orchestrator.text.prompt import Prompt
from orchestrator.text.tokenizing import Markup, PromptTokenizer, well_formed
from workers.checkpoint.files import Checkpoint, CheckpointError

# Well-formed text holds no surrogates, so they can stand in for characters while the template runs.
_FIRST_STAND_IN = 0xD800
_END_OF_PREFIX = "\udfff"
# transformers' own tag, which encloses the spans to train on and renders nothing.
_GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")


class TemplateFormat(ChatFormat):
    name = "template"
    markers = THINK_TAGS

    def __init__(
        self, source: str, variables: Mapping[str, str], tokenizer: Tokenizer, prompts: PromptTokenizer
    ) -> None:
        """`variables` are those that name tokens, such as `bos_token`. Raises `TemplateError`."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        functions = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        parsed = environment.parse(_GENERATION_TAG.sub(r"\1\2with\3", source))
        self._variables = meta.find_undeclared_variables(parsed)
        self._template = environment.from_string(parsed, {**variables, **functions})
        self._prompts = prompts
        markers = [entry.content for entry in tokenizer.get_added_tokens_decoder().values()]
        self._thinks = THINK_CLOSE in markers
        # With these hidden, no marker can begin in a message, whatever the template puts next to it.
        initials = sorted({marker[0] for marker in markers if not marker[0].isspace()})
        self._stand_ins = {char: chr(_FIRST_STAND_IN + rank) for rank, char in enumerate(initials)}

    def prompt(self, conversation: Conversation, tenant: str) -> Prompt:
        _refuse_tools(conversation)
        if names := conversation.template_arguments & self._variables:
            param = f"chat_template_kwargs.{min(names)}"
            raise InvalidRequest(
                f"`{param}` is not supported. Leave it out.", param=param, code="unsupported_parameter"
            )
        text = self._render(conversation)
        in_reasoning = self._thinks and text.rstrip().endswith(THINK_OPEN)
        if in_reasoning and not _may_think(conversation):  # Some templates open the block regardless.
            text, in_reasoning = f"{text}{THINK_CLOSE}\n\n", False
        return self._prompts.prompt(self._pieces(text), tenant, in_reasoning=in_reasoning)

    def grammar_spec(self, conversation: Conversation, prompt: Prompt) -> GrammarSpec | None:
        response = conversation.response_format
        return response_spec(response) if response else None

    def parser(self, conversation: Conversation, prompt: Prompt) -> ThinkParser:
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
