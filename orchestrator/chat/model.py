"""What a router knows of the model that it serves: all but the weights."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tokenizers import Tokenizer

from orchestrator.chat.deepseek.format import deepseek_format
from orchestrator.chat.format import ChatFormat
from orchestrator.chat.template.format import template_format
from orchestrator.chat.think import THINK_TAGS
from orchestrator.config.api import ApiSettings
from orchestrator.config.errors import InvalidRequest
from orchestrator.config.sampling import recommended_sampling
from orchestrator.text.detokenizer import Vocabulary
from orchestrator.text.tokenizing import Markup, PromptTokenizer
from workers.checkpoint.files import CheckpointError, locate


@dataclass(frozen=True)
class ServedModel:
    name: str
    prompts: PromptTokenizer
    framing: tuple[list[int], list[int]]
    """The special tokens that the tokenizer puts before and after a text."""
    vocabulary: Vocabulary
    chat: ChatFormat | None
    """None for a base model, which only completes text."""
    stop_tokens: tuple[int, ...]
    vocab_size: int
    sampling_defaults: Mapping[str, float] = field(default_factory=dict)
    """For the fields that a request leaves out."""

    def encode_raw(self, text: str, tenant: str, *, add_special_tokens: bool) -> Sequence[int]:
        """The caller writes a raw prompt whole, so its markers are meant."""
        before, after = self.framing if add_special_tokens else ([], [])
        tokens = array("I", before)
        tokens.extend(self.prompts.prompt([Markup(text)], tenant).tokens)
        tokens.extend(after)
        return tokens

    def chat_format(self) -> ChatFormat:
        if self.chat is None:
            raise InvalidRequest(f"{self.name} has no chat template. Use /v1/completions.", param="messages")
        return self.chat


def load_model(settings: ApiSettings) -> ServedModel:
    """Raises `CheckpointError`. It is also the check to run before anything is started."""
    checkpoint = locate(settings.model, settings.revision, weights=False)
    try:
        tokenizer = Tokenizer.from_file(str(checkpoint.path / "tokenizer.json"))
    except Exception as error:  # The library raises nothing narrower.
        raise CheckpointError(
            f"The tokenizer.json of {settings.model} cannot be read ({error}). Add that file to the model."
        ) from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    prompts = PromptTokenizer(tokenizer, max_length=checkpoint.max_length)
    chat: ChatFormat | None = deepseek_format(checkpoint, settings.profile, prompts, settings.tool_format)
    chat = chat or template_format(checkpoint, prompts, settings.tool_format)
    return ServedModel(
        name=settings.served_model_name or settings.model,
        prompts=prompts,
        framing=_framing(tokenizer),
        vocabulary=Vocabulary(tokenizer, kept=chat.markers if chat else THINK_TAGS),
        chat=chat,
        stop_tokens=checkpoint.stop_tokens,
        vocab_size=checkpoint.vocab_size,
        sampling_defaults=recommended_sampling(checkpoint) if settings.checkpoint_sampling else {},
    )


def _framing(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    probe = tokenizer.encode("a")
    added: list[int] = probe.special_tokens_mask
    start = added.index(0)
    return probe.ids[:start], probe.ids[start + added.count(0) :]
