"""The settings of a deployment: their names, defaults and checks."""

import json
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    SecretStr,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic.fields import FieldInfo

from orchestrator.config import sglang_settings, vllm_settings
from orchestrator.config.api import ApiSettings
from orchestrator.config.errors import ConfigError
from orchestrator.config.keys import SECRETS, read_secret, reveal
from orchestrator.config.lists import ANY_ORIGIN, LISTS, read_list, read_origin
from orchestrator.config.permissions import require_protected
from transfer.protocol.settings import HandoffSettings, TransportChoice
from transfer.rpc.credentials import THIS_PROCESS, Credentials, CredentialsError, Tls, load_tls
from transfer.rpc.host import is_loopback
from transfer.tiers.settings import TierSettings
from workers.api.config import DType, EngineConfig, EngineName, IndexDType, WorkerConfig
from workers.api.sglang_options import worker_ranks as sglang_ranks
from workers.api.vllm_options import worker_ranks as vllm_ranks

PREFIX = "BATON_"
_MOST_GIB = 2**20
_LEAST_GIB = 0.0001


class Config(BaseModel):
    """Each field is also a flag and a variable; its description is the flag's help."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        hide_input_in_errors=True,
    )

    model: str = Field(
        default="HuggingFaceTB/SmolLM2-135M-Instruct", min_length=1, description="A hub name or a folder."
    )
    revision: str | None = Field(
        default=None,
        pattern=r"^[A-Za-z0-9_][A-Za-z0-9_./+-]*$",
        description="The hub model's commit, tag or branch; by default, main.",
    )
    served_model_name: str | None = Field(
        default=None, description="The model's name in the API; by default, --model."
    )
    model_alias: tuple[str, ...] = Field(
        default=(), description="Further names that requests may use, joined by commas; * is any text."
    )
    profile: str | None = Field(
        default=None, description="DeepSeek's prompt format; by default, the model's own."
    )
    tool_format: str = Field(
        default=ApiSettings.tool_format,
        description="How the model writes tool calls, such as hermes; auto tells it from the checkpoint.",
    )
    default_thinking: bool = Field(default=True, description="Think, unless the request says otherwise.")
    default_effort: Literal["low", "high", "max"] | None = Field(
        default=None, description="The effort, low, high or max, of a request that names none."
    )
    checkpoint_sampling: bool = Field(
        default=False, description="Take the defaults for sampling from the model's generation_config.json."
    )

    prefill: int = Field(
        default=1, ge=0, description="Prefill workers. With 0, decode workers compute the prompts."
    )
    decode: int = Field(default=1, ge=1, description="Decode workers.")
    routers: int = Field(default=1, ge=1, description="Routers. Those on one host share the port.")
    threads: int | None = Field(
        default=None, ge=1, description="CPU threads a worker; by default, an equal share."
    )
    prefill_cores: int = Field(
        default=0, ge=0, description="Cores of this host on which only the prefill workers run."
    )
    gpus_per_worker: float | None = Field(
        default=None,
        ge=0,
        description="GPUs a worker; by default 1, or an equal share of too few. More are an engine's ranks.",
    )
    prefill_gpus_per_worker: float | None = Field(
        default=None, ge=0, description="The prefill pool's own --gpus-per-worker."
    )
    decode_gpus_per_worker: float | None = Field(
        default=None, ge=0, description="The decode pool's own --gpus-per-worker."
    )

    engine: EngineName = Field(default="torch", description="What runs the model.")
    device: Literal["auto", "cpu", "cuda"] = Field(default="auto", description="Where the model runs.")
    dtype: DType = Field(default="auto", description="The type of the weights and the cache.")
    index_dtype: IndexDType = Field(default="auto", description="The type of DeepSeek's index-K.")
    deterministic: bool | None = Field(
        default=None,
        description="Keep answers independent of the load. By default, the torch engine does so on a CPU.",
    )
    max_length: int | None = Field(
        default=None,
        ge=2,
        description="The most tokens in prompt and answer together; by default, the model's context.",
    )
    cache_tokens: int | None = Field(
        default=None,
        ge=1,
        description="Tokens in each worker's page pool; by default, sized from the memory.",
    )
    page_tokens: int = Field(default=EngineConfig.page_tokens, ge=1, description="Tokens in a page.")
    chunk_tokens: int = Field(
        default=EngineConfig.chunk_tokens, ge=1, description="The most tokens in a step."
    )
    max_sequences: int = Field(
        default=EngineConfig.max_sequences, ge=1, description="The most sequences in a step."
    )
    speculate: int | None = Field(
        default=None,
        ge=0,
        description="The most tokens that the torch engine drafts in a step; 0 for none. "
        f"By default {EngineConfig.speculate} in deterministic mode.",
    )

    vllm_options: dict[str, Any] | None = Field(
        default=None, description="vLLM's own engine options for every worker, as a JSON object."
    )
    prefill_vllm_options: dict[str, Any] | None = Field(
        default=None, description="The prefill pool's changes to --vllm-options."
    )
    decode_vllm_options: dict[str, Any] | None = Field(
        default=None, description="The decode pool's changes to --vllm-options."
    )
    sglang_options: dict[str, Any] | None = Field(
        default=None, description="SGLang's own server options for every worker, as a JSON object."
    )
    prefill_sglang_options: dict[str, Any] | None = Field(
        default=None, description="The prefill pool's changes to --sglang-options."
    )
    decode_sglang_options: dict[str, Any] | None = Field(
        default=None, description="The decode pool's changes to --sglang-options."
    )

    host_cache_gib: float = Field(
        default=0,
        ge=0,
        le=_MOST_GIB,
        description="GiB of host memory in which each worker keeps more pages. Not with SGLang.",
    )
    disk_cache_dir: str | None = Field(
        default=None,
        pattern=r"^[^\x00]+$",
        description="A local folder in which workers keep pages, also across restarts. Not with SGLang.",
    )
    disk_cache_gib: float | None = Field(
        default=None, ge=0, le=_MOST_GIB, description="The most GiB in that folder, for all workers together."
    )

    handoff: Literal["always", "auto"] = Field(
        default="auto",
        description="Hand off every prompt, or only those with --min-handoff-tokens uncached.",
    )
    min_handoff_tokens: int = Field(default=128, ge=1, description="The threshold of --handoff auto.")
    transport: TransportChoice = Field(default="auto", description="What carries the pages.")

    host: str = Field(default="127.0.0.1", min_length=1, description="The address that the API listens on.")
    port: int = Field(default=8000, ge=1, le=65535, description="The API's port.")
    cors_origins: tuple[str, ...] = Field(
        default=(), description="The origins whose web pages may call the API, joined by commas."
    )
    max_requests: int = Field(
        default=2048,
        ge=1,
        description="Sequences that a router holds, running or waiting, before it answers 429.",
    )
    max_body_bytes: int = Field(
        default=ApiSettings.max_body_bytes, ge=1, description="A larger body gets 413."
    )
    max_json_depth: int = Field(
        default=ApiSettings.max_json_depth, ge=8, le=200, description="A deeper body gets 400."
    )
    log_raw_output: bool = Field(
        default=False, description="Log the model's text when a tool call is malformed."
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        default="info", description="The least that Baton logs. Info has a line for each request."
    )
    drain_seconds: float = Field(
        default=20, ge=0, description="How long a stopping replica may finish its requests."
    )

    start_seconds: float = Field(
        default=WorkerConfig.start_seconds,
        gt=0,
        description="How long fetching, loading and warming up the model may take.",
    )
    hang_seconds: float = Field(
        default=WorkerConfig.hang_seconds, gt=0, description="A worker whose step takes longer is restarted."
    )
    replacement_seconds: float = Field(
        default=60, gt=0, description="How long a request that has lost its decode worker waits for another."
    )
    missed_polls: int = Field(
        default=3, ge=2, description="A router gives up a worker that misses so many status polls in a row."
    )
    # Peers send a heartbeat each second.
    silence_seconds: float = Field(
        default=HandoffSettings.silence_seconds,
        ge=3,
        description="A worker gives up a handoff whose sender or read makes no progress for so long.",
    )
    lease_seconds: float = Field(
        default=HandoffSettings.lease_seconds,
        ge=3,
        description="A worker frees the pages that it holds for a receiver that is silent for so long.",
    )
    quarantine_seconds: float = Field(
        default=HandoffSettings.quarantine_seconds,
        gt=0,
        description="A worker is restarted if the reads of a failed handoff have not ended after so long.",
    )

    probe_seconds: float = Field(
        default=30, ge=0, description="How often a worker checks its answer to a fixed prompt; 0 for never."
    )

    planner_gpus: int | None = Field(
        default=None,
        ge=1,
        description="Let the planner size the pools within so many GPUs (on CPUs, workers).",
    )
    target_first_token_seconds: float = Field(
        default=ApiSettings.target_first_token_seconds,
        gt=0,
        description="The planner's target for the mean time to first token. A longer delay is slow.",
    )
    target_token_gap_seconds: float = Field(
        default=ApiSettings.target_token_gap_seconds,
        gt=0,
        description="The planner's target for the mean time between tokens. Decoding slower is a delay.",
    )

    api_keys: SecretStr | None = Field(
        default=None, description="The keys that callers may use, joined by commas. Prefer the variable."
    )
    keys_file: str | None = Field(
        default=None,
        pattern=r"^[^\x00]+$",
        description="A YAML file of named keys with their limits. It is read again when it changes.",
    )
    admin_key: SecretStr | None = Field(
        default=None, description="The key for /status and scaling. Prefer the variable."
    )
    allow_unauthenticated: bool = Field(default=False, description="Listen beyond loopback with no API key.")
    cluster_token: SecretStr | None = Field(
        default=None, description="What workers ask of their callers; by default, one is made."
    )
    tls_dir: str | None = Field(
        default=None, description="A folder with tls.crt, tls.key and ca.crt, for mutual TLS with workers."
    )

    name: str = Field(
        default="baton",
        pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$",
        max_length=63,
        description="The Serve application's name. Each one in a cluster needs its own.",
    )
    address: str | None = Field(
        default=None, description="Join the Ray cluster at HOST:PORT instead of starting one."
    )
    slots: bool = Field(
        default=False,
        description="Have each replica take 1 of the Ray resource baton-router, -prefill or -decode.",
    )
    dashboard: bool = Field(default=True, description="Run the embedded Ray's dashboard.")
    dashboard_port: int | None = Field(
        default=None,
        ge=1,
        le=65535,
        description="The dashboard's port; by default, the first free one from 8265.",
    )

    @model_validator(mode="before")
    @staticmethod
    def _one_revision(given: Any) -> Any:
        return vllm_settings.with_one_revision(given) if isinstance(given, dict) else given

    @field_validator("*", mode="before")
    @classmethod
    def _is_no_stray_boolean(cls, value: Any, info: ValidationInfo) -> Any:
        """YAML reads `no` and `on` as booleans, which pydantic would take for 0 and 1."""
        if isinstance(value, bool) and not is_switch(cls.model_fields[str(info.field_name)]):
            raise ValueError("this setting is not a switch")
        return value

    @field_validator(*vllm_settings.KEYS, *sglang_settings.KEYS, mode="before")
    @classmethod
    def _read_json(cls, value: Any) -> Any:
        return json.loads(value) if isinstance(value, str) else value

    @field_validator("log_level", mode="before")
    @classmethod
    def _read_level(cls, value: Any) -> Any:
        return {"warn": "warning"}.get(value.lower(), value.lower()) if isinstance(value, str) else value

    @field_validator(*vllm_settings.GPU_KEYS)
    @classmethod
    def _is_a_share_or_whole(cls, gpus: float | None) -> float | None:
        if gpus and gpus > 1 and gpus % 1:
            raise ValueError("give a share of one GPU, or a whole number")
        return gpus

    @field_validator("host_cache_gib", "disk_cache_gib")
    @classmethod
    def _can_hold_a_page(cls, gib: float | None) -> float | None:
        if gib and gib < _LEAST_GIB:
            raise ValueError(f"give at least {_LEAST_GIB}, or 0 to turn it off")
        return gib

    @field_validator(*LISTS, mode="before")
    @classmethod
    def _read_list(cls, value: Any, info: ValidationInfo) -> tuple[str, ...]:
        items = read_list(value)
        return tuple(map(read_origin, items)) if info.field_name == "cors_origins" else items

    @field_validator(*SECRETS, mode="before")
    @classmethod
    def _read_secret(cls, value: Any, info: ValidationInfo) -> Any:
        return read_secret(value, many=info.field_name == "api_keys")

    @model_validator(mode="after")
    def _engine_can_serve(self) -> Self:
        vllm_settings.check(self._given(), self.pools)
        sglang_settings.check(self._given(), self.pools)
        return self

    @model_validator(mode="after")
    def _can_draft(self) -> Self:
        if self.speculate and self.engine != "torch":
            raise ValueError(
                "speculate is for the torch engine; remove it. vLLM takes speculative_config in "
                "vllm_options, and SGLang speculative_algorithm in sglang_options"
            )
        if self.speculate and self.deterministic is False:
            raise ValueError("speculate needs deterministic mode, or drafts would change answers; drop one")
        return self

    @model_validator(mode="after")
    def _can_reserve_cores(self) -> Self:
        if self.prefill_cores and not self.prefill:
            raise ValueError("prefill_cores needs prefill workers; remove it, or raise prefill")
        if self.prefill_cores and self.address:
            raise ValueError("prefill_cores needs the Ray that baton serve starts; remove it, or address")
        return self

    @model_validator(mode="after")
    def _ports_differ(self) -> Self:
        if self.dashboard and self.dashboard_port == self.port:
            raise ValueError(f"port and dashboard_port are both {self.port}; change one")
        return self

    @model_validator(mode="after")
    def _tiers_can_work(self) -> Self:
        if self.engine == "sglang" and (self.host_cache_gib or self.disk_cache_gib):
            raise ValueError(
                "SGLang cannot resume a prompt from the cache tiers; remove host_cache_gib, disk_cache_dir "
                "and disk_cache_gib, or use the engine vllm or torch"
            )
        if self.disk_cache_dir and self.disk_cache_gib is None:
            raise ValueError("disk_cache_dir needs a size; give --disk-cache-gib too")
        if self.disk_cache_gib and not self.disk_cache_dir:
            raise ValueError("disk_cache_gib needs a folder; give --disk-cache-dir too")
        return self

    @model_validator(mode="after")
    def _planner_can_work(self) -> Self:
        if self.planner_gpus is not None:
            if not self.dashboard:
                raise ValueError(
                    "the planner scales through the dashboard; drop planner_gpus or turn that on"
                )
            least = sum(self.pool_gpus(role) or self.ranks(role) for role in self.pools)
            if self.planner_gpus < least:
                raise ValueError(
                    f"planner_gpus is {self.planner_gpus}, but one worker in each pool takes {least:g}"
                )
        return self

    @property
    def pools(self) -> dict[str, int]:
        """The size of each pool that starts with workers."""
        return {role: count for role, count in (("prefill", self.prefill), ("decode", self.decode)) if count}

    def ranks(self, role: str) -> int:
        """How many each of a pool's workers has."""
        if options := self.pool_sglang_options(role):
            return sglang_ranks(options)
        return vllm_ranks(self.pool_vllm_options(role))

    @property
    def pool_ranks(self) -> tuple[int, ...]:
        """As in `EngineConfig`."""
        sizes = sorted(set(map(self.ranks, self.pools)))
        return tuple(sizes) if len(sizes) > 1 else ()

    def pool_gpus(self, role: str) -> float | None:
        """The GPUs of a pool's workers, if the settings give them."""
        own: float | None = getattr(self, f"{role}_gpus_per_worker")
        gpus = self.gpus_per_worker if own is None else own
        # A pool's own tensor_parallel_size overrides gpus_per_worker.
        return self.ranks(role) if gpus and max(gpus, self.ranks(role)) > 1 else gpus

    def pool_vllm_options(self, role: str) -> dict[str, Any]:
        return vllm_settings.pool_options(self._given(), role)

    def pool_sglang_options(self, role: str) -> dict[str, Any]:
        return sglang_settings.pool_options(self._given(), role)

    def _given(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True)

    def api(self) -> ApiSettings:
        """Raises `ConfigError` for an API that would be open to the network by oversight."""
        on_loopback, has_keys = is_loopback(self.host), self.api_keys or self.keys_file
        if not (on_loopback or has_keys or self.allow_unauthenticated):
            raise ConfigError(
                f"host is {self.host!r}, which others may reach, and there is no API key; "
                f"give --keys-file, set {PREFIX}API_KEYS, or pass --allow-unauthenticated"
            )
        if ANY_ORIGIN in self.cors_origins and not has_keys:
            raise ConfigError(
                f"cors_origins is {ANY_ORIGIN}, which would let every web site use this server; "
                f"list the origins, or set {PREFIX}API_KEYS"
            )
        return ApiSettings(
            **self.model_dump(include=ApiSettings.__dataclass_fields__.keys() - SECRETS),
            api_keys=tuple(reveal(self.api_keys).split(",")) if self.api_keys else (),
            admin_key=reveal(self.admin_key),
            on_loopback=on_loopback,
        )

    def tls(self) -> Tls | None:
        """Reads this host's files. Raises `ConfigError`."""
        if not self.tls_dir:
            return None
        try:
            tls = load_tls(self.tls_dir)
        except CredentialsError as error:
            raise ConfigError(f"tls_dir: {error}") from None
        for name in ("tls.crt", "tls.key", "ca.crt"):
            require_protected(Path(self.tls_dir, name), "the TLS file")
        return tls

    def tiers(self) -> TierSettings:
        host_bytes, disk_bytes = int(self.host_cache_gib * 2**30), int((self.disk_cache_gib or 0) * 2**30)
        return TierSettings(host_bytes, self.disk_cache_dir, disk_bytes)

    def worker(
        self,
        role: Literal["prefill", "decode"],
        *,
        host: str,
        threads: int,
        credentials: Credentials = THIS_PROCESS,
    ) -> WorkerConfig:
        """The settings of one worker, on the node at `host`."""
        engine = self.model_dump(include=set(EngineConfig.__dataclass_fields__))
        engine["threads"] = threads
        if self.speculate is None:
            del engine["speculate"]
        elif self.speculate:
            engine["deterministic"] = True
        engine["gpu_share"] = min(1.0, self.pool_gpus(role) or 1.0)
        engine["disaggregated"] = "prefill" in (role, *self.pools)
        engine["pool_ranks"] = self.pool_ranks
        engine["vllm_options"] = self.pool_vllm_options(role)
        engine["sglang_options"] = self.pool_sglang_options(role)
        return WorkerConfig(
            role=role,
            engine=EngineConfig(**engine),
            handoff=HandoffSettings(
                host=host,
                credentials=credentials,
                transport=self.transport,
                lease_seconds=self.lease_seconds,
                silence_seconds=self.silence_seconds,
                quarantine_seconds=self.quarantine_seconds,
            ),
            tiers=self.tiers(),
            hang_seconds=self.hang_seconds,
            start_seconds=self.start_seconds,
            probe_seconds=self.probe_seconds,
            min_handoff_tokens=self.min_handoff_tokens if self.handoff == "auto" else 1,
        )


def is_switch(field: FieldInfo) -> bool:
    return field.annotation in (bool, bool | None)
