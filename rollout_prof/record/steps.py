"""Decides where steps begin and end: as the user marks them, or from the phases that run."""

from __future__ import annotations

from collections.abc import Callable

from rollout_prof.record.ledger import Window
from rollout_prof.record.tree import Node

GENERATING = frozenset({"switch_to_generate", "rollout"})
LEARNING = frozenset({"forward", "backward", "optimizer"})
STEP_PHASES = GENERATING | LEARNING

# Per-module spans are kept in whole steps, the same ones on every rank.
DETAILED_FIRST_STEPS = 20
DETAILED_EVERY = 100


class Steps:
    def __init__(self, cut: Callable[[Window, bool], None], all_detailed: bool) -> None:
        self._cut = cut
        self._all_detailed = all_detailed
        self._count = 0
        self._next_number = 0
        self._marked = False
        self._job_generates = False
        self._generated = False
        self._updated = False
        self.window = Window(0)
        # With an engine to ask, a user's `optimizer` phase may be a call that only accumulates.
        self.engine_reports_updates = False

    @property
    def begun(self) -> bool:
        return self._count > 0

    def begin_marked(self, number: int | None) -> bool:
        """False inside another marked step, which goes on."""
        if self._marked and self.window.step is not None:
            return False
        if not self._marked:
            self._marked, self._count, self._next_number = True, 0, 0
        self._begin(self._next_number if number is None else number, finished=False)
        return True

    def end(self, *, finished: bool, trim: bool = False) -> None:
        self._move_to(Window(self.window.index + 1), finished, trim)

    def split_gap(self) -> None:
        """Outside a step, open a window whose start a newly found device can time."""
        if self.window.step is None:
            self.end(finished=False)

    def close(self) -> None:
        # An inferred step has no next step to end it, and the job's clean-up is no part of it.
        inferred = self.window.inferred
        self.end(finished=inferred and self._updated, trim=inferred)

    def before(self, name: str, parent: Node) -> None:
        if self._marked or "validation" in parent.path:
            return
        next_iteration = name in GENERATING and self._updated and self._generated
        if next_iteration or self.window.step is None:
            self._begin(self._next_number, finished=next_iteration)
        if name == "rollout":
            self._job_generates = self._generated = True
            self._updated = False

    def after(self, node: Node) -> None:
        if self._marked or node.name != "optimizer":
            return
        if node.automatic or not self.engine_reports_updates:
            self._updated = True
            if not self._job_generates:
                self._begin(self._next_number, finished=True)

    def _begin(self, number: int, *, finished: bool) -> None:
        count = self._count
        detailed = self._all_detailed or count < DETAILED_FIRST_STEPS or not count % DETAILED_EVERY
        self._count, self._next_number = count + 1, number + 1
        self._generated = self._updated = False
        self._move_to(Window(self.window.index + 1, number, not self._marked, detailed), finished)

    def _move_to(self, window: Window, finished: bool, trim: bool = False) -> None:
        self.window.finished = finished and self.window.step is not None
        self.window = window
        self._cut(window, trim)
