"""Folds one clock's edges into exact totals for each window, and keeps spans within a budget.

A window is a step, or the stretch between two steps. The host has one ledger and the device
another, which gets the same edges and cuts later.
"""

from __future__ import annotations

import threading
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from rollout_prof.record.tree import Node, Tree
from rollout_prof.store.format import HOST, TRAINING_TRACK, Batch

MAX_SPANS = 100_000  # of one phase in one window

Totals = dict[int, tuple[int, int]]  # calls and time, by node


@dataclass
class Window:
    index: int
    step: int | None = None
    inferred: bool = False
    detailed: bool = True
    takes_collectives: bool = False
    collectives: int = 0
    finished: bool = False
    notes: int = 0
    tokens: dict[str, int] = field(default_factory=dict)
    # By clock, once the window has closed on it: its length, and the time in each node.
    lengths: dict[int, int] = field(default_factory=dict)
    times: dict[int, dict[int, int]] = field(default_factory=dict)


class Outbox:
    """What the next frames will hold. Its lock is never held across I/O."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.essentials = Batch()
        self.detail = Batch()

    def add_record(self, kind: str, record: Any, *, essential: bool = True) -> None:
        with self.lock:
            (self.essentials if essential else self.detail).records[kind].append(record)

    def add_row(self, table: str, *row: int, essential: bool = True) -> None:
        with self.lock:
            (self.essentials if essential else self.detail).tables[table].extend(row)

    def take(self) -> tuple[Batch, Batch]:
        with self.lock:
            taken = self.essentials, self.detail
            self.essentials, self.detail = Batch(), Batch()
        return taken


class Ledger:
    def __init__(self, clock: int, tree: Tree, outbox: Outbox) -> None:
        self._clock = clock
        self._tree = tree
        self._outbox = outbox
        self._window: Window | None = None
        self._window_start = 0
        self._totals: Totals = {}
        self._bookmark: tuple[int, Totals] | None = None
        self._kept: dict[int, int] = {}
        self._counted_until: dict[int, int] = {}
        self.open_since: dict[int, int] = {}
        self.beside: deque[tuple[Node, int, int, int]] = deque()  # node, track, start, end
        self.last_step: Window | None = None

    def bookmark(self, now: int) -> None:
        """Note a place where the window may turn out to have ended."""
        with self._outbox.lock:
            self.fold(now)
            self._bookmark = (now, dict(self._totals))

    def cut(self, window: Window, now: int, *, rewind: bool = False) -> None:
        """Close the current window, now or back at its bookmark, and open `window`."""
        with self._outbox.lock:
            self.fold(now)
            now, totals = self._bookmark if rewind and self._bookmark else (now, self._totals)
            if closed := self._window:
                closed.lengths[self._clock] = now - self._window_start
                closed.times[self._clock] = {node: time for node, (_, time) in totals.items()}
                if closed.finished:
                    self.last_step = closed
                if rewind:
                    self._move_totals_since(totals, closed, window)
            self._window, self._window_start, self._bookmark = window, now, None
            self._totals, self._kept = {}, {}
            self._outbox.add_row("cuts", self._clock, window.index, now)

    def fold(self, now: int) -> None:
        """Account for everything up to `now`, open spans too. The caller holds the lock."""
        for node in self._tree.nodes:
            edges = node.edges if self._clock == HOST else node.device_edges
            if edges or node.number in self.open_since:
                # The training thread may append meanwhile, so take only what is there now.
                taken = edges[:]
                del edges[: len(taken)]
                self._fold_node(node, taken, now)
        by_track: dict[tuple[Node, int], list[int]] = {}
        for _ in range(len(self.beside)):
            node, track, start, end = self.beside.popleft()
            by_track.setdefault((node, track), []).extend((start, end))
        for (node, track), spans in by_track.items():
            self._enter(node, track, spans, 0)

    def _move_totals_since(self, earlier: Totals, source: Window, target: Window) -> None:
        for node, (calls, time) in self._totals.items():
            calls_before, time_before = earlier.get(node, (0, 0))
            calls, time = calls - calls_before, time - time_before
            if calls or time:
                self._outbox.add_row("totals", self._clock, source.index, node, -calls, -time)
                self._outbox.add_row("totals", self._clock, target.index, node, calls, time)

    def _fold_node(self, node: Node, edges: list[int], now: int) -> None:
        number, open_time = node.number, 0
        if number in self.open_since:
            edges.insert(0, self.open_since.pop(number))
            open_time -= self._counted_until.pop(number) - edges[0]
        if len(edges) % 2:
            self.open_since[number] = edges.pop()
            self._counted_until[number] = now
            open_time += now - self.open_since[number]
        self._enter(node, TRAINING_TRACK, edges, open_time)

    def _enter(self, node: Node, track: int, spans: list[int], open_time: int) -> None:
        window, number = self._window, node.number
        if window is None:
            return
        calls = len(spans) // 2
        time = sum(spans[1::2]) - sum(spans[::2]) + open_time
        calls_so_far, time_so_far = self._totals.get(number, (0, 0))
        self._totals[number] = (calls_so_far + calls, time_so_far + time)
        self._outbox.add_row("totals", self._clock, window.index, number, calls, time)
        kept = self._kept.get(number, 0)
        count = min(calls, MAX_SPANS - kept)
        if count and (window.detailed or not node.per_module):
            self._kept[number] = kept + count
            del spans[2 * count :]
            detail = self._outbox.detail
            detail.add_spans(spans)
            detail.tables["runs"].extend((self._clock, window.index, number, track, count))
