"""Clients that each send their next request as soon as the last is answered."""

import random
from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.tools.client.answer import Answer, Json
from orchestrator.tools.client.capabilities import Capabilities, prose, said
from orchestrator.tools.client.streaming import CHAT, COMPLETIONS, Client, at_once
from orchestrator.tools.terminal import Stage


@dataclass(frozen=True)
class Workload:
    kind: str
    """`fixed`: single requests. `agent`: conversations, whose history is sent again in every turn."""
    clients: int
    sessions: int
    input_tokens: int
    output_tokens: int
    turns: int = 1
    turn_tokens: int = 0


async def drive(client: Client, workload: Workload, stage: Stage) -> list[list[Answer]]:
    """Each session's answers. The prompts are new in every run, so an earlier run's cache does not help."""
    capabilities = await _meet(client, workload)
    step = stage("Measuring", workload.sessions * workload.turns)
    return await at_once(
        workload.clients, lambda _: _converse(capabilities, workload, step), range(workload.sessions)
    )


async def _meet(client: Client, workload: Workload) -> Capabilities:
    """These few requests also warm the server up."""
    for route in (COMPLETIONS, CHAT) if workload.kind == "fixed" else (CHAT,):
        capabilities = Capabilities(client, route)
        if not (answer := await capabilities.greet()).error:
            break
        if answer.busy or answer.status is None or route == CHAT:
            raise client.refusal(answer.status, answer.error)
    usage = {"include_usage": True}
    if not await capabilities.adopt({"stream_options": usage | {"continuous_usage_stats": True}}):
        await capabilities.adopt({"stream_options": usage})
    await capabilities.adopt({"ignore_eos": True})
    await capabilities.adopt({"temperature": 0})
    await capabilities.measure_words()
    return capabilities


async def _converse(capabilities: Capabilities, workload: Workload, step: Callable[[], None]) -> list[Answer]:
    chance, answers = random.Random(), []
    prompt = said(
        capabilities.route, prose(chance, capabilities.words(workload.input_tokens - capabilities.overhead))
    )
    # As agents do, so that a router may keep a session where its history is cached.
    headers = {"x-session-affinity": f"{chance.getrandbits(64):x}"} if workload.kind == "agent" else None
    while True:
        answer = await capabilities.client.ask(
            capabilities.route, capabilities.body(workload.output_tokens) | prompt, headers
        )
        answers.append(answer)
        step()
        if answer.error or len(answers) == workload.turns:
            return answers
        more = said(CHAT, prose(chance, capabilities.words(workload.turn_tokens)))
        prompt["messages"] += [_replayed(answer), *more["messages"]]


def _replayed(answer: Answer) -> Json:
    reasoning = {"reasoning_content": answer.reasoning} if answer.reasoning else {}
    return {"role": "assistant", "content": answer.content, **reasoning}
