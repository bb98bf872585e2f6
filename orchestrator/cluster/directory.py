"""Where routers find workers and each other: Ray's key-value store, which needs no Serve controller."""

import json
from dataclasses import astuple, dataclass

import ray

from orchestrator.cluster.ray_internals import KeyValueStore, replica_actor_name

_STORE = KeyValueStore("baton-directory")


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
    """The replicas of one Serve application that serve one model. Each call blocks on Ray's head.

    An entry is all in its key, the JSON of [application, model, member], so that one call reads them all.
    """

    def __init__(self, application: str, model: str) -> None:
        self._application = application
        # While one model replaces another, a router must not send its token ids to the other's workers.
        self._prefix = json.dumps([application, model]).removesuffix("]") + ", "

    def join(self, role: str, member_id: str, address: str, metrics_port: int = 0) -> Member:
        """Enter the calling replica."""
        member = Member(role, member_id, address, replica_actor_name(), metrics_port)
        _STORE.put(self._key(member), "")
        return member

    def leave(self, member: Member) -> None:
        _STORE.delete(self._key(member))

    def members(self) -> list[Member]:
        return [member for _, member in _living(self._prefix)]

    def others_at(self, endpoint: str) -> set[str]:
        """The other applications that have a router there."""
        return {name for name, member in _living("") if member.address == endpoint} - {self._application}

    def _key(self, member: Member) -> str:
        return f"{self._prefix}{json.dumps(astuple(member))}]"


def _living(prefix: str) -> list[tuple[str, Member]]:
    """Each with the name of its application. Removes the entries of the dead."""
    keys = _STORE.keys(prefix)
    # Read second: an actor has its name before it joins, so one that lacks it by now has died.
    alive = {actor["name"] for actor in ray.util.list_named_actors(all_namespaces=True)}
    living = []
    for key in keys:
        application, _, fields = json.loads(key)
        if (member := Member(*fields)).actor in alive:
            living.append((application, member))
        else:
            _STORE.delete(key)
    return living
