"""The process that a worker starts. It is SGLang's scheduler, or the parent of one for each rank."""

import logging
import os
import pickle
import signal
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Client, wait
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from transfer.protocol.settings import HandoffSettings
from transfer.transports.ucx_settings import set_up_ucx
from workers.api.config import EngineConfig
from workers.api.sglang_options import worker_ranks
from workers.checkpoint.files import Checkpoint
from workers.engines.sglang.messages import SOCKET_VARIABLE, Failure

log = logging.getLogger(__name__)

_ENVIRONMENT = {
    # A worker's ranks are on one node.
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_FIXED_ENVIRONMENT = {
    # Before the temperature, as on the other engines.
    "SGLANG_RETURN_ORIGINAL_LOGPROB": "1",
    # Each of these would take a request or its pages past the worker.
    "SGLANG_RUST_SERVER": "0",
    "SGLANG_DISAGG_STAGING_BUFFER": "0",
}


def main() -> None:
    config, checkpoint, settings = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_worker, name="baton-worker", daemon=True).start()
    # Ctrl-C reaches the whole process group, and the worker may still want to drain.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with _reporting_failure():
        _launch(config, checkpoint, settings)


def _launch(config: EngineConfig, checkpoint: Checkpoint, settings: HandoffSettings) -> None:
    folder = Path(os.environ[SOCKET_VARIABLE]).parent
    on_cpu = config.device == "cpu" or (config.device == "auto" and not torch.cuda.device_count())
    _prepare_environment(config, settings, folder, on_cpu)
    # SGLang reads its variables when it is imported.
    from sglang.srt.entrypoints import engine
    from sglang.srt.runtime_context import publish
    from sglang.srt.server_args import PortArgs

    from workers.engines.sglang.ranks.arguments import server_arguments
    from workers.engines.sglang.ranks.hooks import require_hooks

    require_hooks()
    arguments = server_arguments(config, checkpoint, on_cpu)
    engine.configure_logger(arguments)
    arguments.resolve_once()
    engine._set_envs_and_config(arguments)
    arguments.check_server_args()
    # Nothing listens at the sockets that these files name, but they would stay behind.
    tempfile.tempdir = str(folder)
    ports = PortArgs.init_new(arguments)
    tempfile.tempdir = None
    if arguments.tp_size == 1:
        _run_rank(arguments, ports, arguments.base_gpu_id, 0, 0, None, SimpleNamespace(send=lambda _: None))
    else:
        publish(arguments, role="tokenizer")
        started, processes = engine.Engine._launch_scheduler_processes(arguments, ports, _run_rank)
        started.wait_for_ready()
        wait([process.sentinel for process in processes])
    os._exit(1)


def _run_rank(*arguments: Any, **more: Any) -> None:
    with _reporting_failure():
        from sglang.srt.managers.scheduler import run_scheduler_process

        from workers.engines.sglang.ranks.hooks import require_hooks

        require_hooks()
        run_scheduler_process(*arguments, **more)


def _prepare_environment(config: EngineConfig, settings: HandoffSettings, folder: Path, on_cpu: bool) -> None:
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    os.environ.update(_FIXED_ENVIRONMENT)
    # Its default, a TCP store, would listen on every address.
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = (folder / "ranks").as_uri()
    threads = max(1, config.threads // worker_ranks(config.sglang_options))
    os.environ["OMP_NUM_THREADS"] = str(threads)
    torch.set_num_threads(threads)
    if on_cpu:
        os.environ["SGLANG_USE_CPU_ENGINE"] = "1"
        os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    # To move experts, SGLang may start a NIXL agent before ours. The two must have the same settings.
    set_up_ucx(settings, not on_cpu, os.environ)
    # pip puts ninja there, which is on PATH only in an activated environment.
    if (scripts := sysconfig.get_path("scripts")) not in (folders := os.get_exec_path()):
        os.environ["PATH"] = os.pathsep.join([*folders, scripts])


@contextmanager
def _reporting_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.exception("SGLang did not start")
        with suppress(OSError):
            Client(os.environ[SOCKET_VARIABLE]).send(Failure(str(error) or repr(error)))
        os._exit(1)


def _end_with_worker() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    main()
