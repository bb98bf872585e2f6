from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Sources(_message.Message):
    __slots__ = ("addresses",)
    class AddressesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    addresses: _containers.ScalarMap[str, str]
    def __init__(self, addresses: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("machine", "pairs")
    MACHINE_FIELD_NUMBER: _ClassVar[int]
    PAIRS_FIELD_NUMBER: _ClassVar[int]
    machine: Machine
    pairs: _containers.RepeatedCompositeFieldContainer[Pair]
    def __init__(self, machine: _Optional[_Union[Machine, _Mapping]] = ..., pairs: _Optional[_Iterable[_Union[Pair, _Mapping]]] = ...) -> None: ...

class Machine(_message.Message):
    __slots__ = ("gpus", "gpu_devices", "nixl_problem", "rdma", "can_lock_memory", "shared_memory_bytes", "disks")
    GPUS_FIELD_NUMBER: _ClassVar[int]
    GPU_DEVICES_FIELD_NUMBER: _ClassVar[int]
    NIXL_PROBLEM_FIELD_NUMBER: _ClassVar[int]
    RDMA_FIELD_NUMBER: _ClassVar[int]
    CAN_LOCK_MEMORY_FIELD_NUMBER: _ClassVar[int]
    SHARED_MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    DISKS_FIELD_NUMBER: _ClassVar[int]
    gpus: _containers.RepeatedScalarFieldContainer[str]
    gpu_devices: bool
    nixl_problem: str
    rdma: bool
    can_lock_memory: bool
    shared_memory_bytes: float
    disks: _containers.RepeatedCompositeFieldContainer[Disk]
    def __init__(self, gpus: _Optional[_Iterable[str]] = ..., gpu_devices: _Optional[bool] = ..., nixl_problem: _Optional[str] = ..., rdma: _Optional[bool] = ..., can_lock_memory: _Optional[bool] = ..., shared_memory_bytes: _Optional[float] = ..., disks: _Optional[_Iterable[_Union[Disk, _Mapping]]] = ...) -> None: ...

class Disk(_message.Message):
    __slots__ = ("path", "uses", "free_bytes", "out_of_inodes", "needed_to_start")
    PATH_FIELD_NUMBER: _ClassVar[int]
    USES_FIELD_NUMBER: _ClassVar[int]
    FREE_BYTES_FIELD_NUMBER: _ClassVar[int]
    OUT_OF_INODES_FIELD_NUMBER: _ClassVar[int]
    NEEDED_TO_START_FIELD_NUMBER: _ClassVar[int]
    path: str
    uses: _containers.RepeatedScalarFieldContainer[str]
    free_bytes: float
    out_of_inodes: bool
    needed_to_start: bool
    def __init__(self, path: _Optional[str] = ..., uses: _Optional[_Iterable[str]] = ..., free_bytes: _Optional[float] = ..., out_of_inodes: _Optional[bool] = ..., needed_to_start: _Optional[bool] = ...) -> None: ...

class Pair(_message.Message):
    __slots__ = ("source", "error", "transport", "fallback", "bytes", "seconds", "reason", "nixl_over_tcp", "read_bytes", "read_seconds", "link_bytes_a_second")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    FALLBACK_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    NIXL_OVER_TCP_FIELD_NUMBER: _ClassVar[int]
    READ_BYTES_FIELD_NUMBER: _ClassVar[int]
    READ_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LINK_BYTES_A_SECOND_FIELD_NUMBER: _ClassVar[int]
    source: str
    error: str
    transport: str
    fallback: bool
    bytes: float
    seconds: float
    reason: str
    nixl_over_tcp: bool
    read_bytes: float
    read_seconds: float
    link_bytes_a_second: float
    def __init__(self, source: _Optional[str] = ..., error: _Optional[str] = ..., transport: _Optional[str] = ..., fallback: _Optional[bool] = ..., bytes: _Optional[float] = ..., seconds: _Optional[float] = ..., reason: _Optional[str] = ..., nixl_over_tcp: _Optional[bool] = ..., read_bytes: _Optional[float] = ..., read_seconds: _Optional[float] = ..., link_bytes_a_second: _Optional[float] = ...) -> None: ...
