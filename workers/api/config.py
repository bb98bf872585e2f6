"""A worker's settings, as plain data. The orchestrator's config validates and documents them."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from transfer.protocol.settings import HandoffSettings
from transfer.tiers.settings import TierSettings

DType = Literal["auto", "float32", "bfloat16", "float16"]
IndexDType = Literal["auto", "bfloat16", "fp8"]
EngineName = Literal["torch", "vllm", "sglang"]


@dataclass(frozen=True)
class EngineConfig:
    model: str
    """A hub name or a folder."""
    _: KW_ONLY
    revision: str | None = None
    dtype: DType = "auto"
    index_dtype: IndexDType = "auto"
    """How index-K is stored; `auto` follows `dtype`."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    deterministic: bool | None = None
    """None turns it on where it is cheap."""
    threads: int = 1
    gpu_share: float = 1.0
    """The part of its GPU's memory that the torch engine may take."""
    max_length: int | None = None
    """Prompt and answer together; at most the model's own context, which is the default."""
    cache_tokens: int | None = None
    """The size of the page pools. None sizes them from the memory at hand."""
    page_tokens: int = 16
    chunk_tokens: int = 256
    """The most tokens in one step, unless `max_sequences` is more."""
    max_sequences: int = 64
    speculate: int = 7
    """The most drafted tokens in a step of the torch engine. It drafts only in deterministic mode."""
    engine: EngineName = "torch"
    vllm_options: Mapping[str, Any] = field(default_factory=dict)
    """Fields of vLLM's `EngineArgs`. With vLLM, these size the pool, the pages and the steps."""
    sglang_options: Mapping[str, Any] = field(default_factory=dict)
    """Fields of SGLang's `ServerArgs`."""
    pool_ranks: tuple[int, ...] = ()
    """The tensor-parallel sizes of the pools, ascending, if they differ. Both cut their caches alike."""
    disaggregated: bool = True
    """Whether there is a prefill pool. Without one, an engine may have a cache that no handoff can carry."""
    role: Literal["prefill", "decode"] = "decode"
    """The worker's, which the registry fills in. SGLang starts as the one or the other."""


@dataclass(frozen=True)
class WorkerConfig:
    role: Literal["prefill", "decode"]
    engine: EngineConfig
    handoff: HandoffSettings = field(default_factory=HandoffSettings)
    min_handoff_tokens: int = 1
    """A request that lacks fewer tokens than this is computed where it decodes."""
    hang_seconds: float = 120.0
    """A step, a fence or a digest that takes longer marks the worker as hung."""
    start_seconds: float = 3600.0
    """For fetching, loading and warming up the model."""
    probe_seconds: float = 0.0
    """Between the worker's probes of itself. With 0 there are none."""
    tiers: TierSettings = field(default_factory=TierSettings)
