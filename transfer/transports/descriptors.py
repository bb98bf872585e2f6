"""Joins a page's segments into long runs of memory, since NIXL posts one descriptor for each."""

from collections.abc import Sequence

from transfer.protocol.handshake import Segment


def join_segments(
    ours: Sequence[Segment], theirs: Sequence[Segment], allocations: Sequence[int], max_gap: int
) -> tuple[list[Segment], list[Segment]]:
    """One plane's segments at both ends of a read, joined wherever they lie side by side at both.

    `allocations` tells which one each of our segments is in. A gap of up to `max_gap` bytes is copied along,
    so it must be too small to hold anything but padding.
    """
    here: list[Segment] = []
    there: list[Segment] = []
    last = None
    for allocation, local, remote in sorted(zip(allocations, ours, theirs, strict=True)):
        if allocation == last:
            gap = _gap(here[-1], local)
            if gap is not None and gap <= max_gap and gap == _gap(there[-1], remote):
                here[-1] = here[-1]._replace(width=here[-1].width + gap + local.width)
                there[-1] = there[-1]._replace(width=there[-1].width + gap + remote.width)
                continue
        last = allocation
        here.append(local)
        there.append(remote)
    return here, there


def _gap(first: Segment, second: Segment) -> int | None:
    """The bytes between two segments, if in each page the second follows the first."""
    offset = second.address - first.address
    if (first.stride, first.rows) != (second.stride, second.rows):
        return None
    return offset - first.width if first.width <= offset <= first.stride - second.width else None
