"""A small server in OpenAI's format that is not Baton. A character is a token."""

import asyncio
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field

import typer
from aiohttp import web
from typer.testing import CliRunner


@dataclass
class Say:
    text: str = ""
    call: tuple[str, str] | None = None
    top: dict[int, dict[str, float]] = field(default_factory=dict)
    """The logprobs at these positions of the text. Elsewhere it is sure."""
    cut: bool = False


def solve(body):
    """The right answer to a probe."""
    messages = body.get("messages", [])
    text, last = json.dumps(messages), messages[-1] if messages else {"content": "", "role": "user"}
    codes = dict(re.findall(r"the (\w+) door is (\w+)", text))
    if asked := re.search(r"What is the code of the (\w+) door", last["content"]):
        return Say(codes[asked[1]])
    if last["role"] == "tool" and codes:
        return Say(call=("unlock", json.dumps({"code": codes["red"]})))
    if path := re.search(r"Read the file (\S+),", last["content"]):
        return Say(call=("read_file", json.dumps({"path": path[1]})))
    return Say("x" * body.get("max_tokens", 2))


@dataclass
class Foreign:
    """`damage` makes the answer of a conversation that was computed while another request ran."""

    answer: object = solve
    damage: object = None
    root: str = "/v1"
    models: tuple = ("toy",)
    key: str | None = None
    refused: tuple = ()
    """Fields that get a 400."""
    reasoning: str | None = None
    cache: str | None = None
    """`salted` or `shared`. It keeps damage, as pages do."""
    cache_size: int = 1 << 30
    usage: bool = True
    capacity: int = 1 << 30
    bodies: list = field(default_factory=list)
    running: int = 0
    most_running: int = 0
    turned_away: int = 0
    url: str = ""

    def __post_init__(self):
        self._damaged = {}

    async def handle(self, request):
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            message = f"Wrong key:\n{request.headers.get('Authorization')}"
            return web.json_response({"error": {"message": message}}, status=401)
        if request.path == f"{self.root}/models":
            return web.json_response({"data": [{"id": name} for name in self.models]})
        if request.path not in (f"{self.root}/chat/completions", f"{self.root}/completions"):
            raise web.HTTPNotFound
        body = await request.json()
        for name in self.refused:
            if f'"{name}":' in json.dumps(body):
                return web.json_response({"detail": f"No {name}; try max_completion_tokens."}, status=400)
        if self.running >= self.capacity:
            self.turned_away += 1
            return web.Response(status=429, headers={"Retry-After": "0"})
        self.bodies.append(body)
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        began, crowded = len(self.bodies), self.running > 1
        await asyncio.sleep(0.005)
        crowded |= len(self.bodies) > began
        self.running -= 1
        return self._reply(body, crowded)

    def _reply(self, body, crowded):
        texts = [each["content"] for each in body["messages"]] if "messages" in body else [body["prompt"]]
        key = body.get("cache_salt") if self.cache == "salted" else None, texts[0]
        hit = self.cache and key in self._damaged
        self._damaged[key] = damaged = self._damaged.pop(key) if hit else crowded
        if len(self._damaged) > self.cache_size:
            del self._damaged[next(iter(self._damaged))]
        say = self.answer(body)
        if damaged and self.damage:
            say = self.damage(say)
        choices = [{"delta": {self.reasoning: "Hm."}}] if self.reasoning else []
        for position, token in enumerate(say.text):
            choices.append({"delta": {"content": token}} if "messages" in body else {"text": token})
            if body.get("logprobs"):
                top = say.top.get(position, {token: -0.01, "~": -9})
                others = [{"token": other, "logprob": logprob} for other, logprob in top.items()]
                choices[-1]["logprobs"] = {
                    "content": [{"token": token, "logprob": top[token], "top_logprobs": others}]
                }
        if say.call:
            parts = {"name": say.call[0]}, {"arguments": say.call[1][:3]}, {"arguments": say.call[1][3:]}
            choices += [{"delta": {"tool_calls": [{"index": 0, "function": part}]}} for part in parts]
        chunks = [{"choices": [choice]} for choice in choices]
        if not say.cut:
            chunks.append({"choices": [{"delta": {}, "finish_reason": "stop"}]})
        if self.usage and "stream_options" in body:
            counts = {"prompt_tokens": 3 + len(" ".join(texts).split()), "completion_tokens": len(say.text)}
            cached = {"cached_tokens": len(texts[0].split()) if hit else 0}
            chunks.append({"choices": [], "usage": {**counts, "prompt_tokens_details": cached}})
        events = "".join(f"data:{json.dumps(chunk)}\r\n\r\n: still here\r\n\r\n" for chunk in chunks)
        return web.Response(text=events, content_type="text/event-stream")


@contextmanager
def foreign(**traits):
    """A `Foreign` on loopback, in a thread of this process."""
    server, loop = Foreign(**traits), asyncio.new_event_loop()

    async def start():
        runner = web.ServerRunner(web.Server(server.handle, access_log=None))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return runner

    runner = loop.run_until_complete(start())
    server.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield server
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def invoke(command, *arguments, key=None):
    """Runs a command with `--json -`. The result also has the `report`, if there is one."""
    app = typer.Typer()
    app.command()(command)
    result = CliRunner().invoke(
        app, ["--json=-", *map(str, arguments)], env={"OPENAI_API_KEY": key}, catch_exceptions=False
    )
    result.report = json.loads(result.stdout) if result.stdout.startswith("{") else None
    return result
