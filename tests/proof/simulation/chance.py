"""All of a schedule's randomness: how long things take, and which faults strike until they heal."""

from collections import Counter
from random import Random

DELAY = 0.05
"""The most seconds that a message, a kernel or a copy takes, unless it is slow. Other times go by this."""
RATES = {
    "slow": 0.15,
    "loss": 0.04,
    "duplicate": 0.15,
    "early timer": 0.05,
    "read error": 0.15,
    "endless read": 0.05,
    "damage": 0.15,
    "damage at rest": 0.5,
    "damage in use": 0.3,
    "job error": 0.15,
    "step error": 0.25,
    "engine crash": 0.08,
    "cancel": 0.3,
    "slow reader": 0.5,
    "crash": 0.3,
    "stall": 0.3,
    "broken session": 0.4,
    "drain": 0.6,
    "wrong computation": 0.6,
}
"""The chance of each fault at each occasion for it, in a schedule that has that kind of fault."""


class Chance:
    def __init__(self, seed, kinds, log):
        self.rng = Random(seed)
        self.random = self.rng.random
        # Each schedule has only some kinds, or the early faults would always forestall the late ones.
        share = self.pick((0.15, 0.3, 0.6))
        self._rates = {kind: rate for kind, rate in RATES.items() if self.random() < share and kind in kinds}
        self._slow = self._rates.get("slow", 0.0)
        self._log = log
        self.struck = Counter()

    def heal(self):
        self._rates, self._slow = {}, 0.0

    def may_strike(self, kind):
        return kind in self._rates

    def strikes(self, kind):
        if kind not in self._rates or self.random() >= self._rates[kind]:
            return False
        self.struck[kind] += 1
        if self._log:
            self._log("FAULT:", kind)
        return True

    def delay(self):
        """Up to `DELAY`; in a slow schedule, sometimes longer than a whole handoff."""
        draw = self.random()
        if draw >= self._slow:
            return DELAY * draw
        self.struck["slow"] += 1
        return 20 * DELAY * self.random()

    def pick(self, options):
        return options[int(self.random() * len(options))]
