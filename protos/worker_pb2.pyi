from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class StatusRequest(_message.Message):
    __slots__ = ("metrics", "cache_cursor", "tier_cursors")
    class TierCursorsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    METRICS_FIELD_NUMBER: _ClassVar[int]
    CACHE_CURSOR_FIELD_NUMBER: _ClassVar[int]
    TIER_CURSORS_FIELD_NUMBER: _ClassVar[int]
    metrics: bool
    cache_cursor: int
    tier_cursors: _containers.ScalarMap[str, int]
    def __init__(self, metrics: _Optional[bool] = ..., cache_cursor: _Optional[int] = ..., tier_cursors: _Optional[_Mapping[str, int]] = ...) -> None: ...

class StatusReply(_message.Message):
    __slots__ = ("min_version", "max_version", "id", "role", "pid", "fingerprint", "max_length", "running", "waiting", "pages", "healthy", "draining", "metrics", "cache", "health_problem", "work", "first_answers", "wrong", "cache_epoch", "features", "answer_fingerprint", "max_sequences", "step_tokens", "min_handoff_tokens", "owed_tokens", "needs_handoff", "refused_features", "tiers", "tier_events")
    class TierEventsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: CacheEvents
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[CacheEvents, _Mapping]] = ...) -> None: ...
    MIN_VERSION_FIELD_NUMBER: _ClassVar[int]
    MAX_VERSION_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    MAX_LENGTH_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    HEALTHY_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    CACHE_FIELD_NUMBER: _ClassVar[int]
    HEALTH_PROBLEM_FIELD_NUMBER: _ClassVar[int]
    WORK_FIELD_NUMBER: _ClassVar[int]
    FIRST_ANSWERS_FIELD_NUMBER: _ClassVar[int]
    WRONG_FIELD_NUMBER: _ClassVar[int]
    CACHE_EPOCH_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    MAX_SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    STEP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MIN_HANDOFF_TOKENS_FIELD_NUMBER: _ClassVar[int]
    OWED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    NEEDS_HANDOFF_FIELD_NUMBER: _ClassVar[int]
    REFUSED_FEATURES_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    TIER_EVENTS_FIELD_NUMBER: _ClassVar[int]
    min_version: int
    max_version: int
    id: str
    role: str
    pid: int
    fingerprint: str
    max_length: int
    running: int
    waiting: int
    pages: Pages
    healthy: bool
    draining: bool
    metrics: str
    cache: CacheEvents
    health_problem: str
    work: Work
    first_answers: _containers.RepeatedScalarFieldContainer[bytes]
    wrong: bool
    cache_epoch: int
    features: _containers.RepeatedScalarFieldContainer[str]
    answer_fingerprint: str
    max_sequences: int
    step_tokens: int
    min_handoff_tokens: int
    owed_tokens: int
    needs_handoff: bool
    refused_features: _containers.RepeatedScalarFieldContainer[str]
    tiers: _containers.RepeatedCompositeFieldContainer[Tier]
    tier_events: _containers.MessageMap[str, CacheEvents]
    def __init__(self, min_version: _Optional[int] = ..., max_version: _Optional[int] = ..., id: _Optional[str] = ..., role: _Optional[str] = ..., pid: _Optional[int] = ..., fingerprint: _Optional[str] = ..., max_length: _Optional[int] = ..., running: _Optional[int] = ..., waiting: _Optional[int] = ..., pages: _Optional[_Union[Pages, _Mapping]] = ..., healthy: _Optional[bool] = ..., draining: _Optional[bool] = ..., metrics: _Optional[str] = ..., cache: _Optional[_Union[CacheEvents, _Mapping]] = ..., health_problem: _Optional[str] = ..., work: _Optional[_Union[Work, _Mapping]] = ..., first_answers: _Optional[_Iterable[bytes]] = ..., wrong: _Optional[bool] = ..., cache_epoch: _Optional[int] = ..., features: _Optional[_Iterable[str]] = ..., answer_fingerprint: _Optional[str] = ..., max_sequences: _Optional[int] = ..., step_tokens: _Optional[int] = ..., min_handoff_tokens: _Optional[int] = ..., owed_tokens: _Optional[int] = ..., needs_handoff: _Optional[bool] = ..., refused_features: _Optional[_Iterable[str]] = ..., tiers: _Optional[_Iterable[_Union[Tier, _Mapping]]] = ..., tier_events: _Optional[_Mapping[str, CacheEvents]] = ...) -> None: ...

class Introduction(_message.Message):
    __slots__ = ("peers", "sources", "sinks", "cache_epoch")
    PEERS_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    SINKS_FIELD_NUMBER: _ClassVar[int]
    CACHE_EPOCH_FIELD_NUMBER: _ClassVar[int]
    peers: _containers.RepeatedCompositeFieldContainer[Peer]
    sources: _containers.RepeatedScalarFieldContainer[str]
    sinks: int
    cache_epoch: int
    def __init__(self, peers: _Optional[_Iterable[_Union[Peer, _Mapping]]] = ..., sources: _Optional[_Iterable[str]] = ..., sinks: _Optional[int] = ..., cache_epoch: _Optional[int] = ...) -> None: ...

