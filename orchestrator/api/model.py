"""What a router knows of the model that it serves: all but the weights."""

from dataclasses import dataclass

from tokenizers import Tokenizer

from orchestrator.api.settings import ApiSettings
from orchestrator.chat_format import ChatFormat
from orchestrator.deepseek.format import deepseek_format
from orchestrator.detokenizer import Vocabulary
from orchestrator.template_format import template_format
from orchestrator.tokenizing import PromptTokenizer
from workers.checkpoint import CheckpointError, locate


@dataclass(frozen=True)
class ServedModel:
    name: str
    tokenizer: Tokenizer
    vocabulary: Vocabulary
    chat: ChatFormat | None
    """None for a base model, which only completes text."""
    stop_tokens: tuple[int, ...]
    vocab_size: int
    longest_token: int
    """In characters. It bounds a text's tokens from below, without tokenizing it."""


def load_model(settings: ApiSettings) -> ServedModel:
    """Raises `CheckpointError`. It is also the check to run before anything is started."""
    checkpoint = locate(settings.model, weights=False)
    try:
        tokenizer = Tokenizer.from_file(str(checkpoint.path / "tokenizer.json"))
    except Exception as error:  # The library raises nothing narrower.
        raise CheckpointError(
            f"The tokenizer.json of {settings.model} cannot be read ({error}). Add that file to the model."
        ) from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    prompts = PromptTokenizer(tokenizer)
    spellings = tokenizer.get_vocab()
    return ServedModel(
        name=settings.served_model_name or settings.model,
        tokenizer=tokenizer,
        vocabulary=Vocabulary(tokenizer),
        chat=deepseek_format(checkpoint, settings.profile, prompts)
        or template_format(checkpoint, tokenizer, prompts),
        stop_tokens=checkpoint.stop_tokens,
        vocab_size=checkpoint.config.get("vocab_size") or len(spellings),
        longest_token=max(map(len, spellings)),
    )
