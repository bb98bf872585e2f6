"""Every place where Baton changes SGLang, all through its registry of hooks."""

import logging
import os
from collections.abc import Callable
from typing import Any

from sglang import __version__
from sglang.srt.plugins import load_plugins
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from workers.api.vllm_options import UnsupportedError
from workers.engines.sglang.ranks import backend, grammar, penalties, sampling
from workers.engines.sglang.ranks.bridge import BRIDGE

log = logging.getLogger(__name__)

_SCHEDULER = "managers.scheduler.Scheduler"
_COMPONENTS = "managers.scheduler_components"


def _reporting_failure(original: Callable[..., Any], *arguments: Any, **more: Any) -> Any:
    """SGLang would send its parent a SIGQUIT, and the worker would end without a word of why."""
    try:
        return original(*arguments, **more)
    except Exception as error:
        log.exception("SGLang's scheduler failed")
        BRIDGE.report_failure(error)
        os._exit(1)


def _run(original: Callable[[Any], None], scheduler: Any) -> None:
    def start_and_run() -> None:
        if (manager := backend.manager_of(scheduler)) and not isinstance(manager, backend.Manager):
            raise UnsupportedError(f"another plug-in has put {type(manager).__name__} in Baton's place")
        BRIDGE.start(scheduler, manager and manager.kv_args)
        original(scheduler)

    _reporting_failure(start_and_run)


_HOOKS: dict[str, tuple[HookType, Callable[..., Any]]] = {
    "disaggregation.utils.get_kv_class": (HookType.AROUND, backend.choose_class),
    f"{_SCHEDULER}.__init__": (HookType.AROUND, _reporting_failure),
    f"{_SCHEDULER}.run_event_loop": (HookType.AROUND, _run),
    f"{_COMPONENTS}.request_receiver.SchedulerRequestReceiver._pull_raw_reqs": (HookType.AFTER, BRIDGE.pull),
    f"{_SCHEDULER}._process_input_request": (HookType.AROUND, BRIDGE.obey),
    f"{_SCHEDULER}._create_generation_req": (HookType.AFTER, BRIDGE.adopt),
    f"{_SCHEDULER}.run_batch": (HookType.BEFORE, BRIDGE.begin_step),
    f"{_COMPONENTS}.output_sender.SenderWrapper.send_output": (HookType.REPLACE, BRIDGE.send_output),
    "sampling.grammar_mask.traverse_tree": (HookType.AROUND, grammar.traverse_drafts),
    "sampling.penalties.PenaltyStatePool.reset_history": (HookType.AFTER, penalties.note_history),
    "sampling.sampling_pipeline._adjust_before_watermark": (HookType.AROUND, penalties.adjust),
    "sampling.sampling_pipeline.SamplingPipeline.sample": (HookType.AROUND, sampling.sample),
    "sampling.sampling_pipeline.VerifyStep._run_stages": (HookType.AROUND, sampling.adjust_a_copy),
    "layers.sampler.top_k_top_p_min_p_sampling_from_probs_torch": (HookType.AROUND, sampling.draw_after_cuts),
    "layers.sampler.murmur_hash32": (HookType.AROUND, sampling.hash_draws),
}


def register_hooks() -> None:
    for target, (kind, hook) in _HOOKS.items():
        HookRegistry.register(f"sglang.srt.{target}", hook, kind)


def require_hooks() -> None:
    """Load SGLang's plug-ins. It only logs one that fails, and would then serve with its own back end."""
    load_plugins()
    for target, (_, hook) in _HOOKS.items():
        name = f"sglang.srt.{target}"
        if not any(registered == hook for _, registered, _ in HookRegistry._hooks.get(name, ())):
            raise UnsupportedError(
                "SGLang has not loaded Baton's plug-in; install baton-serve with pip beside SGLang, "
                "and if SGLANG_PLUGINS is set, add baton to it"
            )
        if name not in HookRegistry._patched:
            raise UnsupportedError(f"Baton's hook on {target} does not fit SGLang {__version__}; use 1.0.1")
