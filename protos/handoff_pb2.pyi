from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Greeting(_message.Message):
    __slots__ = ("min_version", "max_version", "incarnation", "fingerprint", "shards")
    class FingerprintEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    MIN_VERSION_FIELD_NUMBER: _ClassVar[int]
    MAX_VERSION_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    min_version: int
    max_version: int
    incarnation: str
    fingerprint: _containers.ScalarMap[str, str]
    shards: _containers.RepeatedCompositeFieldContainer[Shard]
    def __init__(self, min_version: _Optional[int] = ..., max_version: _Optional[int] = ..., incarnation: _Optional[str] = ..., fingerprint: _Optional[_Mapping[str, str]] = ..., shards: _Optional[_Iterable[_Union[Shard, _Mapping]]] = ...) -> None: ...

class Shard(_message.Message):
    __slots__ = ("id", "digest", "nixl")
    ID_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    NIXL_FIELD_NUMBER: _ClassVar[int]
    id: str
    digest: str
    nixl: NixlEndpoint
    def __init__(self, id: _Optional[str] = ..., digest: _Optional[str] = ..., nixl: _Optional[_Union[NixlEndpoint, _Mapping]] = ...) -> None: ...

class NixlEndpoint(_message.Message):
    __slots__ = ("metadata", "place", "rdma", "device", "segments")
    METADATA_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    RDMA_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    metadata: bytes
    place: str
    rdma: bool
    device: int
    segments: _containers.RepeatedCompositeFieldContainer[Segment]
    def __init__(self, metadata: _Optional[bytes] = ..., place: _Optional[str] = ..., rdma: _Optional[bool] = ..., device: _Optional[int] = ..., segments: _Optional[_Iterable[_Union[Segment, _Mapping]]] = ...) -> None: ...

class Segment(_message.Message):
    __slots__ = ("plane", "address", "width", "stride", "rows")
    PLANE_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    STRIDE_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    plane: str
    address: int
    width: int
    stride: int
    rows: int
    def __init__(self, plane: _Optional[str] = ..., address: _Optional[int] = ..., width: _Optional[int] = ..., stride: _Optional[int] = ..., rows: _Optional[int] = ...) -> None: ...

class LeaseId(_message.Message):
    __slots__ = ("sink", "serial")
    SINK_FIELD_NUMBER: _ClassVar[int]
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    sink: str
    serial: int
    def __init__(self, sink: _Optional[str] = ..., serial: _Optional[int] = ...) -> None: ...

class SinkMessage(_message.Message):
    __slots__ = ("open", "commit", "abort")
    OPEN_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    ABORT_FIELD_NUMBER: _ClassVar[int]
    open: Open
    commit: Commit
    abort: Abort
    def __init__(self, open: _Optional[_Union[Open, _Mapping]] = ..., commit: _Optional[_Union[Commit, _Mapping]] = ..., abort: _Optional[_Union[Abort, _Mapping]] = ...) -> None: ...

class SourceMessage(_message.Message):
    __slots__ = ("offers", "confirm", "abort")
    OFFERS_FIELD_NUMBER: _ClassVar[int]
    CONFIRM_FIELD_NUMBER: _ClassVar[int]
    ABORT_FIELD_NUMBER: _ClassVar[int]
    offers: _containers.RepeatedCompositeFieldContainer[Offer]
    confirm: Confirm
    abort: Abort
    def __init__(self, offers: _Optional[_Iterable[_Union[Offer, _Mapping]]] = ..., confirm: _Optional[_Union[Confirm, _Mapping]] = ..., abort: _Optional[_Union[Abort, _Mapping]] = ...) -> None: ...

