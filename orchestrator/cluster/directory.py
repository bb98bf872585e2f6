"""Where routers find workers and each other: Ray's key-value store, which needs no Serve controller."""

import json
from dataclasses import astuple, dataclass

import ray
import xxhash

from orchestrator.cluster.ray_internals import KeyValueStore, replica_actor_name

_STORE = KeyValueStore("baton")


@dataclass(frozen=True)
class Member:
    role: str
    id: str
    address: str
    actor: str
    """The name of the Ray actor. The entry counts for as long as Ray lists that name."""
    metrics_port: int = 0
    """Where a router gives its metrics to the other routers of its host."""


class Directory:
    """The replicas that serve one model. Each call blocks on Ray's head.

    An entry is all in its key, so that one call reads them all.
    """

    def __init__(self, model: str) -> None:
        # While one model replaces another, a router must not send its token ids to the other's workers.
        self._prefix = xxhash.xxh3_64_hexdigest(model.encode(errors="surrogateescape"))

    def join(self, role: str, member_id: str, address: str, metrics_port: int = 0) -> Member:
        """Enter the calling replica."""
        member = Member(role, member_id, address, replica_actor_name(), metrics_port)
        _STORE.put(self._key(member), "")
        return member

    def leave(self, member: Member) -> None:
        _STORE.delete(self._key(member))

    def members(self) -> list[Member]:
        """The living members. Removes the entries of the dead."""
        keys = _STORE.keys(self._prefix)
        # Read second: an actor has its name before it joins, so one that lacks it by now has died.
        alive = {actor["name"] for actor in ray.util.list_named_actors(all_namespaces=True)}
        members = [Member(*json.loads(key.removeprefix(self._prefix))) for key in keys]
        for member in members:
            if member.actor not in alive:
                self.leave(member)
        return [member for member in members if member.actor in alive]

    def _key(self, member: Member) -> str:
        return self._prefix + json.dumps(astuple(member))
