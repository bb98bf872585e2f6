"""How `baton scale`, `status` and `doctor` reach a router."""

import asyncio
from typing import Annotated, Any

import typer

from orchestrator.config.keys import read_secret
from orchestrator.tools.terminal import give_up

DEFAULT_URL = "http://127.0.0.1:8000"
CONNECT_SECONDS, ANSWER_SECONDS = 10, 1800
Url = Annotated[str, typer.Option("--url", metavar="URL", help="The server.")]
AdminKey = Annotated[
    str | None, typer.Option(envvar="BATON_ADMIN_KEY", metavar="KEY", help="Needed once the server has keys.")
]


class NoServer(Exception):
    """Nothing answers at the URL."""


def call(url: str, key: str | None, route: str, body: Any = None, seconds: float = ANSWER_SECONDS) -> Any:
    """GET an admin route or, with a body, POST to it. Raises `NoServer`; exits on a refusal."""
    try:
        secret = read_secret(key or None, many=False)
    except ValueError as error:
        give_up(f"the admin key cannot be used: {error}")
    # The URL that people have at hand is the one that their SDK uses.
    url = url.strip()
    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    headers = {"authorization": f"Bearer {secret}"} if secret else {}
    return asyncio.run(_call(base, headers, route, body, seconds))


async def _call(base: str, headers: dict[str, str], route: str, body: Any, seconds: float) -> Any:
    import aiohttp

    method, timeout = (
        "GET" if body is None else "POST",
        aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, total=seconds),
    )
    try:
        async with aiohttp.request(
            method, f"{base}/admin/{route}", json=body, headers=headers, timeout=timeout
        ) as reply:
            answer = await reply.json()
    except aiohttp.ContentTypeError as error:
        give_up(f"{base} answered {error.status}, and not as Baton does; check --url")
    except (aiohttp.ClientError, TimeoutError) as error:
        cause = str(error) or "timed out"
        raise NoServer(f"no server answers at {base} ({cause}); name it with --url") from None
    if reply.status != 200:
        match answer:
            case {"error": {"message": message}}:
                give_up(message)
        give_up(f"{base} answered {reply.status}; check --url")
    return answer
