"""CUDA and HIP event timing that never waits for the device.

A mark is an event on a stream, and a callback that gets the event's time once the device has
passed it. Marks are delivered in the order in which they were made.
"""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Callable
from time import perf_counter_ns, sleep
from typing import Any

from rollout_prof.record.faults import Faults
from rollout_prof.record.ledger import Outbox

Deliver = Callable[[int], None]

MAX_PENDING = 8192
POLL_EVERY = 64
# `elapsed_time` is float32 milliseconds: good to 0.1 us over one second, to 8 ms over a day.
RENEW_REFERENCE_NS = 1_000_000_000


def device_in_use() -> Any:
    """The torch module, once the job itself has a context on its current device."""
    torch: Any = sys.modules.get("torch")
    is_initialized = getattr(getattr(torch, "cuda", None), "is_initialized", None)
    if is_initialized is None or not is_initialized():
        return None
    # Asking for a device's name initialises torch.cuda too, but makes no context.
    has_context = getattr(torch._C, "_cuda_hasPrimaryContext", None)
    return torch if has_context is None or has_context(torch.cuda.current_device()) else None


class _Clock:
    """One device's events, and a recent finished one to measure the others from."""

    def __init__(self) -> None:
        self.pool: list[Any] = []
        self.reference: Any = None
        self.reference_time = 0

    def read(self, event: Any, queued_at: int, may_renew: bool) -> int:
        if self.reference is None:
            self.reference, self.reference_time = event, queued_at
            return queued_at
        elapsed: int = round(self.reference.elapsed_time(event) * 1e6)
        time = self.reference_time + elapsed
        if may_renew and elapsed > RENEW_REFERENCE_NS:
            event, self.reference, self.reference_time = self.reference, event, time
        self.pool.append(event)
        return time


class DeviceTimer:
    """Idle until `attach` finds a device, and again after the device has failed us."""

    def __init__(self, outbox: Outbox, faults: Faults) -> None:
        self._outbox = outbox
        self._faults = faults
        self._lock = threading.RLock()  # keeps another thread's capture out of our calls
        self._clocks: dict[object, _Clock] = {}
        self._pending: deque[tuple[Any, Any, int, Deliver]] = deque()
        self._held: list[tuple[Any, Deliver]] = []
        self._captures = 0
        self._unpolled = 0
        self._anchor: tuple[int, int] | None = None
        self._anchor_due = 0
        self.cuda: Any = None
        self.kind = "host"
        self.compute_stream: Any = None
        self.latest = 0

    @property
    def crowded(self) -> bool:
        return len(self._pending) > MAX_PENDING // 2

    def attach(self) -> bool:
        """True at the one call that finds the job's device."""
        if self.kind != "host" or self._captures or (torch := device_in_use()) is None:
            return False
        if torch.cuda.is_current_stream_capturing():
            return False
        self.kind = "hip" if torch.version.hip else "cuda"
        self.cuda = torch.cuda
        self.follow_current_stream()
        return True

    def follow_current_stream(self) -> None:
        if self.cuda and not self.capturing():
            self.compute_stream = self.cuda.current_stream()

    def begin_capture(self) -> None:
        with self._lock:
            self._captures += 1

    def end_capture(self) -> None:
        with self._lock:
            self._captures = max(0, self._captures - 1)

    def capturing(self) -> bool:
        try:
            return bool(self._captures or self.cuda.is_current_stream_capturing())
        except Exception as error:
            self._fail(error)
            return True

    def usable_stream(self) -> Any:
        """The caller's stream, or None where a new span cannot be timed on the device."""
        if not self.cuda or self.capturing():
            return None
        if len(self._pending) >= MAX_PENDING:
            self._faults.warn(
                "backlog", f"the device fell {MAX_PENDING:,} events behind; some were left out"
            )
            return None
        stream = self.cuda.current_stream()
        return stream if stream.device == self.compute_stream.device else None

    def mark(self, stream: Any, deliver: Deliver) -> None:
        """During a graph capture, which any event would break, the mark waits for its end."""
        with self._lock:
            if self.cuda:
                self._held.append((stream, deliver))
                if not self.capturing():
                    self._record_held()

    def read_later(self, tensor: Any, deliver: Callable[[Any], None]) -> None:
        """Hand `deliver` the tensor as a list, without waiting for the work that fills it."""
        if tensor.device.type == "cpu":
            deliver(tensor.tolist())
        elif tensor.device.type == "cuda" and self.cuda and not self.capturing():
            copy = tensor.to("cpu", non_blocking=True)
            self.mark(self.cuda.current_stream(tensor.device), lambda _: deliver(copy.tolist()))

    def poll(self, *, if_due: bool = False) -> None:
        """Deliver the marks that the device has passed."""
        if not self.cuda or (if_due and self._unpolled < POLL_EVERY):
            return
        with self._lock:
            if not self.capturing():
                self._record_held()
                try:
                    self._deliver_finished()
                except Exception as error:
                    self._fail(error)

    def finish(self, deadline_s: float) -> None:
        """The one wait. It polls, so that a hung device cannot hang the job's exit."""
        deadline = perf_counter_ns() + deadline_s * 1e9
        for _ in range(2):  # the second mark meets an idle device, which anchors its clock
            self.mark(self.compute_stream, lambda _: None)
            self.poll()
            while self._pending and not self._captures and perf_counter_ns() < deadline:
                sleep(0.001)
                self.poll()
        if len(self._pending) > 2:
            self._faults.warn("finish", f"the device was still busy {deadline_s:g} s after stop()")
        self._write_anchor()
        self.cuda = None

    def _record_held(self) -> None:
        held, self._held = self._held, []
        try:
            for stream, deliver in held:
                if stream.device not in self._clocks:
                    self._clocks[stream.device] = _Clock()
                pool = self._clocks[stream.device].pool
                event = pool.pop() if pool else self.cuda.Event(enable_timing=True)
                self._pending.append((event, stream, perf_counter_ns(), deliver))
                event.record(stream)
                self._unpolled += 1
            if len(self._pending) > 2 * MAX_PENDING:
                raise RuntimeError("the device does not finish its work")
        except Exception as error:
            self._fail(error)

    def _deliver_finished(self) -> None:
        self._unpolled = 0
        pending = self._pending
        if not pending:
            return
        # A stream runs in order, so one query can vouch for all its earlier events.
        finished_stream = pending[-1][1] if pending[-1][0].query() else None
        while pending:
            event, stream, queued_at, deliver = pending[0]
            if (finished_stream is None or stream != finished_stream) and not event.query():
                return
            pending.popleft()
            on_compute_stream = stream == self.compute_stream
            time = self._clocks[stream.device].read(event, queued_at, on_compute_stream)
            deliver(time)
            if on_compute_stream:
                self.latest = time
                self._keep_anchor(time, queued_at)

    def _keep_anchor(self, time: int, queued_at: int) -> None:
        """Each second, keep the event that waited least: it ties the two clocks best."""
        if self._anchor is None or queued_at - time > self._anchor[1] - self._anchor[0]:
            self._anchor = (time, queued_at)
        if time >= self._anchor_due:
            self._anchor_due = time + RENEW_REFERENCE_NS
            self._write_anchor()

    def _write_anchor(self) -> None:
        if self._anchor:
            self._outbox.add_row("anchors", *self._anchor)
            self._anchor = None

    def _fail(self, error: Exception) -> None:
        self.cuda = None
        self._pending.clear()
        self._faults.report("timing on the device", error)
