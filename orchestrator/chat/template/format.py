"""The chat format of models that ship a Jinja chat template."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from jinja2 import TemplateError

from orchestrator.chat.conversation import Conversation
from orchestrator.chat.format import ChatFormat, OutputParser
from orchestrator.chat.grammar.response import enforced_format, response_spec
from orchestrator.chat.grammar.spec import GrammarSpec
from orchestrator.chat.template.abilities import Abilities, abilities_of
from orchestrator.chat.template.jinja import JinjaTemplate
from orchestrator.chat.template.messages import template_messages, template_tools
from orchestrator.chat.template.parser import ThinkParser
from orchestrator.chat.template.stand_ins import StandIns
from orchestrator.chat.think import THINK_CLOSE, THINK_OPEN, THINK_TAGS
from orchestrator.chat.tool_formats.answer_grammar import answer_spec
from orchestrator.chat.tool_formats.base import ToolFormat
from orchestrator.chat.tool_formats.registry import AUTO, choose_tool_format, no_tool_format
from orchestrator.config.errors import InvalidRequest
from orchestrator.text.prompt import Prompt
from orchestrator.text.tokenizing import Markup, PromptTokenizer
from workers.checkpoint.files import Checkpoint, CheckpointError

log = logging.getLogger(__name__)

# A surrogate, which no well-formed text holds.
_END_OF_PREFIX = "\udfff"
_OWN_VARIABLES = frozenset({"messages", "tools", "add_generation_prompt"})


class TemplateFormat(ChatFormat):
    name = "template"

    def __init__(
        self,
        source: str,
        tokens: Mapping[str, str],
        prompts: PromptTokenizer,
        *,
        tool_source: str | None = None,
        tool_format: str = AUTO,
    ) -> None:
        """`tool_source` is a second template, for requests with tools. Raises `TemplateError`."""
        self._prompts, self._tokens = prompts, tokens
        self._stand_ins = StandIns(prompts.marker_ids, prompts.markers)
        plain = JinjaTemplate(source, tokens, self._stand_ins)
        self._plain = self._for_tools = plain, abilities_of(plain)
        if tool_source:
            for_tools = JinjaTemplate(tool_source, tokens, self._stand_ins)
            self._for_tools = for_tools, abilities_of(for_tools)
        self.tool_format = choose_tool_format(tool_format, tool_source or source)
        self.markers = self.tool_format.markers if self.tool_format else THINK_TAGS
        self.reasons = any(tag in source for tag in THINK_TAGS)

    def prompt(self, conversation: Conversation, tenant: str) -> Prompt:
        try:
            text = self._render(conversation)
        except (TemplateError, RecursionError) as error:
            cause = self._stand_ins.reveal(str(error)[:512]).replace(_END_OF_PREFIX, "")
            raise InvalidRequest(
                f"The model's chat template refuses these messages: {cause}", param="messages"
            ) from error
        in_reasoning = text.rstrip().endswith(THINK_OPEN)
        if in_reasoning and not _may_think(conversation):  # Some templates open the block regardless.
            text, in_reasoning = f"{text}{THINK_CLOSE}\n\n", False
        return self._prompts.prompt(self._pieces(text), tenant, in_reasoning=in_reasoning)

    def grammar_spec(self, conversation: Conversation, prompt: Prompt) -> GrammarSpec | None:
        if not _uses_tools(conversation):
            response = enforced_format(conversation)
            return response_spec(response) if response else None
        decided = conversation.continue_last or prompt.text.rstrip().endswith(THINK_TAGS)
        return answer_spec(
            conversation,
            self._usable_tool_format(),
            in_reasoning=prompt.in_reasoning,
            may_open=self.reasons and _may_think(conversation) and not decided,
            marker_ids=self._prompts.marker_ids,
        )

    def parser(self, conversation: Conversation, prompt: Prompt) -> OutputParser:
        if _uses_tools(conversation):
            return self._usable_tool_format().parser(
                conversation.tools, conversation.tool_choice, in_reasoning=prompt.in_reasoning
            )
        may_open = self.reasons or THINK_CLOSE in self._prompts.marker_ids
        return ThinkParser(may_open=may_open, in_reasoning=prompt.in_reasoning)

    def _usable_tool_format(self) -> ToolFormat:
        if self.tool_format is None:
            raise no_tool_format()
        if not self._for_tools[1].tools:
            raise InvalidRequest(
                "The model's chat template does not write tools, their calls and their results, so the model "
                "would not see them. Leave them out, or add a chat_template.jinja that does to the model.",
                param="tools",
                code="unsupported_parameter",
            )
        return self.tool_format

    def _render(self, conversation: Conversation) -> str:
        tool_format = self._usable_tool_format() if _uses_tools(conversation) else None
        template, can = self._for_tools if tool_format else self._plain
        named_ids = tool_format is not None and tool_format.name == "kimi-k2"
        tools = () if conversation.tool_choice.mode == "none" else conversation.tools
        variables = {
            **self._callers_variables(conversation, template, can),
            "messages": template_messages(conversation.messages, can, named_ids=named_ids),
            "tools": template_tools(tools, can),
            "add_generation_prompt": not conversation.continue_last,
        }
        hidden = {name: self._stand_ins.hide_in(value) for name, value in variables.items()}
        if conversation.continue_last:
            hidden["messages"][-1]["content"] += _END_OF_PREFIX
        return template.render(hidden).partition(_END_OF_PREFIX)[0]

    def _callers_variables(
        self, conversation: Conversation, template: JinjaTemplate, can: Abilities
    ) -> dict[str, Any]:
        sent = conversation.template_arguments
        variables = {name: sent[name] for name in template.variables if name in sent}
        if names := variables.keys() & {*_OWN_VARIABLES, *self._tokens}:
            param = f"chat_template_kwargs.{min(names)}"
            raise InvalidRequest(
                f"`{param}` is set by the server. Leave it out.", param=param, code="unsupported_parameter"
            )
        thinks = _may_think(conversation)
        # The templates that call the switch `thinking` have it off by default, and keep that default.
        if "thinking" in variables or not thinks:
            variables["thinking"] = thinks
        asked = conversation.effort_name or conversation.effort
        if asked and (thinks or asked == "none") and (effort := can.nearest_effort(asked)):
            variables["reasoning_effort"] = effort
        return variables | {"enable_thinking": thinks}

    def _pieces(self, text: str) -> Iterator[str]:
        start = 0
        for marker in self._prompts.markers.finditer(text):
            yield self._stand_ins.reveal(text[start : marker.start()])
            yield Markup(marker[0])
            start = marker.end()
        yield self._stand_ins.reveal(text[start:])


def template_format(
    checkpoint: Checkpoint, prompts: PromptTokenizer, tool_format: str
) -> TemplateFormat | None:
    """The checkpoint's own chat format, or None for a model that ships no template."""
    try:
        sources = _sources(checkpoint)
        if not (source := sources.get("default")):
            return None
        tokens, tool_source = checkpoint.named_tokens, sources.get("tool_use")
        chat = TemplateFormat(source, tokens, prompts, tool_source=tool_source, tool_format=tool_format)
    except (TemplateError, ValueError) as error:
        raise CheckpointError(
            f"The chat template of {checkpoint.path} cannot be read ({error}). "
            "Repair its chat_template.jinja or tokenizer_config.json."
        ) from error
    log.info("Chat template with the tool format %s.", chat.tool_format.name if chat.tool_format else "none")
    return chat


def _sources(checkpoint: Checkpoint) -> dict[str, str]:
    """The templates by name. Files come before the tokenizer's config, as in transformers."""
    files = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
    paths = {name: checkpoint.path / file for name, file in files.items()}
    if found := {name: path.read_text("utf-8-sig") for name, path in paths.items() if path.exists()}:
        return found
    listed = checkpoint.tokenizer_config.get("chat_template") or []
    return {"default": listed} if isinstance(listed, str) else {e["name"]: e["template"] for e in listed}


def _uses_tools(conversation: Conversation) -> bool:
    return bool(conversation.tools) or any(m.calls or m.role == "tool" for m in conversation.messages)


def _may_think(conversation: Conversation) -> bool:
    """A response format binds the answer from its first token, which leaves no room for reasoning."""
    return conversation.thinking and conversation.response_format is None
