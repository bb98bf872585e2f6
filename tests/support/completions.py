"""Token-level calls to a running `Baton`."""

import contextlib
import http.client
import json
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass


@dataclass
class Answer:
    prompt: list
    tokens: list
    logprobs: list
    cached_tokens: int


def prompt_of(length, seed, vocabulary=256):
    """Prompts with different seeds share no page."""
    chosen = random.Random(f"{length} {seed}")
    return [chosen.randrange(3, vocabulary) for _ in range(length)]


def body_of(baton, prompt, count, **more):
    greedy = {"temperature": 0, "ignore_eos": True, "return_token_ids": True, "logprobs": 0}
    return {"model": baton.model, "prompt": prompt, "max_tokens": count, **greedy, **more}


def complete(baton, prompt, count, **more):
    reply = baton.http.post("/v1/completions", json=body_of(baton, prompt, count, **more))
    assert reply.status_code == 200, reply.text
    (choice,), usage = reply.json()["choices"], reply.json()["usage"]
    assert len(choice["token_ids"]) == count
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return Answer(prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"], cached)


def complete_all(baton, prompts, count, **more):
    """All at once."""
    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(lambda prompt: complete(baton, prompt, count, **more), prompts))


@contextlib.contextmanager
def streaming(baton, prompt, count, **more):
    """An iterator over the answer's token ids. Leaving the block hangs up."""

    def tokens(reply):
        for line in reply.iter_lines():
            if line.startswith("data: {"):
                event = json.loads(line.removeprefix("data: "))
                assert "error" not in event, event
                yield from (token for choice in event["choices"] for token in choice.get("token_ids") or ())

    body = body_of(baton, prompt, count, stream=True, **more)
    with baton.http.stream("POST", "/v1/completions", json=body) as reply:
        yield tokens(reply.raise_for_status())


@contextlib.contextmanager
def unanswered(baton, prompt, count, **more):
    """Sends a request and reads nothing. Leaving the block hangs up."""
    connection = http.client.HTTPConnection(baton.url.removeprefix("http://"))
    with contextlib.closing(connection):
        body = json.dumps(body_of(baton, prompt, count, **more))
        connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        yield
