"""DeepSeek's chat format: the encoder for prompts, and DSML's grammar and parser for answers."""

import logging

from orchestrator.chat.conversation import Conversation
from orchestrator.chat.deepseek import wording
from orchestrator.chat.deepseek.encoder import encode
from orchestrator.chat.deepseek.profiles import Profile, choose_profile
from orchestrator.chat.deepseek.vectors import check_vectors
from orchestrator.chat.format import OutputParser
from orchestrator.chat.tool_formats.dsml.dialects import ANSWER_MARKERS
from orchestrator.chat.tool_formats.dsml.grammar import answer_grammar
from orchestrator.chat.tool_formats.dsml.parser import Parser
from orchestrator.text.prompt import Prompt
from orchestrator.text.tokenizing import PromptTokenizer
from workers.checkpoint.files import Checkpoint

log = logging.getLogger(__name__)


class DeepSeekFormat:
    def __init__(self, profile: Profile, tokenizer: PromptTokenizer) -> None:
        self.name = profile.name
        self._profile = profile
        self._tokenizer = tokenizer
        self._token_ids = {m: tokenizer.marker_ids[m] for m in ANSWER_MARKERS if m in tokenizer.marker_ids}

    def prompt(self, conversation: Conversation) -> Prompt:
        pieces, in_reasoning = encode(conversation, self._profile)
        return self._tokenizer.prompt(pieces, in_reasoning=in_reasoning)

    def grammar(self, conversation: Conversation, prompt: Prompt) -> str | None:
        return answer_grammar(
            conversation, self._profile.dialect, in_reasoning=prompt.in_reasoning, token_ids=self._token_ids
        )

    def parser(self, conversation: Conversation, prompt: Prompt) -> OutputParser:
        return Parser(conversation.tools, conversation.tool_choice, in_reasoning=prompt.in_reasoning)


def deepseek_format(
    checkpoint: Checkpoint, profile: str | None, tokenizer: PromptTokenizer
) -> DeepSeekFormat | None:
    """The format of the named profile or the checkpoint's own, if it has one. Raises `CheckpointError`."""
    chosen = choose_profile(checkpoint, profile)
    if chosen is None:
        return None
    if checked := check_vectors(checkpoint.path / "encoding" / "tests", chosen):
        log.info("The profile matches the model's %d test vectors.", checked)
    markers = (wording.BOS, wording.EOS, wording.USER, wording.ASSISTANT, chosen.system, *ANSWER_MARKERS)
    if missing := [marker for marker in markers if marker and marker not in tokenizer.marker_ids]:
        log.warning(
            "The tokenizer has no token for %s, so the model cannot tell these markers from a user's text. "
            "Check that %s is this model's profile.",
            " ".join(missing),
            chosen.name,
        )
    return DeepSeekFormat(chosen, tokenizer)
