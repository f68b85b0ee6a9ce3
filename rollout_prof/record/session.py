"""One process's recording, from start to stop."""

from __future__ import annotations

import operator
import os
import threading
import time
from contextlib import suppress
from time import perf_counter_ns
from typing import Any

from rollout_prof.record.books import Books
from rollout_prof.record.collectives import Collectives
from rollout_prof.record.faults import Faults
from rollout_prof.record.identity import Identity
from rollout_prof.record.ledger import Window
from rollout_prof.record.metrics import step_metrics
from rollout_prof.record.phase import record_to
from rollout_prof.record.timeline import Timeline
from rollout_prof.store.writer import Writer

FRAME_EVERY_S = 0.25
SHORTEST_PAUSE_S = 0.01  # between frames, however short the steps
DEVICE_DEADLINE_S = 10.0
DISK_DEADLINE_S = 5.0


class Session:
    def __init__(self, out: str, identity: Identity, faults: Faults, detail: str) -> None:
        self.faults = faults
        self.detail = detail
        self._identity = identity
        self._described: dict[str, Any] = {}
        self._clock = {"started": perf_counter_ns(), "started_unix_ns": time.time_ns()}
        self.books = Books(faults, detail)
        self.timeline = Timeline(self.books)
        self.collectives = Collectives(self.books, self.timeline)
        self._writer = Writer(os.path.join(out, identity.file_name()), faults.warn)
        self._stopping = threading.Event()
        # Apart from the writer, so that edges are still folded while a write blocks.
        self._collector = threading.Thread(
            target=self._collect, name="rollout-prof-collector", daemon=True
        )
        self._collector.start()
        record_to(self.timeline)

    def begin_step(self, number: int | None) -> Window | None:
        """The step's window, or None inside another step."""
        steps = self.books.steps
        with self.faults.contained("marking a step"), self.timeline.exclusive():
            self._identity.look_for_rank()
            self.books.look_for_device()
            if not steps.in_marked_step:
                self.timeline.claim()
                steps.begin_marked(self._step_number(number))
                return steps.window
        return None

    def end_step(self, window: Window, finished: bool) -> None:
        with self.faults.contained("marking a step"), self.timeline.exclusive():
            if window is self.books.steps.window:
                self.books.steps.end(finished=finished)
                self.timeline.poll()

    def metrics(self) -> dict[str, float]:
        with self.faults.contained("metrics()"):
            self.timeline.poll()
            return step_metrics(self.books)
        return {}

    def stop(self, *, failed: bool) -> None:
        record_to(None)
        with self.faults.contained("stopping"), self.timeline.exclusive():
            self.timeline.close_all()
            self.books.steps.close(failed=failed)
            self.collectives.finish()
            # A job on its way down should not wait long for a device that may be hung.
            self.books.device.finish(DEVICE_DEADLINE_S / 10 if failed else DEVICE_DEADLINE_S)
        self._stopping.set()
        self.books.window_closed.set()
        self._collector.join(DISK_DEADLINE_S)
        with self.faults.contained("stopping"):
            self.books.outbox.add_record("end", {"failed": failed})
            self._write_frame()
            self._writer.close(DISK_DEADLINE_S)
            self.books.memory.close()

    def _step_number(self, number: int | None) -> int | None:
        if number is None:
            return None
        with suppress(TypeError):
            if abs(whole := operator.index(number)) < 1 << 62:
                return whole
        self.faults.warn("step", "step() takes a whole number; steps are numbered in order")
        return None

    def _collect(self) -> None:
        while not self._stopping.is_set():
            self.books.window_closed.clear()
            with self.faults.contained("collecting spans"):
                self._write_frame()
            if not self._stopping.wait(SHORTEST_PAUSE_S):
                self.books.window_closed.wait(FRAME_EVERY_S)

    def _write_frame(self) -> None:
        essentials, detail = self.books.take_batches()
        described = {**self._identity.describe(), **self._clock, "timer": self.books.device.kind}
        if described != self._described:
            self._described = described
            essentials.records["process"].append(described)
        self._writer.put(essentials, detail)
