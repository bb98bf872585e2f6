"""A request's choices, each with the request that a worker gets for it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from orchestrator.api.completion.choice import CompletionChoice
from orchestrator.api.completion.echo import Echo, echoed_values
from orchestrator.api.completion.params import CompletionParams, RawPrompts
from orchestrator.api.completion.thinking import ends_in_reasoning, thinking_budget
from orchestrator.chat.conversation import Conversation
from orchestrator.chat.grammar.response import response_spec
from orchestrator.chat.grammar.spec import GrammarSpec
from orchestrator.chat.model import ServedModel
from orchestrator.config.errors import InvalidRequest
from workers.api.request import Request

MAX_COPIED_IDS = 1 << 24
MAX_COPIED_GRAMMAR = 64 << 20
"""Each choice takes its own copy of the prompt and the grammar to a worker. These limit all the copies."""


@dataclass(frozen=True)
class Usage:
    prompt: int
    cached: int
    output: int
    reasoning: int


@dataclass(frozen=True)
class Completion:
    id: str
    model: ServedModel
    params: CompletionParams
    choices: Sequence[CompletionChoice]
    """`n` for each prompt, in order."""
    in_reasoning: bool
    grammar_spec: GrammarSpec | None
    echoed_values: int = 0
    """The tokens of prompts, and their alternatives, that the reply lists."""

    @property
    def copied_ids(self) -> int:
        """The token ids that its choices take to the workers."""
        requests = (choice.request for choice in self.choices)
        return sum(len(r.prompt) + len(r.stop_tokens) + len(r.sampling.logit_bias) for r in requests)

    @property
    def tokens(self) -> int:
        """Those of its prompts, and of its answers so far."""
        prompts = sum(len(choice.request.prompt) for choice in self.choices[:: self.params.n])
        return prompts + sum(len(choice.tokens) for choice in self.choices)

    def set_grammar(self, grammar: str) -> None:
        if len(grammar) * len(self.choices) > MAX_COPIED_GRAMMAR:
            raise InvalidRequest(
                f"Each choice needs a copy of the grammar, and together they are over the limit of "
                f"{MAX_COPIED_GRAMMAR >> 20} MiB. Set `n` to {MAX_COPIED_GRAMMAR // len(grammar)} or less.",
                param="n",
            )
        for choice in self.choices:
            choice.request = replace(choice.request, grammar=grammar)

    def usage(self) -> Usage:
        """So far. Each prompt counts once, and is cached as far as it was for all of its choices."""
        n = self.params.n
        groups = [self.choices[start : start + n] for start in range(0, len(self.choices), n)]
        return Usage(
            prompt=sum(len(group[0].request.prompt) for group in groups),
            cached=sum(min(choice.cached_tokens for choice in group) for group in groups),
            output=sum(len(choice.tokens) for choice in self.choices),
            reasoning=sum(choice.reasoning_tokens for choice in self.choices),
        )


def prepare_completion(
    request_id: str,
    params: CompletionParams,
    model: ServedModel,
    max_length: int,
    tenant: str,
    traceparent: str,
) -> Completion:
    """Renders and tokenizes the prompts. That may take long, so call it off the event loop."""
    source = params.source
    prompts: list[Sequence[int]]
    if isinstance(source, Conversation):
        chat = model.chat_format()
        prompt = chat.prompt(source, tenant)
        prompts = [_checked(prompt.tokens, max_length, "messages")]
        grammar_spec, in_reasoning = chat.grammar_spec(source, prompt), prompt.in_reasoning
    else:
        encode = partial(model.encode_raw, tenant=tenant, add_special_tokens=source.add_special_tokens)
        prompts = [
            _checked(encode(raw) if isinstance(raw, str) else raw, max_length, "prompt")
            for raw in source.prompts
        ]
        grammar_spec = response_spec(source.response_format) if source.response_format else None
        in_reasoning = False
    if params.max_prompt_tokens and (longest := max(map(len, prompts))) > params.max_prompt_tokens:
        raise InvalidRequest(
            f"The prompt has {longest} tokens, more than `truncate_prompt_tokens`, and Baton cuts no prompt. "
            "Shorten it, or leave that field out.",
            param="truncate_prompt_tokens",
        )
    stop_tokens = (*(() if params.ignore_eos else model.stop_tokens), *params.stop_tokens)
    choices: list[CompletionChoice] = []
    echoed, alternatives = 0, params.prompt_alternatives
    if params.echo or alternatives is not None:
        echoed = echoed_values(prompts, params.n, alternatives, "echo" if params.echo else "prompt_logprobs")
    for number, tokens in enumerate(prompts):
        wanted = max_length if params.max_tokens is None else max(1, params.max_tokens)
        max_tokens, budget = min(wanted, max_length - len(tokens)), None
        if params.thinking_budget is not None and params.thinking_budget < max_tokens:
            opened = ends_in_reasoning(tokens, model) if isinstance(source, RawPrompts) else in_reasoning
            budget = thinking_budget(params.thinking_budget, model, tenant, in_reasoning=opened)
        echo = Echo(tokens, _echoed_text(params, number, model)) if echoed else None
        for draw in range(params.n):
            request = Request(
                id=f"{request_id}-{len(choices)}",
                prompt=tokens,
                max_tokens=max_tokens,
                sampling=replace(params.sampling, seed=params.seed_for(draw), unseeded=params.seed is None),
                stop_tokens=stop_tokens,
                salt=params.salt,
                priority=params.priority,
                rank=params.rank,
                tenant=tenant,
                traceparent=traceparent,
                session=params.session,
                min_tokens=min(params.min_tokens, max_tokens) if stop_tokens else 0,
                thinking_budget=budget,
                prompt_logprobs=None if draw else alternatives,
            )
            parser = chat.parser(source, prompt) if isinstance(source, Conversation) else None
            choices.append(CompletionChoice(len(choices), request, model.vocabulary, parser, params, echo))
    completion = Completion(request_id, model, params, choices, in_reasoning, grammar_spec, echoed)
    if completion.copied_ids > MAX_COPIED_IDS:
        raise InvalidRequest(
            f"Each choice needs a copy of its prompt: {completion.copied_ids} tokens in all, over the limit "
            f"of {MAX_COPIED_IDS}. Ask for fewer choices.",
            param="n",
        )
    return completion


def _echoed_text(params: CompletionParams, number: int, model: ServedModel) -> str:
    if not (params.echo and isinstance(params.source, RawPrompts)):
        return ""
    sent = params.source.prompts[number]
    return sent if isinstance(sent, str) else model.vocabulary.text_of(sent)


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
