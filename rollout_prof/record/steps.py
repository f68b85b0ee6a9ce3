"""Decides where steps begin and end: as the user marks them, or from the phases that run."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from rollout_prof.record.ledger import Window
from rollout_prof.record.sampler import Sampler
from rollout_prof.record.tree import Node

GENERATING = frozenset({"switch_to_generate", "rollout"})
LEARNING = frozenset({"forward", "backward", "optimizer"})
STEP_PHASES = GENERATING | LEARNING


@dataclass
class _Progress:
    """What an inferred step has done so far."""

    generated: bool = False
    updates: int = 0
    tail: set[Node] = field(default_factory=set)  # phases since its latest update


class Steps:
    def __init__(
        self,
        cut: Callable[[Window, bool], None],
        may_end_here: Callable[[], None],
        sampler: Sampler,
    ) -> None:
        self._cut = cut
        self._may_end_here = may_end_here
        self._sampler = sampler
        self._lock = threading.RLock()  # a rollout in any thread can begin a step
        self._count = 0
        self._next_number = 0
        self._marked = False
        self._job_generates = False
        self._update_seen = False
        self._now = _Progress()
        self._previous: _Progress | None = None
        self.window = Window(0, takes_collectives=sampler.takes_collectives(0))
        # With an engine to ask, a user's `optimizer` phase may be a call that only accumulates.
        self.engine_reports_updates = False

    @property
    def begun(self) -> bool:
        return self._count > 0

    @property
    def after_update(self) -> bool:
        return self._now.updates > 0

    @property
    def in_marked_step(self) -> bool:
        return self._marked and self.window.step is not None

    def begin_marked(self, number: int | None) -> None:
        with self._lock:
            if not self._marked:
                self._marked, self._count, self._next_number = True, 0, 0
            self._begin(self._next_number if number is None else number, finished=False)

    def end(self, *, finished: bool, rewind: bool = False) -> None:
        with self._lock:
            gap = Window(self.window.index + 1, takes_collectives=self.window.takes_collectives)
            self._move_to(gap, finished, rewind)

    def split_gap(self) -> None:
        """Outside a step, open a window whose start a newly found device can time."""
        if self.window.step is None:
            self.end(finished=False)

    def close(self, *, failed: bool) -> None:
        """The last inferred step has no next one to end it, and clean-up is no part of it."""
        needed = self._previous.updates if failed and self._previous else 1
        finished = self._now.generated and self._now.updates >= max(needed, 1)
        self.end(finished=finished, rewind=finished)
        if finished:
            self.end(finished=False)  # so that the device times the end of what followed, too

    def before(self, name: str, parent: Node) -> None:
        if self._marked or "validation" in parent.path:
            return
        with self._lock:
            next_iteration = name in GENERATING and self.after_update and self._now.generated
            if next_iteration or self.window.step is None:
                self._begin(self._next_number, finished=next_iteration)
            if name == "rollout":
                self._job_generates = self._now.generated = True
                self._now.updates = 0

    def after(self, node: Node) -> None:
        if self._marked or not (self.after_update or node.name == "optimizer"):
            return
        with self._lock:
            if node.name == "optimizer":
                self._after_optimizer(node)
            elif not node.per_module:
                self._now.tail.add(node)
                if self._previous is None or node in self._previous.tail:
                    self._may_end_here()

    def _after_optimizer(self, node: Node) -> None:
        self._update_seen |= node.automatic or not self.engine_reports_updates
        if not self._update_seen or node.parent.name == "optimizer":
            return
        self._update_seen = False
        if self._job_generates:
            self._now.updates += 1
            self._now.tail.clear()
            self._may_end_here()
        else:
            self._begin(self._next_number, finished=True)

    def _begin(self, number: int, *, finished: bool) -> None:
        window = Window(self.window.index + 1, number, inferred=not self._marked)
        window.takes_collectives = self._sampler.takes_collectives(self._count)
        window.detailed = self._sampler.keeps_module_spans(self._count)
        self._count, self._next_number = self._count + 1, number + 1
        self._previous, self._now = self._now if finished else None, _Progress()
        self._move_to(window, finished)

    def _move_to(self, window: Window, finished: bool, rewind: bool = False) -> None:
        closed, self.window = self.window, window
        closed.finished = finished and closed.step is not None
        self._cut(window, rewind)
        self._sampler.learn_from(closed)
