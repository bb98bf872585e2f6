"""How each server is started. All get every core, and compute in float32 unless their setting says not."""

import json
import os
import shlex
import subprocess
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.peers.installed import GGUF_FOLDER, PYTHON, VLLM, require
from benchmarks.peers.results import BATON, LLAMA_CPP, ONE_VLLM, VLLM_PAIR
from benchmarks.ports import free_port
from benchmarks.servers import servers
from benchmarks.vllm_connector import NIXL, OPTIONS

SMOLLM2, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-4.0-350m"
CORES = len(os.sched_getaffinity(0))
_COMMON = ["--served-model-name=model", "--dtype=float32"]
_MAX_LENGTH = 8192
Running = AbstractContextManager[list[str]]
"""Gives one server's URL, or a prefill and a decode server's."""


@dataclass(frozen=True)
class Deployment:
    system: str
    setting: str
    start: Callable[[Path], Running]
    """From a checkpoint's folder."""
    in_all_loads: bool = True
    """Or only in the main one."""


def baton(flags: str, *, in_all_loads: bool) -> Deployment:
    """With no drafts, since the peers make none."""

    def start(model: Path) -> Running:
        command = ["baton", "serve", f"--model={model}", *_COMMON, "--no-dashboard"]
        return servers([([*command, "--handoff=always", "--speculate=0", *shlex.split(flags)], {})])

    return Deployment(BATON, flags, start, in_all_loads)


def one_vllm(step_tokens: int, *, in_all_loads: bool) -> Deployment:
    def start(model: Path) -> Running:
        return servers([(_vllm(model, max_num_batched_tokens=step_tokens), _threads(CORES))])

    return Deployment(ONE_VLLM, f"steps of {step_tokens}", start, in_all_loads)


def vllm_pair() -> Deployment:
    def start(model: Path) -> Running:
        command = _vllm(model, kv_transfer_config=json.dumps(NIXL))
        channels = [{"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())} for _ in range(2)]
        return servers([(command, _threads(CORES // 2) | channel) for channel in channels])

    return Deployment(VLLM_PAIR, "", start, in_all_loads=False)


def llama_cpp(program: Path, setting: str, slots: int, slot_tokens: int) -> Deployment:
    """`setting` is the type of the weights, and then any further flags."""
    weights, *flags = shlex.split(setting)

    def start(model: Path) -> Running:
        command = [require(program), "--model", str(_gguf(model, weights)), "--alias", "model"]
        command += ["--threads", str(CORES), "--parallel", str(slots), "--ctx-size", str(slots * slot_tokens)]
        # No prompt comes twice, so saving each to host memory would be wasted.
        return servers([([*command, "--cache-ram", "0", *flags], _threads(CORES))])

    return Deployment(LLAMA_CPP, setting, start)


def _vllm(model: Path, **options: object) -> list[str]:
    """Eager, since compiling costs over a minute and gains nothing: the time goes to the matrix products."""
    options = {**OPTIONS, "block_size": 32, "max_model_len": _MAX_LENGTH, **options}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    return [require(VLLM), "serve", str(model), *_COMMON, "--enforce-eager", "--disable-log-stats", *flags]


def _threads(count: int) -> dict[str, str]:
    return {"OMP_NUM_THREADS": str(max(count, 1))}


def _gguf(model: Path, weights: str) -> Path:
    path = GGUF_FOLDER / f"{model.name}-{weights}.gguf"  # A hub snapshot's folder is named for its commit.
    if not path.exists():
        GGUF_FOLDER.mkdir(parents=True, exist_ok=True)
        converter = Path(__file__).with_name("to_gguf.py")
        subprocess.run([require(PYTHON), "-P", converter, model, weights, path], check=True)
    return path
