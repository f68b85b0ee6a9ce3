"""Chooses the steps that are recorded in detail, with no talk between ranks."""

from __future__ import annotations

import math

from rollout_prof.record.ledger import Window
from rollout_prof.store.format import HOST

FIRST_STEPS = 20
MODULE_SPANS_EVERY = 100
BUDGET = 0.005  # of the job's time
COLLECTIVE_COST_NS = 60_000  # fixed, so that every rank works from the same figure
MEMORY = 0.95


class Sampler:
    """Ranks joined by collectives take the same time a step, and so choose the same stride.

    Strides are powers of two. Ranks on either side of a threshold still share every step of the
    longer one, and the report uses only steps that all of them recorded.
    """

    def __init__(self, detail: str) -> None:
        self._detail = detail
        self._calls = 0.0
        self._time = 0.0

    def takes_collectives(self, ordinal: int) -> bool:
        if self._detail != "auto":
            return self._detail == "full"
        return ordinal < FIRST_STEPS or ordinal % self._stride() == 0

    def keeps_module_spans(self, ordinal: int) -> bool:
        if self._detail == "full" or ordinal < FIRST_STEPS or ordinal % MODULE_SPANS_EVERY == 0:
            return True
        # On a device, they say how long the step waited for those collectives.
        return self._calls > 0 and self.takes_collectives(ordinal)

    def learn_from(self, window: Window) -> None:
        if window.takes_collectives:
            fade = 1 if window.step is None else MEMORY
            self._calls = self._calls * fade + window.collectives
            self._time = self._time * fade + window.lengths[HOST]

    def _stride(self) -> int:
        over_budget = self._calls * COLLECTIVE_COST_NS / (BUDGET * max(self._time, 1))
        return 1 << min(10, math.ceil(math.log2(max(over_budget, 1))))
