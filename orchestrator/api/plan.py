"""Turns a job into the workers' requests. It may take long, so it runs off the event loop."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from orchestrator.api.choice import Choice
from orchestrator.api.job import Job
from orchestrator.api.model import ServedModel
from orchestrator.chat_format import ChatFormat, Prompt
from orchestrator.conversation import Conversation, InvalidRequest
from workers.request import Request


@dataclass(frozen=True)
class Usage:
    prompt: int
    cached: int
    output: int
    reasoning: int


@dataclass(frozen=True)
class Plan:
    id: str
    model: ServedModel
    job: Job
    choices: Sequence[Choice]
    """`n` for each prompt, in order."""
    in_reasoning: bool

    def usage(self) -> Usage:
        """So far. Each prompt counts once, and is cached as far as it was for all of its choices."""
        n = self.job.options.n
        groups = [self.choices[start : start + n] for start in range(0, len(self.choices), n)]
        return Usage(
            prompt=sum(len(group[0].request.prompt) for group in groups),
            cached=sum(min(choice.cached_tokens for choice in group) for group in groups),
            output=sum(len(choice.tokens) for choice in self.choices),
            reasoning=sum(choice.reasoning_tokens for choice in self.choices),
        )


def make_plan(request_id: str, job: Job, model: ServedModel, max_length: int) -> Plan:
    source, options = job.source, job.options
    prompts: list[Sequence[int]]
    if isinstance(source, Conversation):
        _check_characters(sum(len(m.content) for m in source.messages), model, max_length, "messages")
        chat = chat_format(model)
        prompt: Prompt = chat.prompt(source)
        prompts = [_checked(prompt.tokens, max_length, "messages")]
        grammar, in_reasoning = chat.grammar(source, prompt), prompt.in_reasoning
    else:
        prompts = [_checked(_raw_tokens(raw, model, max_length), max_length, "prompt") for raw in source]
        grammar, in_reasoning = None, False
    stop_tokens = (*(() if options.ignore_eos else model.stop_tokens), *options.stop_tokens)
    choices: list[Choice] = []
    for tokens in prompts:
        for draw in range(options.n):
            request = Request(
                id=f"{request_id}-{len(choices)}",
                prompt=tokens,
                max_tokens=min(options.max_tokens or max_length, max_length - len(tokens)),
                sampling=replace(options.sampling, seed=options.seed_for(draw)),
                stop_tokens=stop_tokens,
                grammar=grammar,
                salt=options.salt,
                priority=options.priority,
            )
            parser = chat.parser(source, prompt) if isinstance(source, Conversation) else None
            choices.append(Choice(len(choices), request, model.vocabulary, parser, options.stop))
    return Plan(request_id, model, job, choices, in_reasoning)


def chat_format(model: ServedModel) -> ChatFormat:
    if model.chat is None:
        raise InvalidRequest(f"{model.name} has no chat template. Use /v1/completions.", param="messages")
    return model.chat


def encode_raw(text: str, model: ServedModel) -> list[int]:
    """The caller writes a raw prompt whole, so its markers are meant. The batch call releases the GIL."""
    return list(model.tokenizer.encode_batch_fast([text])[0].ids)


def _raw_tokens(raw: str | list[int], model: ServedModel, max_length: int) -> list[int]:
    if isinstance(raw, list):
        return raw
    _check_characters(len(raw), model, max_length, "prompt")
    return encode_raw(raw, model)


def _check_characters(count: int, model: ServedModel, max_length: int, param: str) -> None:
    if count > max_length * model.longest_token:
        raise _too_long(f"at least {count // model.longest_token}", max_length, param)


def _checked(tokens: Sequence[int], max_length: int, param: str) -> Sequence[int]:
    if not tokens:
        raise InvalidRequest(f"`{param}` must not be empty.", param=param)
    if len(tokens) >= max_length:
        raise _too_long(str(len(tokens)), max_length, param)
    return tokens


def _too_long(count: str, max_length: int, param: str) -> InvalidRequest:
    # Anthropic's clients know an overflow by the first phrase, and OpenAI's by the second or by the code.
    return InvalidRequest(
        f"The prompt is too long: {count} tokens. This model's maximum context length is {max_length} "
        "tokens, the answer included. Shorten the prompt.",
        param=param,
        code="context_length_exceeded",
    )
