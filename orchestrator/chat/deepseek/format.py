"""DeepSeek's chat format: the encoder for prompts, and the profile's tool format for answers."""

import logging

from orchestrator.chat.conversation import Conversation
from orchestrator.chat.deepseek import wording
from orchestrator.chat.deepseek.encoder import encode
from orchestrator.chat.deepseek.profiles import Profile, choose_profile
from orchestrator.chat.deepseek.vectors import check_vectors
from orchestrator.chat.format import ChatFormat, OutputParser
from orchestrator.chat.grammar.spec import GrammarSpec
from orchestrator.chat.tool_formats.answer_grammar import answer_spec
from orchestrator.chat.tool_formats.registry import AUTO, TOOL_FORMATS, named_tool_format
from orchestrator.text.prompt import Prompt
from orchestrator.text.tokenizing import PromptTokenizer
from workers.checkpoint.files import Checkpoint

log = logging.getLogger(__name__)


class DeepSeekFormat(ChatFormat):
    reasons = True

    def __init__(self, profile: Profile, tokenizer: PromptTokenizer, tool_format: str = AUTO) -> None:
        self.name = profile.name
        self._profile = profile
        self._tokenizer = tokenizer
        self._tool_format = named_tool_format(tool_format) or TOOL_FORMATS[profile.dialect.name]
        self.markers = self._tool_format.markers

    def prompt(self, conversation: Conversation, tenant: str) -> Prompt:
        pieces, in_reasoning = encode(conversation, self._profile)
        return self._tokenizer.prompt(pieces, tenant, in_reasoning=in_reasoning)

    def grammar_spec(self, conversation: Conversation, prompt: Prompt) -> GrammarSpec | None:
        return answer_spec(
            conversation,
            self._tool_format,
            in_reasoning=prompt.in_reasoning,
            marker_ids=self._tokenizer.marker_ids,
        )

    def parser(self, conversation: Conversation, prompt: Prompt) -> OutputParser:
        return self._tool_format.parser(
            conversation.tools, conversation.tool_choice, in_reasoning=prompt.in_reasoning
        )


def deepseek_format(
    checkpoint: Checkpoint, profile: str | None, tokenizer: PromptTokenizer, tool_format: str = AUTO
) -> DeepSeekFormat | None:
    """The format of the named profile or the checkpoint's own, if it has one. Raises `CheckpointError`."""
    chosen = choose_profile(checkpoint, profile)
    if chosen is None:
        return None
    if checked := check_vectors(checkpoint.path / "encoding" / "tests", chosen):
        log.info("The profile matches the model's %d test vectors.", checked)
    chat = DeepSeekFormat(chosen, tokenizer, tool_format)
    markers = (wording.BOS, wording.EOS, wording.USER, wording.ASSISTANT, chosen.system, *chat.markers)
    if missing := [marker for marker in markers if marker and marker not in tokenizer.marker_ids]:
        log.warning(
            "The tokenizer has no token for %s, so the model cannot tell these markers from a user's text. "
            "Check that %s is this model's profile.",
            " ".join(missing),
            chosen.name,
        )
    return chat
