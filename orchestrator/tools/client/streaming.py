"""Streams answers from an OpenAI-compatible server."""

import asyncio
import json
import random
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from time import perf_counter
from typing import TypeVar
from urllib.parse import urlsplit

import aiohttp
from aiohttp.http import HttpProcessingError

from orchestrator.tools.client.answer import Answer, Json, complaint

CHAT, COMPLETIONS = "chat/completions", "completions"
_MAX_EVENT_BYTES = 4 << 20
_MAX_COMPLAINT = 300
_CONNECT_SECONDS = 30
_NETWORK = (aiohttp.ClientError, HttpProcessingError, OSError)
_MISSHAPEN = (ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError)

Item = TypeVar("Item")
Result = TypeVar("Result")


class Unusable(Exception):
    """The server cannot be tested at all."""


@dataclass(frozen=True)
class Target:
    url: str
    model: str | None = None
    api_key: str | None = None
    timeout: float = 900


class Client:
    def __init__(self, http: aiohttp.ClientSession, target: Target) -> None:
        self.http = http
        self.base = ""
        self.model = target.model or ""
        self.max_length: int | None = None
        self._target = target

    async def ask(self, route: str, body: Json, headers: dict[str, str] | None = None) -> Answer:
        """Whatever goes wrong is in the answer's `error`, beside what came before it."""
        answer = Answer(began=perf_counter())
        options = {"json": {"model": self.model, "stream": True, **body}, "headers": headers}
        try:
            async with (
                asyncio.timeout(self._target.timeout),
                self._admitted("POST", route, answer, options) as reply,
            ):
                await _read(reply, answer)
        except aiohttp.ConnectionTimeoutError:
            answer.error, answer.busy = f"no connection after {_CONNECT_SECONDS} s", False
        except TimeoutError:
            cause = "still refused as too busy" if answer.busy else "no whole answer"
            answer.error = f"{cause} after {self._target.timeout:g} s"
        except _NETWORK as error:
            answer.error, answer.busy = str(error) or type(error).__name__, False
        except _MISSHAPEN as error:
            answer.error = f"the reply is not in OpenAI's format ({type(error).__name__}: {error})"
        answer.ended = perf_counter()
        answer.error = answer.error and self._quotable(answer.error)
        return answer

    async def locate(self) -> None:
        """Find the API's root and the model."""
        roots, refusals = _roots(self._target.url), []
        for self.base in roots:
            if isinstance(models := await self._models(), dict):
                break
            refusals.append(models)
        else:
            self.base, models = roots[0], {}
            if not self.model:
                raise Unusable(
                    f"{self.base}/models gives no list ({refusals[0]}). Check the URL, or give --model."
                )
        if not self.model:
            if len(models) != 1:
                found = f"several models ({', '.join(models)})" if models else "no model"
                raise Unusable(
                    f"{self.base}/models lists {self._quotable(found)}. Check the URL, or give --model."
                )
            (self.model,) = models
        length = models.get(self.model, {}).get("max_model_len")
        self.max_length = length if isinstance(length, int) and length > 0 else None

    async def _models(self) -> dict[str, Json] | str:
        """The list at this root, or what came in its place."""
        attempt = Answer()
        try:
            async with (
                asyncio.timeout(self._target.timeout),
                self._admitted("GET", "models", attempt, {}) as reply,
            ):
                # A key may be good for answers and not for the list.
                if reply.status >= 500 or (reply.status in (401, 403) and not self.model):
                    raise self.refusal(reply.status, self._quotable(await _refusal(reply)))
                if reply.status != 200:
                    return self._quotable(await _refusal(reply))
                with suppress(*_MISSHAPEN):
                    return {str(row["id"]): row for row in json.loads(await _body(reply))["data"]}
        except _NETWORK as error:
            cause = "it stays too busy" if attempt.busy else str(error) or "it does not answer"
            raise Unusable(f"cannot reach {self.base}: {self._quotable(cause)}") from None
        return "the reply is not in OpenAI's format"

    def refusal(self, status: int | None, error: str | None) -> Unusable:
        advice = " Give a key with --api-key or OPENAI_API_KEY." if status in (401, 403) else ""
        return Unusable(f"{self.base} does not serve us: {(error or '').rstrip('.')}.{advice}")

    @asynccontextmanager
    async def _admitted(
        self, method: str, route: str, answer: Answer, options: Json
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """The first reply that does not ask us to come back later."""
        while True:
            async with self.http.request(
                method, f"{self.base}/{route}", allow_redirects=False, **options
            ) as reply:
                after = reply.headers.get("Retry-After", "")
                answer.status = reply.status
                answer.busy = reply.status == 429 or (reply.status == 503 and bool(after))
                if not answer.busy:
                    yield reply
                    return
            asked = re.fullmatch(r"[0-9]+(\.[0-9]+)?", after)
            seconds = float(after) if asked else 0.25 * 2 ** min(answer.turned_away, 6)
            answer.turned_away += 1
            # At random, so that those who were refused together do not come back together.
            await asyncio.sleep(max(seconds, 0.05) * random.uniform(1, 1.25))

    def _quotable(self, text: str) -> str:
        key = (self._target.api_key or "").strip()
        # A short placeholder, such as "x", is no secret and is part of many words.
        hidden = text.replace(key, "[key]") if len(key) >= 8 else text
        return " ".join(hidden.split())[:_MAX_COMPLAINT]


@asynccontextmanager
async def connect(target: Target) -> AsyncIterator[Client]:
    key = (target.api_key or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise Unusable("the API key has characters that an HTTP header cannot carry.")
    async with aiohttp.ClientSession(
        # We drop an idle connection before any server does, so that no request meets one that is closing.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=1),
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
        headers={"Authorization": f"Bearer {key}"} if key else None,
        read_bufsize=_MAX_EVENT_BYTES // 2,
    ) as http:
        client = Client(http, target)
        await client.locate()
        yield client


async def at_once(
    count: int, job: Callable[[Item], Awaitable[Result]], items: Sequence[Item]
) -> list[Result]:
    """`job` of each item, with `count` of them running at a time."""
    results: dict[int, Result] = {}
    queue = enumerate(items)

    async def work() -> None:
        for index, item in queue:
            results[index] = await job(item)

    await asyncio.gather(*(work() for _ in range(min(count, len(items)))))
    return [results[index] for index in range(len(items))]


def _roots(url: str) -> list[str]:
    """Where the API may be, the likelier place first."""
    url = url.strip() if "://" in url else f"http://{url.strip()}"
    try:
        parts = urlsplit(url)
        plain = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        plain = False
    if not plain or parts.username is not None or parts.query:
        raise Unusable("the URL must be like http://HOST:PORT or https://HOST/v1, with no user or query.")
    path = re.sub(r"/(chat/completions|completions|models)$", "", parts.path.rstrip("/"))
    root = f"{parts.scheme}://{parts.netloc}{path}"
    return [root] if root.endswith("/v1") else [f"{root}/v1", root]


async def _read(reply: aiohttp.ClientResponse, answer: Answer) -> None:
    if reply.status != 200:
        answer.error = await _refusal(reply)
        return
    done = False
    if reply.content_type == "application/json":
        answer.take(json.loads(await _body(reply)), perf_counter())
    else:
        async for line in reply.content:
            name, _, data = line.decode("utf-8-sig", errors="replace").partition(":")
            if name == "data" and (data := data.strip()):
                if done := data == "[DONE]":
                    break
                answer.take(json.loads(data), perf_counter())
    if not (answer.error or answer.finish or done):
        answer.error = "the stream ended before the answer did"
    elif answer.finish in ("error", "abort"):
        answer.error = answer.error or f"the server gave up, with finish_reason {answer.finish}"


async def _body(reply: aiohttp.ClientResponse) -> bytes:
    data = bytearray()
    while len(data) < _MAX_EVENT_BYTES and (piece := await reply.content.readany()):
        data += piece
    return bytes(data)


async def _refusal(reply: aiohttp.ClientResponse) -> str:
    text = reply.headers.get("Location") or (await _body(reply)).decode("utf-8-sig", errors="replace")
    with suppress(ValueError, RecursionError):
        text = complaint(json.loads(text))
    return f"HTTP {reply.status}: {text or reply.reason}"