class Open(_message.Message):
    __slots__ = ("lease", "terms", "oldest_open", "tokens", "salt", "wanted", "priority", "request_id", "traceparent", "tenant", "next_token", "sampling")
    class WantedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Numbers
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Numbers, _Mapping]] = ...) -> None: ...
    LEASE_FIELD_NUMBER: _ClassVar[int]
    TERMS_FIELD_NUMBER: _ClassVar[int]
    OLDEST_OPEN_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    SALT_FIELD_NUMBER: _ClassVar[int]
    WANTED_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    NEXT_TOKEN_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    lease: LeaseId
    terms: Terms
    oldest_open: int
    tokens: bytes
    salt: bytes
    wanted: _containers.MessageMap[str, Numbers]
    priority: int
    request_id: str
    traceparent: str
    tenant: str
    next_token: int
    sampling: bytes
    def __init__(self, lease: _Optional[_Union[LeaseId, _Mapping]] = ..., terms: _Optional[_Union[Terms, _Mapping]] = ..., oldest_open: _Optional[int] = ..., tokens: _Optional[bytes] = ..., salt: _Optional[bytes] = ..., wanted: _Optional[_Mapping[str, Numbers]] = ..., priority: _Optional[int] = ..., request_id: _Optional[str] = ..., traceparent: _Optional[str] = ..., tenant: _Optional[str] = ..., next_token: _Optional[int] = ..., sampling: _Optional[bytes] = ...) -> None: ...

class Terms(_message.Message):
    __slots__ = ("version", "source", "fingerprint")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    version: int
    source: str
    fingerprint: str
    def __init__(self, version: _Optional[int] = ..., source: _Optional[str] = ..., fingerprint: _Optional[str] = ...) -> None: ...

class Offer(_message.Message):
    __slots__ = ("number", "plane", "indexes", "pages", "generations", "digests")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    PLANE_FIELD_NUMBER: _ClassVar[int]
    INDEXES_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    GENERATIONS_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    number: int
    plane: str
    indexes: _containers.RepeatedScalarFieldContainer[int]
    pages: _containers.RepeatedScalarFieldContainer[int]
    generations: _containers.RepeatedScalarFieldContainer[int]
    digests: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, number: _Optional[int] = ..., plane: _Optional[str] = ..., indexes: _Optional[_Iterable[int]] = ..., pages: _Optional[_Iterable[int]] = ..., generations: _Optional[_Iterable[int]] = ..., digests: _Optional[_Iterable[int]] = ...) -> None: ...

class Commit(_message.Message):
    __slots__ = ("generations",)
    GENERATIONS_FIELD_NUMBER: _ClassVar[int]
    generations: _containers.RepeatedCompositeFieldContainer[Numbers]
    def __init__(self, generations: _Optional[_Iterable[_Union[Numbers, _Mapping]]] = ...) -> None: ...

class Confirm(_message.Message):
    __slots__ = ("cached_tokens",)
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    cached_tokens: int
    def __init__(self, cached_tokens: _Optional[int] = ...) -> None: ...

class Abort(_message.Message):
    __slots__ = ("cause", "detail")
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    cause: str
    detail: str
    def __init__(self, cause: _Optional[str] = ..., detail: _Optional[str] = ...) -> None: ...

class FetchRequest(_message.Message):
    __slots__ = ("address", "tokens", "salt", "priority", "request_id", "traceparent", "tenant")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    SALT_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    address: str
    tokens: _containers.RepeatedScalarFieldContainer[int]
    salt: bytes
    priority: int
    request_id: str
    traceparent: str
    tenant: str
    def __init__(self, address: _Optional[str] = ..., tokens: _Optional[_Iterable[int]] = ..., salt: _Optional[bytes] = ..., priority: _Optional[int] = ..., request_id: _Optional[str] = ..., traceparent: _Optional[str] = ..., tenant: _Optional[str] = ...) -> None: ...

class FetchReply(_message.Message):
    __slots__ = ("computed_tokens",)
    COMPUTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    computed_tokens: int
    def __init__(self, computed_tokens: _Optional[int] = ...) -> None: ...

class ReadRequest(_message.Message):
    __slots__ = ("lease", "offer", "shard")
    LEASE_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    lease: LeaseId
    offer: int
    shard: int
    def __init__(self, lease: _Optional[_Union[LeaseId, _Mapping]] = ..., offer: _Optional[int] = ..., shard: _Optional[int] = ...) -> None: ...

class PageData(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class Numbers(_message.Message):
    __slots__ = ("values",)
    VALUES_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, values: _Optional[_Iterable[int]] = ...) -> None: ...
