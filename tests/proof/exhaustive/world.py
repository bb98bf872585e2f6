"""A source, a sink, two requests and a network that keeps no order: every step that can come next."""

from dataclasses import dataclass, field
from functools import cache

from tests.proof.exhaustive.frozen import Freezer
from tests.proof.exhaustive.hosts import LAYOUT, SinkHost, SourceHost
from tests.proof.exhaustive.sides import Fault, SinkSide, SourceSide, describe
from tests.proof.guards import Machines
from tests.proof.violation import Invariant
from transfer.protocol.messages import Commit, Offer, Open

PROTOCOL_FAULTS = frozenset(Fault) - {Fault.DAMAGE, Fault.EARLY_END}
"""All faults but those of a transport that lies."""
LOST = None
"""The network holds (whether it is for the sink, message), and (LOST, lease) once a stream has broken."""
_REMEMBERED = "broken _boot_sink _boot_source _faults _held _moves _outside _receive _swept _toward"


@dataclass(frozen=True)
class Shape:
    source_room: int = 1
    """For how many requests the source has pages."""
    sink_room: int = 1
    prompts: dict = field(default_factory=lambda: {"A": "a.", "B": "b."})
    """A character is a token. All but the last are handed off."""
    source_weights: str = ""
    peer_share: float = 1.0
    """Above 1, the source starts leases for which its engine has no pages yet."""