class Peer(_message.Message):
    __slots__ = ("id", "first_answers")
    ID_FIELD_NUMBER: _ClassVar[int]
    FIRST_ANSWERS_FIELD_NUMBER: _ClassVar[int]
    id: str
    first_answers: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, id: _Optional[str] = ..., first_answers: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Introduced(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Work(_message.Message):
    __slots__ = ("seconds", "steps", "tokens", "context_tokens", "attended_tokens")
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ATTENDED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    seconds: float
    steps: int
    tokens: int
    context_tokens: int
    attended_tokens: int
    def __init__(self, seconds: _Optional[float] = ..., steps: _Optional[int] = ..., tokens: _Optional[int] = ..., context_tokens: _Optional[int] = ..., attended_tokens: _Optional[int] = ...) -> None: ...

class CacheEvents(_message.Message):
    __slots__ = ("cursor", "stored", "evicted", "reset")
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    STORED_FIELD_NUMBER: _ClassVar[int]
    EVICTED_FIELD_NUMBER: _ClassVar[int]
    RESET_FIELD_NUMBER: _ClassVar[int]
    cursor: int
    stored: _containers.RepeatedScalarFieldContainer[int]
    evicted: _containers.RepeatedScalarFieldContainer[int]
    reset: bool
    def __init__(self, cursor: _Optional[int] = ..., stored: _Optional[_Iterable[int]] = ..., evicted: _Optional[_Iterable[int]] = ..., reset: _Optional[bool] = ...) -> None: ...

class Tier(_message.Message):
    __slots__ = ("name", "used_bytes", "limit_bytes", "asked_tokens", "loaded_tokens", "load_seconds", "faults")
    NAME_FIELD_NUMBER: _ClassVar[int]
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    ASKED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOADED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOAD_SECONDS_FIELD_NUMBER: _ClassVar[int]
    FAULTS_FIELD_NUMBER: _ClassVar[int]
    name: str
    used_bytes: int
    limit_bytes: int
    asked_tokens: int
    loaded_tokens: int
    load_seconds: float
    faults: int
    def __init__(self, name: _Optional[str] = ..., used_bytes: _Optional[int] = ..., limit_bytes: _Optional[int] = ..., asked_tokens: _Optional[int] = ..., loaded_tokens: _Optional[int] = ..., load_seconds: _Optional[float] = ..., faults: _Optional[int] = ...) -> None: ...

class Pages(_message.Message):
    __slots__ = ("free", "cached", "live", "pinned", "quarantined")
    FREE_FIELD_NUMBER: _ClassVar[int]
    CACHED_FIELD_NUMBER: _ClassVar[int]
    LIVE_FIELD_NUMBER: _ClassVar[int]
    PINNED_FIELD_NUMBER: _ClassVar[int]
    QUARANTINED_FIELD_NUMBER: _ClassVar[int]
    free: int
    cached: int
    live: int
    pinned: int
    quarantined: int
    def __init__(self, free: _Optional[int] = ..., cached: _Optional[int] = ..., live: _Optional[int] = ..., pinned: _Optional[int] = ..., quarantined: _Optional[int] = ...) -> None: ...

class Orders(_message.Message):
    __slots__ = ("starts", "cancels", "moves")
    STARTS_FIELD_NUMBER: _ClassVar[int]
    CANCELS_FIELD_NUMBER: _ClassVar[int]
    MOVES_FIELD_NUMBER: _ClassVar[int]
    starts: _containers.RepeatedCompositeFieldContainer[Start]
    cancels: _containers.RepeatedScalarFieldContainer[str]
    moves: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, starts: _Optional[_Iterable[_Union[Start, _Mapping]]] = ..., cancels: _Optional[_Iterable[str]] = ..., moves: _Optional[_Iterable[str]] = ...) -> None: ...

