"""A process of either release. It answers orders, one JSON line each: to start workers and routers, or to
describe its commands and settings. Its `PYTHONPATH` decides whose code it runs."""

import asyncio
import json
import logging
import os
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from unittest import mock

import typer

# What the orders use, as the last release and today's code name it.
NAMES = {
    "Config": ("orchestrator.config", "orchestrator.config.settings"),
    "load_config": ("orchestrator.config", "orchestrator.config.sources"),
    "config_from_args": ("orchestrator.config", "orchestrator.config.sources"),
    "app": ("orchestrator.cli", "orchestrator.cli.main"),
    "create_app": ("orchestrator.api.app", "orchestrator.api.app"),
    "add_routes": ("orchestrator.operations.routes", "orchestrator.operations.routes"),
    "Dispatcher": ("orchestrator.routing.dispatcher", "orchestrator.routing.dispatcher"),
    "HttpServer": ("orchestrator.cluster.http", "orchestrator.cluster.http"),
    "Credentials": ("transfer.credentials", "transfer.rpc.credentials"),
    "WorkerClient": ("workers.client", "workers.api.client"),
    "start_worker": ("workers.server", "workers.server.worker"),
    "write_tiny_model": ("workers.tiny_model", "workers.checkpoint.tiny_model"),
}
PER_POOL = ("gpus_per_worker", "vllm_options")


class Member:
    def __init__(self, column):
        self._column = column
        self._running = []

    def __getattr__(self, name):
        return resolve_name(f"{NAMES[name][self._column]}:{name}")

    async def home(self):
        return str(Path(resolve_name("orchestrator").__file__).parents[1])

    async def tiny_model(self, kind, folder):
        return str(self.write_tiny_model(kind, Path(folder)))

    async def worker(self, role, settings, kernels):
        credentials = self.Credentials("token")
        config = self.Config(**settings).worker(role, host="127.0.0.1", threads=1, credentials=credentials)
        # Without the CPU kernels, today's pages have the release's bits.
        no_kernels = mock.patch("workers.engines.torch.kernels.library.load", return_value=None)
        with no_kernels if self._column and not kernels else nullcontext():
            worker = await self.start_worker(config)
        self._running.append(worker.stop)
        return {worker.id: worker.address}

    async def router(self, workers, settings):
        """Returns its routes."""
        config, connect = self.Config(**settings), self.WorkerClient
        connect = partial(connect, credentials=self.Credentials("token"))
        dispatcher = self.Dispatcher(max_requests=64, pools=config.pools, connect=connect)
        await dispatcher.follow(workers)
        app = self.create_app(dispatcher, config.api())
        self.add_routes(app, config.model, None, None)
        server = self.HttpServer(app, config.host, config.port, 0)
        self._running += [dispatcher.close, server.stop]
        return [f"{method} {route.path}" for route in app.routes for method in route.methods]

    async def stop(self):
        while self._running:
            await self._running.pop()()

    async def commands(self):
        """For each command, the default of each flag, and of each argument by its place."""
        found = {}
        for name, command in typer.main.get_command(self.app).commands.items():
            arguments = [each for each in command.params if each.param_type_name == "argument"]
            for each in command.params:
                spellings = [arguments.index(each)] if each in arguments else each.opts + each.secondary_opts
                found |= {f"{name} {spelling}": repr(each.default) for spelling in spellings}
        return found

    async def settings(self, flags, variables, file):
        return _plain(self.load_config(flags, variables, file and Path(file)))

    async def application_settings(self, args):
        """With what each pool's workers get, in place of the settings that have several ways to say it."""
        config = self.config_from_args(args)
        with mock.patch("ray.cluster_resources", return_value={"CPU": 2}):
            application = resolve_name("orchestrator.cluster.application:build")(args)
        built = resolve_name("ray.serve._private.build_app:build_app")(application, name="baton")
        gpus = {each.name: each.ray_actor_options["num_gpus"] for each in built.deployments}
        settings = {key: value for key, value in _plain(config).items() if not key.endswith(PER_POOL)}
        for role in config.pools:
            settings[f"{role}'s GPUs"] = gpus[role]
            worker = config.worker(role, host="127.0.0.1", threads=1, credentials=self.Credentials("token"))
            settings[f"{role}'s options"] = worker.engine.vllm_options
        return settings


def _plain(config):
    return {key: getattr(value, "get_secret_value", lambda: value)() for key, value in config}  # noqa: B023


async def main(member):
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    while line := await asyncio.to_thread(sys.stdin.readline):
        order, *arguments = json.loads(line)
        print(json.dumps(await getattr(member, order)(*arguments)), file=replies, flush=True)
    os._exit(0)


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING)
    asyncio.run(main(Member(["released", "today"].index(sys.argv[1]))))
