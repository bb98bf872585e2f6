"""The layout, from the buffers that SGLang registers with a transfer back end.

SGLang names a request's rows in its KV buffers chunk by chunk, and in each *state component* at the end.
Each plane says which rows those must be, so that a sink can work out its manifest for itself.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from transfer.pages.layout import Plane, Role

FIRST_TOKEN = "first_token"
KV_BUFFERS = -1
_ALL = 2**31
"""More tokens than any sequence has."""


class Buffer(NamedTuple):
    address: int
    size: int
    row_bytes: int

    @property
    def rows(self) -> int:
        return self.size // self.row_bytes


@dataclass(frozen=True)
class RequestPlane(Plane):
    """So many rows for each request, whatever its length."""

    rows: int = 1

    def span(self, length: int) -> range:
        return range(self.rows if length else 0)


@dataclass(frozen=True)
class Part:
    plane: Plane
    buffers: Sequence[Buffer]
    component: int
    """The state component whose rows are its pages, or `KV_BUFFERS`."""

    @property
    def pages(self) -> int:
        return min(buffer.rows for buffer in self.buffers)


@dataclass(frozen=True)
class Geometry:
    """What the pools know and the registration leaves out."""

    window_tokens: int = 0
    groups: Mapping[str, int] = field(default_factory=dict)
    """For each type of state that is one row for the unfinished group: the tokens to a group."""
    rings: Mapping[str, int] = field(default_factory=dict)
    """For each type of state that is a row for each of the last tokens: how many."""
    blocks: Mapping[str, int] = field(default_factory=dict)
    """For each type of state that is several rows for each request: how many."""
    roles: Mapping[int, Role] = field(default_factory=dict)
    """By address, the buffers that have another role than their neighbours."""
    drafts: Collection[int] = ()
    """The addresses of a drafter's buffers."""


_PAGED = {
    "dsa": Role.INDEX_K,
    "minimax_index_k": Role.INDEX_K,
    "qsa_compressed": Role.INDEX_K,
    "minimax_dense_kv": Role.KV,
    "block_scale": Role.KV,
}
_WINDOWS = {"swa", "block_scale_swa"}
_PER_REQUEST = {"mamba", "qsa_pending", "request_row"}


def map_buffers(args: Any, geometry: Geometry) -> list[Part]:
    """`args` is SGLang's `KVArgs`. Every buffer in it is in one part, but for the side buffers."""
    parts: list[Part] = []
    kv = _buffers(args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens)
    for (role, is_draft), buffers in _by_role(kv, Role.KV, geometry):
        plane = Plane(_name(role, is_draft, parts), role, args.page_size, *_size(buffers))
        parts.append(Part(plane, buffers, KV_BUFFERS))
    for component, state_type in enumerate(args.state_types):
        columns = args.state_data_ptrs, args.state_data_lens, args.state_item_lens
        if not (state := _buffers(*(column[component] for column in columns))):
            continue
        kind = state_type.value
        usual_role, shape = _shape(kind, state[0].rows, args.page_size, geometry, parts)
        for (role, is_draft), buffers in _by_role(state, usual_role, geometry):
            name = _name(kind if role is usual_role else f"{kind}_{role}", is_draft, parts)
            page_bytes, format = _size(buffers)
            make = RequestPlane if "rows" in shape else Plane
            parts.append(
                Part(make(name, role, page_bytes=page_bytes, format=format, **shape), buffers, component)
            )
    return parts


def side_buffers(args: Any) -> list[Buffer]:
    return _buffers(args.aux_data_ptrs, args.aux_data_lens, args.aux_item_lens)


def first_token_plane(buffers: Sequence[Buffer]) -> Plane:
    """A request's row in each side buffer: its first token, the logprobs, and what a drafter starts from."""
    return RequestPlane(FIRST_TOKEN, Role.OTHER, _ALL, *_size(buffers), lookback=_ALL)


def _shape(
    kind: str, rows: int, page_tokens: int, geometry: Geometry, earlier: Sequence[Part]
) -> tuple[Role, dict[str, int]]:
    """All state has a `lookback`, since a plane that has one is offered only at the end."""
    if group := geometry.groups.get(kind):
        return Role.COMPRESSOR, {"page_tokens": group, "ratio": group, "lookback": 0}
    if ring := geometry.rings.get(kind):
        return Role.WINDOW, {"page_tokens": 1, "lookback": ring}
    if kind in _WINDOWS:
        return Role.WINDOW, {"page_tokens": page_tokens, "lookback": geometry.window_tokens}
    if kind in _PAGED:
        return _PAGED[kind], {"page_tokens": page_tokens, "lookback": _ALL}
    if kind not in _PER_REQUEST and kind not in geometry.blocks:
        # State of an unknown type goes like a pool that has as many rows. Each handoff checks the guess.
        for part in earlier:
            if part.pages == rows and part.plane.page_tokens == page_tokens and part.plane.ratio == 1:
                return Role.OTHER, {"page_tokens": page_tokens, "lookback": part.plane.lookback or _ALL}
    return Role.OTHER, {"page_tokens": _ALL, "lookback": _ALL, "rows": geometry.blocks.get(kind, 1)}


def _buffers(addresses: Sequence[int], sizes: Sequence[int], row_bytes: Sequence[int]) -> list[Buffer]:
    """A layer that shares another's memory is registered as an empty buffer."""
    return [buffer for buffer in map(Buffer, addresses, sizes, row_bytes) if all(buffer)]


def _by_role(
    buffers: Sequence[Buffer], usual: Role, geometry: Geometry
) -> Iterator[tuple[tuple[Role, bool], list[Buffer]]]:
    groups: dict[tuple[Role, bool], list[Buffer]] = {}
    for buffer in buffers:
        key = geometry.roles.get(buffer.address, usual), buffer.address in geometry.drafts
        groups.setdefault(key, []).append(buffer)
    yield from groups.items()


def _name(stem: str, is_draft: bool, earlier: Sequence[Part]) -> str:
    name = f"draft_{stem}" if is_draft else str(stem)
    return f"{name}_{len(earlier)}" if any(part.plane.name == name for part in earlier) else name


def _size(buffers: Sequence[Buffer]) -> tuple[int, str]:
    """A plane's `page_bytes` and `format`."""
    widths = [buffer.row_bytes for buffer in buffers]
    return sum(widths), f"{len(widths)} buffers, {xxh3_64_hexdigest(str(widths).encode())}"
