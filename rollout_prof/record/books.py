"""Everything that a recording keeps: the tree, both ledgers, steps, memory and sequences."""

from __future__ import annotations

import threading
from time import perf_counter_ns
from typing import Any

from rollout_prof.record.beside import Beside
from rollout_prof.record.device import DeviceTimer
from rollout_prof.record.faults import Faults
from rollout_prof.record.ledger import Ledger, Outbox, Window
from rollout_prof.record.memory import Memory, Reading
from rollout_prof.record.owner import Owner
from rollout_prof.record.sampler import Sampler
from rollout_prof.record.steps import Steps
from rollout_prof.record.tree import Node, Tree
from rollout_prof.store.format import DEVICE, HOST, Batch


class Books:
    def __init__(self, faults: Faults, detail: str) -> None:
        self.faults = faults
        self.owner = Owner()
        self.tree = Tree(faults)
        self.outbox = Outbox()
        self.device = DeviceTimer(self.outbox, faults)
        self.memory = Memory(self.device)
        self.host = Ledger(HOST, self.tree, self.outbox)
        self.on_device = Ledger(DEVICE, self.tree, self.outbox)
        self.beside = Beside(self.host, self.on_device, self.device)
        self.steps = Steps(self._cut, self._bookmark, Sampler(detail))
        self.window_closed = threading.Event()
        self.peak_memory: int | None = None
        self._window: Window | None = None
        self._nodes_written = 0
        self._warnings_written = 0
        self.device.attach()
        self._cut(self.steps.window, False)

    def look_for_device(self) -> None:
        if self.device.attach():
            self._leave_fast_path()
            self.steps.split_gap()

    def read_memory(self) -> tuple[int, Reading] | None:
        try:
            reading = self.memory.read()
        except Exception as error:
            self.faults.report("reading memory", error)
            return None
        return (perf_counter_ns(), reading) if reading else None

    def enter_memory(self, node: Node, at_start: tuple[int, Reading]) -> None:
        start, before = at_start
        if not (at_end := self.read_memory()) or at_end[1].on_device != before.on_device:
            return
        end, after = at_end
        self.peak_memory = after.peak
        self.outbox.add_row(
            "memory",
            *(self.steps.window.index, node.number, after.on_device, start, end),
            *(before.used, after.used, before.peak, after.peak, after.reserved),
        )

    def take_batches(self) -> tuple[Batch, Batch]:
        """Fold both ledgers up to now, and hand over all that is not yet written."""
        with self.outbox.lock:
            now = perf_counter_ns()
            self.host.fold(now)
            self.on_device.fold(self.device.latest)
            self._leave_fast_path()
            still_open: list[Any] = [[node, 0, at] for node, at in self.host.open_since.items()]
            still_open += [[s.node.number, s.track, s.start] for s in list(self.beside.open)]
            essentials, detail = self.outbox.take()
        essentials.records["heartbeat"].append({"time": now, "open": still_open})
        if nodes := self.tree.infos[self._nodes_written :]:
            essentials.records["nodes"] += [node._asdict() for node in nodes]
            self._nodes_written += len(nodes)
        if warnings := self.faults.messages[self._warnings_written :]:
            essentials.records["warnings"] += warnings
            self._warnings_written += len(warnings)
        return essentials, detail

    def _cut(self, window: Window, rewind: bool) -> None:
        closed, self._window = self._window, window
        if window.step is not None and threading.get_ident() == self.owner.caller[0]:
            self.device.follow_current_stream()
        self.device.mark(
            self.device.compute_stream, lambda time: self.on_device.cut(window, time, rewind=rewind)
        )
        with self.outbox.lock:
            self.host.cut(window, perf_counter_ns(), rewind=rewind)
            record = {
                "step": window.step,
                "inferred": window.inferred,
                "previous_finished": bool(closed and closed.finished),
                "previous_collectives": (
                    closed.collectives if closed and closed.takes_collectives else None
                ),
            }
            self.outbox.add_record("windows", record)
        self._leave_fast_path()
        self.window_closed.set()

    def _bookmark(self) -> None:
        self.device.mark(self.device.compute_stream, self.on_device.bookmark)
        with self.outbox.lock:
            self.host.bookmark(perf_counter_ns())
        self._leave_fast_path()

    def _leave_fast_path(self) -> None:
        """Send each phase's next calls the full way, where memory is read."""
        for node in self.tree.nodes:
            if node.recent_calls:
                node.recent_calls = 0
                node.parent.fast_children.clear()
