"""Turns a job into the workers' requests. It may take long, so it runs off the event loop."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from orchestrator.api.access import Caller
from orchestrator.api.choice import Choice
from orchestrator.api.job import Job
from orchestrator.chat.conversation import Conversation
from orchestrator.chat.model import ServedModel
from orchestrator.config.errors import InvalidRequest
from workers.api.request import Request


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


def make_plan(
    request_id: str,
    job: Job,
    model: ServedModel,
    max_length: int,
    caller: Caller,
    traceparent: str,
    session: str,
) -> Plan:
    source, options = job.source, job.options
    prompts: list[Sequence[int]]
    if isinstance(source, Conversation):
        chat = model.chat_format()
        prompt = chat.prompt(source)
        prompts = [_checked(prompt.tokens, max_length, "messages")]
        grammar, in_reasoning = chat.grammar(source, prompt), prompt.in_reasoning
    else:
        prompts = [_checked(_raw_tokens(raw, job, model), max_length, "prompt") for raw in source]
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
                salt=caller.salt(options.salt),
                priority=options.priority,
                tenant=caller.tenant,
                traceparent=traceparent,
                session=session or options.session,
            )
            parser = chat.parser(source, prompt) if isinstance(source, Conversation) else None
            choices.append(Choice(len(choices), request, model.vocabulary, parser, options.stop))
    return Plan(request_id, model, job, choices, in_reasoning)


def _raw_tokens(raw: str | list[int], job: Job, model: ServedModel) -> list[int]:
    return raw if isinstance(raw, list) else model.encode_raw(raw, add_special_tokens=job.add_special_tokens)


def _checked(tokens: Sequence[int], max_length: int, param: str) -> Sequence[int]:
    if not tokens:
        raise InvalidRequest(f"`{param}` must not be empty.", param=param)
    if len(tokens) >= max_length:
        # Anthropic's clients know an overflow by the first phrase, and OpenAI's by the second or the code.
        raise InvalidRequest(
            f"The prompt is too long: {len(tokens)} tokens. This model's maximum context length is "
            f"{max_length} tokens, the answer included. Shorten the prompt.",
            param=param,
            code="context_length_exceeded",
        )
    return tokens
