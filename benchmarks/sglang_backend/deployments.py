"""The two deployments, with the same engines and options: Baton, and SGLang's servers behind its router."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from benchmarks.ports import free_port
from benchmarks.servers import servers, started
from benchmarks.sglang_backend.hooks import BACK_END

ON_A_CPU = {"attention_backend": "torch_native", "dtype": "float32", "disable_overlap_schedule": True}
OPTIONS = {
    "page_size": 16,
    "chunked_prefill_size": 1024,
    "max_running_requests": 16,
    "max_total_tokens": 16384,
}
Options = Mapping[str, Any]


def _variables(back_end: str, more: Mapping[str, str]) -> dict[str, str]:
    path = [str(Path(__file__).with_name("plugin")), str(Path(__file__).parents[2])]
    return {BACK_END: back_end, "PYTHONPATH": os.pathsep.join(path), "SGLANG_HOST_IP": "127.0.0.1", **more}


def flags(options: Options) -> list[str]:
    spelled = {f"--{name.replace('_', '-')}": value for name, value in options.items()}
    return [name if value is True else f"{name}={value}" for name, value in spelled.items()]


def launch_server(model: str, options: Options) -> list[str]:
    own = {"model_path": model, "served_model_name": "model", "device": "cpu", "skip_server_warmup": True}
    return ["python", "-m", "sglang.launch_server", *flags({**own, **ON_A_CPU, **options})]


@contextmanager
def baton(
    model: str, prefill: int, decode: int, options: Options, variables: Mapping[str, str]
) -> Iterator[str]:
    settings = {"engine": "sglang", "prefill": prefill, "decode": decode, "threads": 1, "no_dashboard": True}
    settings |= {"served_model_name": "model", "sglang_options": json.dumps({**ON_A_CPU, **options})}
    with servers([(["baton", "serve", model, *flags(settings)], _variables("baton", variables))]) as (url,):
        yield url


@contextmanager
def sglang(
    model: str, prefill: int, decode: int, options: Options, variables: Mapping[str, str]
) -> Iterator[str]:
    """As Baton's, its idle schedulers sleep and the first token leaves at once. A health check is free."""
    common = {
        **options,
        "disaggregation_transfer_backend": "nixl",
        "sleep_on_idle": True,
        "log_level": "warning",
    }
    ports = [free_port() for _ in range(prefill)]
    roles: list[Options] = [
        {"disaggregation_mode": "prefill", "disaggregation_bootstrap_port": p} for p in ports
    ]
    roles += [
        {
            "disaggregation_mode": "decode",
            "disaggregation_decode_retraction_backup": "cpu_tensor",
            "disaggregation_decode_first_token_stream": "admission",
        }
    ] * decode
    variables = _variables("sglang", {"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0", **variables})
    with ExitStack() as stack:
        commands = [(launch_server(model, {**common, **role}), variables) for role in roles]
        urls, port = stack.enter_context(servers(commands)), free_port()
        router = [
            "python",
            "-m",
            "sglang_router.launch_router",
            "--pd-disaggregation",
            "--policy=round_robin",
        ]
        router += flags({"host": "127.0.0.1", "port": port})
        router += flags({"prometheus_host": "127.0.0.1", "prometheus_port": free_port()})
        for url, bootstrap in zip(urls, ports, strict=False):
            router += ["--prefill", url, str(bootstrap)]
        router += [f"--decode={url}" for url in urls[prefill:]]
        stack.enter_context(started(router, {})).wait_for(f"http://127.0.0.1:{port}/readiness")
        yield f"http://127.0.0.1:{port}"


DEPLOYMENTS = {"sglang": sglang, "baton": baton}
