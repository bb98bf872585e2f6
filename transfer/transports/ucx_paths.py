"""Learns from UCX by which *path* it reads from a peer, such as `zero-copy over cuda_ipc/cuda`.

UCX has no call that tells. But when it first chooses a protocol for a kind of peer, it can write its
reasoning to a folder, as graphs whose roots name the protocol and its lanes.
"""

import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path

_ROOT = re.compile(r'node0 \[label="(.*?)\\n(.*?)"')
_LANE = re.compile(r"(?<![\w/:.-])(\w+)/([\w:.-]+)")


def lanes(path: str) -> list[tuple[str, str]]:
    """The transports and devices that cross to the peer. `cuda_copy` only stages bytes at one end."""
    return [lane for lane in _LANE.findall(path) if lane[0] != "cuda_copy"]


def is_tcp(path: str) -> bool:
    return {transport for transport, _ in lanes(path)} == {"tcp"}


class PathRecorder:
    """Used by one thread. UCX's folder is named by a descriptor, which leads nowhere between recordings."""

    def __init__(self) -> None:
        # Never closed: UCX would write into whichever folder took its number.
        self._folder = os.open(os.devnull, os.O_RDONLY)
        # The pattern matches the graphs of reads, but no table that UCX would print to its log.
        self.ucx_config = f"PROTO_INFO=get*,PROTO_INFO_DIR=/proc/self/fd/{self._folder}/graphs"
        self._chosen: set[str] = set()
        self._by_kind: defaultdict[Hashable, set[str]] = defaultdict(set)
        self._by_peer: dict[str, set[str]] = {}
        """Only the peers for which UCX made a new choice, which are few."""

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Around the posting of the first read from a peer."""
        with tempfile.TemporaryDirectory(prefix="baton-ucx-") as folder:
            opened = os.open(folder, os.O_RDONLY)
            os.dup2(opened, self._folder, inheritable=False)
            os.close(opened)
            yield
            # There is a graph for each range of sizes. Pages are in the last.
            roots = (_ROOT.search(graph.read_text()) for graph in Path(folder).glob("*/*_get_*_inf.dot"))
            self._chosen = {f"{root[1]} over {root[2]}" for root in roots if root}

    def path(self, peer: str, kind: Hashable) -> str:
        """That of the read last recorded; empty if UCX did not tell.

        UCX writes nothing when it repeats a choice, so the path is then one of those of this `kind` of peer.
        """
        self._by_kind[kind] |= self._chosen
        if self._chosen:
            self._by_peer[peer] = self._chosen
        return " or ".join(sorted(self._by_peer.get(peer) or self._by_kind[kind]))
