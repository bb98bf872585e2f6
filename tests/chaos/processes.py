"""What runs in a pool's processes: the serving worker or router, and a pipe to the supervisor.

The zygote imports this module, so that a process forked from it is ready in a moment.
"""

import asyncio
import logging
import os

import workers.engines.torch.engine
import workers.engines.torch.models.deepseek.v4.model  # noqa: F401
from orchestrator.api.app import create_app
from orchestrator.cluster.http import HttpServer
from orchestrator.routing.dispatcher import Dispatcher
from tests.chaos import islands
from tests.chaos.faults import Saboteur
from workers.server.worker import Unhealthy, start_worker


def main(serve, pipe, log, *args):
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    logging.basicConfig(format="%(asctime)s %(process)d %(levelname)s %(message)s")
    asyncio.run(serve(pipe, *args))


async def worker(pipe, config, island):
    if island:
        islands.move_to(island)
    saboteur = Saboteur(lambda *what: pipe.send(("struck", *what)))
    serving = await start_worker(config)
    _obey(pipe, lambda fault, *args: getattr(saboteur, fault)(*args))
    pipe.send(("ready", serving.id, serving.address))
    try:
        while True:
            serving.check_health()
            await asyncio.sleep(0.2)
    except Unhealthy as health_problem:
        pipe.send(("unhealthy", str(health_problem)))
        await asyncio.Event().wait()


async def router(pipe, port, settings, options):
    dispatcher = Dispatcher(**options)
    server = HttpServer(create_app(dispatcher, settings), "127.0.0.1", port, 0)
    directories = asyncio.Queue()
    _obey(pipe, directories.put_nowait)
    pipe.send(("ready", "router", None))
    directory = {}
    while True:
        server.check_health()
        while not directories.empty():
            directory = directories.get_nowait()
        await dispatcher.follow(directory)
        await asyncio.sleep(0.05)


def _obey(pipe, carry_out):
    def read():
        try:
            order = pipe.recv()
        except (EOFError, ConnectionError):
            os._exit(0)
        carry_out(*order)
        pipe.send(("done",))

    asyncio.get_running_loop().add_reader(pipe.fileno(), read)