class Start(_message.Message):
    __slots__ = ("id", "prompt", "max_tokens", "sampling", "stop_tokens", "generated", "grammar", "salt", "priority", "sources", "tenant", "traceparent", "moved", "min_tokens", "thinking_budget", "prompt_logprobs")
    ID_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    GENERATED_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    SALT_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    MOVED_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    THINKING_BUDGET_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    id: str
    prompt: _containers.RepeatedScalarFieldContainer[int]
    max_tokens: int
    sampling: Sampling
    stop_tokens: _containers.RepeatedScalarFieldContainer[int]
    generated: _containers.RepeatedScalarFieldContainer[int]
    grammar: str
    salt: bytes
    priority: int
    sources: _containers.RepeatedScalarFieldContainer[str]
    tenant: str
    traceparent: str
    moved: bool
    min_tokens: int
    thinking_budget: ThinkingBudget
    prompt_logprobs: int
    def __init__(self, id: _Optional[str] = ..., prompt: _Optional[_Iterable[int]] = ..., max_tokens: _Optional[int] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., stop_tokens: _Optional[_Iterable[int]] = ..., generated: _Optional[_Iterable[int]] = ..., grammar: _Optional[str] = ..., salt: _Optional[bytes] = ..., priority: _Optional[int] = ..., sources: _Optional[_Iterable[str]] = ..., tenant: _Optional[str] = ..., traceparent: _Optional[str] = ..., moved: _Optional[bool] = ..., min_tokens: _Optional[int] = ..., thinking_budget: _Optional[_Union[ThinkingBudget, _Mapping]] = ..., prompt_logprobs: _Optional[int] = ...) -> None: ...

class ThinkingBudget(_message.Message):
    __slots__ = ("tokens", "opening", "closing", "closing_tokens")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    OPENING_FIELD_NUMBER: _ClassVar[int]
    CLOSING_FIELD_NUMBER: _ClassVar[int]
    CLOSING_TOKENS_FIELD_NUMBER: _ClassVar[int]
    tokens: int
    opening: str
    closing: str
    closing_tokens: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tokens: _Optional[int] = ..., opening: _Optional[str] = ..., closing: _Optional[str] = ..., closing_tokens: _Optional[_Iterable[int]] = ...) -> None: ...

class Sampling(_message.Message):
    __slots__ = ("temperature", "top_k", "top_p", "presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "seed", "logprobs", "unseeded", "min_p")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    UNSEEDED_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    top_k: int
    top_p: float
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: _containers.ScalarMap[int, float]
    seed: int
    logprobs: int
    unseeded: bool
    min_p: float
    def __init__(self, temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., seed: _Optional[int] = ..., logprobs: _Optional[int] = ..., unseeded: _Optional[bool] = ..., min_p: _Optional[float] = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ("outputs", "admissions")
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    ADMISSIONS_FIELD_NUMBER: _ClassVar[int]
    outputs: _containers.RepeatedCompositeFieldContainer[Output]
    admissions: _containers.RepeatedCompositeFieldContainer[Admission]
    def __init__(self, outputs: _Optional[_Iterable[_Union[Output, _Mapping]]] = ..., admissions: _Optional[_Iterable[_Union[Admission, _Mapping]]] = ...) -> None: ...

class Admission(_message.Message):
    __slots__ = ("output", "seconds", "source", "failed_sources", "failed_causes")
    class SecondsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    FAILED_SOURCES_FIELD_NUMBER: _ClassVar[int]
    FAILED_CAUSES_FIELD_NUMBER: _ClassVar[int]
    output: int
    seconds: _containers.ScalarMap[str, float]
    source: str
    failed_sources: _containers.RepeatedScalarFieldContainer[str]
    failed_causes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, output: _Optional[int] = ..., seconds: _Optional[_Mapping[str, float]] = ..., source: _Optional[str] = ..., failed_sources: _Optional[_Iterable[str]] = ..., failed_causes: _Optional[_Iterable[str]] = ...) -> None: ...

class Output(_message.Message):
    __slots__ = ("request_id", "token", "finish", "logprob", "top_tokens", "top_logprobs", "cached_tokens", "overruled", "error", "discard", "prompt_scores")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    TOP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    OVERRULED_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    DISCARD_FIELD_NUMBER: _ClassVar[int]
    PROMPT_SCORES_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    token: int
    finish: str
    logprob: float
    top_tokens: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: _containers.RepeatedScalarFieldContainer[float]
    cached_tokens: int
    overruled: bool
    error: str
    discard: bool
    prompt_scores: PromptScores
    def __init__(self, request_id: _Optional[str] = ..., token: _Optional[int] = ..., finish: _Optional[str] = ..., logprob: _Optional[float] = ..., top_tokens: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[_Iterable[float]] = ..., cached_tokens: _Optional[int] = ..., overruled: _Optional[bool] = ..., error: _Optional[str] = ..., discard: _Optional[bool] = ..., prompt_scores: _Optional[_Union[PromptScores, _Mapping]] = ...) -> None: ...

class PromptScores(_message.Message):
    __slots__ = ("logprobs", "ranks", "top_tokens", "top_logprobs")
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    TOP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    logprobs: bytes
    ranks: bytes
    top_tokens: bytes
    top_logprobs: bytes
    def __init__(self, logprobs: _Optional[bytes] = ..., ranks: _Optional[bytes] = ..., top_tokens: _Optional[bytes] = ..., top_logprobs: _Optional[bytes] = ...) -> None: ...
