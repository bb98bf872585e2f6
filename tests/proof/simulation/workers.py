"""The serving worker, in a process that can stall or die."""

from tests.proof.simulation.chance import DELAY
from tests.proof.simulation.device import Device
from tests.proof.simulation.engine import Engine
from tests.proof.simulation.loop import Process
from tests.proof.violation import Invariant, Violation
from transfer.protocol.settings import HandoffSettings
from workers.api.config import EngineConfig, WorkerConfig
from workers.server.worker import Worker

SILENCE_SECONDS = 40 * DELAY


class SimulatedWorker(Worker):
    """Changes nothing that `Worker` does. It checks each status, and passes on the need to restart."""

    def __init__(self, cluster, role, id):
        self.cluster, self.role, self.leaving = cluster, role, False
        self.process = Process(cluster.loop, id, self._skew)
        self.process.call(self._build, cluster, role, id)

    def _build(self, cluster, role, id):
        pick = cluster.chance.pick
        handoff = HandoffSettings(
            host=id.rstrip("'"),
            transport=cluster.transport,
            lease_seconds=pick((1, 2)) * SILENCE_SECONDS,
            silence_seconds=SILENCE_SECONDS,
            quarantine_seconds=8 * SILENCE_SECONDS,
            peer_share=pick((0.5, 1.0)),
        )
        config = EngineConfig("", device="cpu", chunk_tokens=pick((5, 16, 16)), max_sequences=cluster.places)
        scale = pick((1, 1.5, 3))
        device = Device(cluster, {plane: int(size * scale) for plane, size in cluster.model.sizes.items()})
        self.engine = Engine(self, device, config)
        settings = WorkerConfig(role, config, handoff, probe_seconds=cluster.probe_seconds)
        super().__init__(settings, self.engine, [device], cluster.network, id)

    @property
    def shares(self):
        """The sources whose share of this worker's pool is in use."""
        return list(self._handoffs._shares._held)

    @property
    def prober(self):
        return self._prober

    def status(self, *arguments):
        status = super().status(*arguments)
        if sum(vars(status.pages).values()) != sum(pool.size for pool in self.engine.pins.values()):
            raise Violation(Invariant.COUNTS, f"{self.id} reports {status.pages}")
        if status.wrong and not self.engine.computes_wrongly:
            raise Violation(Invariant.PROBES, f"{self.id} is sound, yet {status.health_problem}")
        if not status.healthy:
            self.cluster.restart(self)
        return status

    async def _run_engine(self):
        await super()._run_engine()
        if self._handoffs.leases:
            raise Violation(Invariant.PAGES, f"{self.id} keeps leases, though its engine has crashed")

    def _skew(self, due):
        chance = self.cluster.chance
        early = chance.strikes("early timer")
        return min(due, self.cluster.loop.now + 6 * DELAY * chance.random()) if early else due
