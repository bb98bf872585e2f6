"""The settings of a deployment, from flags, then `BATON_*` variables, then a YAML file."""

import difflib
import json
import re
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Any, Literal, Self

import yaml
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic.fields import FieldInfo

from orchestrator.config import vllm_settings
from orchestrator.config.api import ApiSettings
from orchestrator.config.errors import ConfigError
from orchestrator.config.keys import SECRETS, read_secret, reveal
from transfer.protocol.settings import HandoffSettings, TransportChoice
from transfer.rpc.credentials import THIS_PROCESS, Credentials
from transfer.rpc.host import is_loopback
from workers.api.config import DType, EngineConfig, IndexDType, WorkerConfig

PREFIX = "BATON_"
# Kubernetes gives each pod variables for every Service, such as BATON_SERVICE_HOST for one named baton.
_SERVICE_NAME = re.compile(r".*_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_\w+)?)")
_SERVICE_VALUE = re.compile(r"(tcp|udp|sctp)://.*")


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
    served_model_name: str | None = Field(
        default=None, description="The model's name in the API; by default, --model."
    )
    profile: str | None = Field(
        default=None, description="DeepSeek's prompt format; by default, the model's own."
    )

    prefill: int = Field(
        default=1, ge=0, description="Prefill workers. With 0, decode workers compute the prompts."
    )
    decode: int = Field(default=1, ge=1, description="Decode workers.")
    routers: int = Field(default=1, ge=1, description="Routers. Those on one host share the port.")
    threads: int | None = Field(
        default=None, ge=1, description="CPU threads a worker; by default, an equal share."
    )
    gpus_per_worker: float | None = Field(
        default=None,
        ge=0,
        le=1,
        description="GPUs a worker; by default 1, or an equal share where there are too few.",
    )

    engine: Literal["torch", "vllm"] = Field(default="torch", description="What runs the model.")
    device: Literal["auto", "cpu", "cuda"] = Field(default="auto", description="Where the model runs.")
    dtype: DType = Field(default="auto", description="The type of the weights and the cache.")
    index_dtype: IndexDType = Field(default="auto", description="The type of DeepSeek's index-K.")
    deterministic: bool | None = Field(
        default=None, description="Keep answers independent of the load; by default, on where it is cheap."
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

    vllm_options: dict[str, Any] | None = Field(
        default=None, description="vLLM's own engine options for every worker, as a JSON object."
    )
    prefill_vllm_options: dict[str, Any] | None = Field(
        default=None, description="The prefill pool's changes to --vllm-options."
    )
    decode_vllm_options: dict[str, Any] | None = Field(
        default=None, description="The decode pool's changes to --vllm-options."
    )

    handoff: Literal["always", "auto"] = Field(
        default="auto",
        description="Hand off every prompt, or only those with --min-handoff-tokens uncached.",
    )
    min_handoff_tokens: int = Field(default=128, ge=1, description="The threshold of --handoff auto.")
    transport: TransportChoice = Field(default="auto", description="What carries the pages.")

    host: str = Field(default="127.0.0.1", min_length=1, description="The address that the API listens on.")
    port: int = Field(default=8000, ge=1, le=65535, description="The API's port.")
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
    drain_seconds: float = Field(
        default=20, ge=0, description="How long a stopping replica may finish its requests."
    )

    planner_gpus: int | None = Field(
        default=None,
        ge=1,
        description="Let the planner size the pools within so many GPUs (on CPUs, workers).",
    )
    target_first_token_seconds: float = Field(
        default=2.0, gt=0, description="The planner's target for the mean time to first token."
    )
    target_token_gap_seconds: float = Field(
        default=0.05, gt=0, description="The planner's target for the mean time between tokens."
    )

    api_keys: SecretStr | None = Field(
        default=None, description="The keys that callers may use, joined by commas. Prefer the variable."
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

    @field_validator("*", mode="before")
    @classmethod
    def _is_no_stray_boolean(cls, value: Any, info: ValidationInfo) -> Any:
        """YAML reads `no` and `on` as booleans, which pydantic would take for 0 and 1."""
        if isinstance(value, bool) and not is_switch(cls.model_fields[str(info.field_name)]):
            raise ValueError("this setting is not a switch")
        return value

    @field_validator(*vllm_settings.KEYS, mode="before")
    @classmethod
    def _read_json(cls, value: Any) -> Any:
        return json.loads(value) if isinstance(value, str) else value

    @field_validator(*SECRETS, mode="before")
    @classmethod
    def _read_secret(cls, value: Any, info: ValidationInfo) -> Any:
        return read_secret(value, many=info.field_name == "api_keys")

    @model_validator(mode="after")
    def _vllm_can_serve(self) -> Self:
        vllm_settings.check(self)
        return self

    @model_validator(mode="after")
    def _ports_differ(self) -> Self:
        if self.dashboard and self.dashboard_port == self.port:
            raise ValueError(f"port and dashboard_port are both {self.port}; change one")
        return self

    @model_validator(mode="after")
    def _planner_can_work(self) -> Self:
        if self.planner_gpus is not None:
            if not self.dashboard:
                raise ValueError(
                    "the planner scales through the dashboard; drop planner_gpus or turn that on"
                )
            if self.planner_gpus < (
                least := len(self.pools) * (self.gpus_per_worker or 1) * vllm_settings.ranks(self)
            ):
                raise ValueError(
                    f"planner_gpus is {self.planner_gpus}, but one worker in each pool takes {least:g}"
                )
        return self

    @property
    def pools(self) -> dict[str, int]:
        """The size of each pool that exists: Serve has no deployments of no replicas."""
        return {role: count for role, count in (("prefill", self.prefill), ("decode", self.decode)) if count}

    def api(self) -> ApiSettings:
        """Raises `ConfigError` for an API that would be open to the network by oversight."""
        on_loopback = is_loopback(self.host)
        if not (on_loopback or self.api_keys or self.allow_unauthenticated):
            raise ConfigError(
                f"host is {self.host!r}, which others may reach, and there is no API key; "
                f"set {PREFIX}API_KEYS, or pass --allow-unauthenticated"
            )
        return ApiSettings(
            **self.model_dump(include=ApiSettings.__dataclass_fields__.keys() - SECRETS),
            api_keys=tuple(reveal(self.api_keys).split(",")) if self.api_keys else (),
            admin_key=reveal(self.admin_key),
            on_loopback=on_loopback,
        )

    def with_secrets(self, environ: Mapping[str, str]) -> Self:
        """Takes the secrets that are not set from a replica's variables. Raises `ConfigError`."""
        names = {PREFIX + key.upper() for key in SECRETS if getattr(self, key) is None}
        found = load_config({}, {name: environ[name] for name in names & environ.keys()})
        return self.model_copy(update={key: getattr(found, key) for key in found.model_fields_set})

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
        engine["gpu_share"] = self.gpus_per_worker or 1.0
        engine["vllm_options"] = vllm_settings.pool_options(self, role)
        return WorkerConfig(
            role=role,
            engine=EngineConfig(**engine),
            handoff=HandoffSettings(host=host, credentials=credentials, transport=self.transport),
            min_handoff_tokens=self.min_handoff_tokens if self.handoff == "auto" else 1,
        )


Layer = dict[str, tuple[Any, str]]
"""For each setting, its value and the words that tell the user where it came from."""


def load_config(flags: Mapping[str, Any], environ: Mapping[str, str], file: Path | None = None) -> Config:
    """Merge the three sources. A flag that is None was not given."""
    named = file or environ.get(f"{PREFIX}CONFIG", "").strip()
    given = {key: (value, flag(key)) for key, value in flags.items() if value is not None}
    return _validate((_read_file(Path(named)) if named else {}) | _read_variables(environ) | given)


def config_from_args(args: Mapping[str, Any]) -> Config:
    """The config in the `args` of a Serve application, whose keys are those of the file."""
    layer = _read_keys(list(args.items()), "the application's args")
    for key in SECRETS:
        if key in layer:
            raise ConfigError(
                f"{key} is in the application's args, which Ray's dashboard shows; "
                f"set {PREFIX}{key.upper()} on every node instead"
            )
    return _validate(layer)


def is_switch(field: FieldInfo) -> bool:
    return field.annotation in (bool, bool | None)


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def _validate(layer: Layer) -> Config:
    try:
        return Config(**{key: value for key, (value, _) in layer.items()})
    except ValidationError as error:
        fault = error.errors()[0]
        reason = fault["msg"].removeprefix("Value error, ")
        if fault["loc"]:
            value, origin = layer[key := str(fault["loc"][0])]
            shown = "unusable" if key in SECRETS else repr(value)
            reason = f"{origin} is {shown}: {reason[0].lower()}{reason[1:]}"
        raise ConfigError(reason) from None


def _read_variables(environ: Mapping[str, str]) -> Layer:
    known = {PREFIX + key.upper(): key for key in Config.model_fields}
    layer: Layer = {}
    for name, value in environ.items():
        injected = _SERVICE_NAME.fullmatch(name) or _SERVICE_VALUE.fullmatch(value)
        if not name.startswith(PREFIX) or name == f"{PREFIX}CONFIG" or injected or not value.strip():
            continue
        if name not in known:
            near = _nearest(name.removeprefix(PREFIX).lower())
            hint = f"did you mean {PREFIX}{near.upper()}?" if near else "unset it"
            raise ConfigError(f"the variable {name} is not a setting; {hint}")
        layer[known[name]] = (value.strip(), name)
    return layer


def _read_file(path: Path) -> Layer:
    try:
        content = path.expanduser().read_bytes()
        document, tree = yaml.safe_load(content), yaml.compose(content, yaml.SafeLoader)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        # YAML's own message quotes the text, which may hold a key.
        mark = error.problem_mark
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        problem = re.sub(r""" ?(['"]).{9,}\1""", "", error.problem or "")
        raise ConfigError(f"{path} is not valid YAML{place}: {problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if document is None or tree is None:
        return {}
    if not isinstance(document, dict):
        raise ConfigError(f"{path} must hold lines of the form `key: value`")
    # Loading keeps only the last of two equal keys, so take the keys from the syntax tree.
    items = [(key.value, _as_meant(key.value, document.get(key.value), node)) for key, node in tree.value]
    return _read_keys(items, str(path))


def _as_meant(key: str, value: Any, node: yaml.Node) -> Any:
    """A name keeps its spelling: YAML reads 3.10 as 3.1, and 0731 as 473."""
    field = Config.model_fields.get(key.replace("-", "_"))
    is_text = field is not None and field.annotation in (str, str | None)
    return node.value if is_text and type(value) in (int, float, date) else value


def _read_keys(items: list[tuple[str, Any]], source: str) -> Layer:
    layer: Layer = {}
    for spelled, value in items:
        key = spelled.replace("-", "_")
        if key not in Config.model_fields:
            near = _nearest(key.lower())
            hint = f"did you mean {near}?" if near else "`baton serve --help` lists them"
            raise ConfigError(f"{spelled!r} in {source} is not a setting; {hint}")
        if key in layer:
            raise ConfigError(f"{key} is set twice in {source}; keep one")
        layer[key] = (value, f"{spelled} in {source}")
    return {key: entry for key, entry in layer.items() if entry[0] is not None}


def _nearest(key: str) -> str | None:
    return next(iter(difflib.get_close_matches(key, Config.model_fields, n=1)), None)