class World:
    """A state is (the source's side, the sink's side, the network), with each side as a number.

    A side has far fewer states than the world, so its moves are worked out once and remembered.
    """

    def __init__(self, shape, machines=None, faults=PROTOCOL_FAULTS, invariants=Invariant, sweep=False):
        """With `sweep`, what concerns only an ended lease is dropped, and does not arrive later."""
        self._shape, self._machines, self._kinds = shape, machines or Machines(), faults
        self._invariants = set(invariants)
        self._freezer, self._sweep = Freezer(), sweep
        self._sides, self._numbers = [], {}
        for name in _REMEMBERED.split():
            setattr(self, name, cache(getattr(self, name)))
        source = self._boot_source("P", shape.source_weights)
        self.start = source, self._boot_sink("D", tuple(shape.prompts.items())), frozenset()

    def steps(self, state):
        """What can happen without a fault, as (label, state). Any of it may be delayed for any time."""
        source, sink, network = state
        steps = [
            (label, (side, sink, network | sent if sent else network))
            for label, side, sent in self._moves(source)
        ]
        for moves in self._moves(sink), self._toward(sink, self._outside(source)):
            for label, side, sent in moves:
                steps.append((label, (source, side, network | sent if sent else network)))
        for item in network:
            if item[0] is not LOST:
                steps.append(self._deliver(source, sink, network - {item}, item))
        return self._tidy(steps or self._timers(state))

    def faults(self, state):
        source, sink, network = state
        steps = [(label, (side, sink, network | sent)) for label, side, sent in self._faults(source)]
        steps += [(label, (source, side, network | sent)) for label, side, sent in self._faults(sink)]
        for item in network:
            if item[0] is not LOST and Fault.LOSS in self._kinds:
                rest = network - {item} | {(LOST, item[1].value.lease)}
                steps.append((f"network loses {_name(item[1].value)}", (source, sink, rest)))
            if item[0] is not LOST and Fault.DUPLICATE in self._kinds:
                label, after = self._deliver(source, sink, network, item)
                steps.append((f"{label}, and a copy stays on its way", after))
        if Fault.DAMAGE in self._kinds:
            for label, side, _ in self._numbered(self._sides[sink].misreads(self._sides[source].memory)):
                steps.append((label, (source, side, network)))
        return self._tidy(steps + self._restarts(state))

    def broken(self, sink):
        """A safety invariant that a sink's side breaks, with what is wrong; or None."""
        return self._first(self._sides[sink].broken())

    def unsettled(self, state):
        """The same for liveness, in a state from which there is no step."""
        return self._first(self._leftovers(state))

    def _first(self, findings):
        return next((found for found in findings if found[0] in self._invariants), None)

    def _leftovers(self, state):
        source, sink = (self._sides[side].host.value for side in state[:2])
        for role, view in ("source", source), ("sink", sink):
            if view.missing:
                yield Invariant.PAGES, f"the {role} is left without {view.missing}"
        if sink.unfinished or source.leases:
            yield Invariant.PROGRESS, f"left waiting: {[*sink.unfinished, *map(str, source.leases)]}"

    def _tidy(self, steps):
        if not self._sweep:
            return steps
        held, swept = self._held, self._swept
        return [(label, (a, b, swept(held(a), held(b), network))) for label, (a, b, network) in steps]

    def _held(self, side):
        return self._freezer.freeze(tuple(self._sides[side].host.value.leases))

    def _swept(self, at_source, at_sink, network):
        """Without what concerns only leases that have ended where it would arrive."""
        opening = {item.value.lease for to, item in network if to is False and isinstance(item.value, Open)}
        at_source, at_sink = {*at_source.value, *opening}, {*at_sink.value}

        def matters(to_sink, item):
            if to_sink is LOST:
                return item in at_source or item in at_sink
            if to_sink:
                return item.value.lease in at_sink
            return item.value.lease in at_source or (
                isinstance(item.value, Commit) and item.value.lease in at_sink
            )

        return frozenset(item for item in network if matters(*item))

    def _timers(self, state):
        """Heartbeats keep a timer from firing while both ends hold a lease and its stream is whole."""
        source, sink, network = state
        here, there = (self._sides[side].host.value.leases for side in (source, sink))
        steps = []
        for lease in dict.fromkeys([*here, *there]):
            if (LOST, lease) in network or (lease in here) != (lease in there):
                for label, side, sent in self._numbered(self._sides[source].time_out(lease)) * (
                    lease in here
                ):
                    steps.append((label, (side, sink, network | sent)))
                for label, side, sent in self._numbered(self._sides[sink].time_out(lease)) * (lease in there):
                    steps.append((label, (source, side, network | sent)))
        return steps

    def _restarts(self, state):
        """Memory and reads are lost; messages are not. The router sends unfinished requests again."""
        source, sink, network = state
        old_source, old_sink = self._sides[source].host.value, self._sides[sink].host.value
        steps = []
        if Fault.RESTART in self._kinds:
            new = self._boot_source(f"{old_source.name}'", old_source.weights)
            steps.append(("source restarts", (new, sink, network)))
            new = self._boot_sink(f"{old_sink.name}'", tuple(old_sink.unfinished.items()))
            steps.append(("sink restarts", (source, new, network)))
        if Fault.NEW_WEIGHTS in self._kinds:
            new = self._boot_source(f"{old_source.name}'", "other ")
            steps.append(("source comes back with other weights", (new, sink, network)))
        return steps

    def _deliver(self, source, sink, network, item):
        for_sink, message = item
        label, side, sent = self._receive(sink if for_sink else source, message)
        network = network | sent if sent else network
        return label, ((source, side, network) if for_sink else (side, sink, network))

    def _boot_source(self, name, weights):
        sizes = self._sizes(self._shape.source_room)
        host = SourceHost(self._machines, name, sizes, weights, self._shape.peer_share)
        return self._blank(SourceSide, host, sizes)

    def _boot_sink(self, name, prompts):
        sizes = self._sizes(self._shape.sink_room)
        return self._blank(SinkSide, SinkHost(self._machines, name, sizes, prompts), sizes)

    def _sizes(self, room):
        longest = max(map(len, self._shape.prompts.values())) - 1
        return {plane: room * len(pages) for plane, pages in LAYOUT.manifest(longest).items()}

    def _blank(self, kind, host, sizes):
        memory = tuple(((plane, page), "nothing") for plane, size in sizes.items() for page in range(size))
        return self._number(kind(self._freezer, self._freezer.freeze(host), memory))

    def _moves(self, side):
        return self._numbered(self._sides[side].moves())

    def _faults(self, side):
        return self._numbered(self._sides[side].faults(self._kinds))

    def _outside(self, source):
        """What a sink can see of a source."""
        side = self._sides[source]
        return self._freezer.freeze((side.host.value.name, side.host.value.weights, side.memory))

    def _toward(self, sink, outside):
        return self._numbered(self._sides[sink].moves_toward(*outside.value))

    def _receive(self, number, message):
        side = self._sides[number]
        return self._numbered(
            side.call(f"{side.role} gets {_name(message.value)}", "call", "receive", message)
        )[0]

    def _numbered(self, moves):
        return [(label, self._number(side), sent) for label, side, sent in moves]

    def _number(self, side):
        side = side.swept() if self._sweep else side
        number = self._numbers.setdefault(side, len(self._sides))
        if number == len(self._sides):
            self._sides.append(side)
        return number


def _name(message):
    return f"{type(message).__name__} {describe(message) if isinstance(message, Offer) else message.lease}"
