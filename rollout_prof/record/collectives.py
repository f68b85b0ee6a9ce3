"""Records collectives, and the stretches in which the step waits for them.

A collective on a device is timed by events alone: the host's clock only says when it was queued.
"""

from __future__ import annotations

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter_ns, sleep
from typing import Any, NamedTuple

from rollout_prof.record.books import Books
from rollout_prof.record.timeline import Timeline
from rollout_prof.store.format import DEVICE, HOST, UNKNOWN

MAX_CALLS = 200_000  # in one window
MAX_OPEN = 4096
MAX_CACHED_KINDS = 10_000
FINISH_DEADLINE_NS = 200_000_000

Contents = Iterable[tuple[Any, int]]  # a type, and bytes of it


class Group(NamedTuple):
    """The same on each member, but for `member`."""

    name: str
    size: int
    member: int


@dataclass(eq=False)
class Call:
    row: tuple[int, ...]  # all of its row but the two times
    start: int = UNKNOWN
    stream: Any = None


class _Hints(threading.local):
    holds: Contents | None = None
    module: str | None = None
    byte_type: str | None = None


class Collectives:
    def __init__(self, books: Books, timeline: Timeline) -> None:
        self._books = books
        self._device = books.device
        self._timeline = timeline
        self._hints = _Hints()
        self._kinds: dict[object, int] = {}
        self._kind_numbers = itertools.count()
        self._open: dict[Call, None] = {}
        self._end_of_backward: Callable[[], None] | None = None

    def announce(self) -> None:
        """From here on, a step without collectives had none."""
        self._books.outbox.add_record("tapped", self._books.steps.window.index)

    def next_holds(self, contents: Contents) -> None:
        """What the caller's next collective really carries, whatever type it travels as."""
        self._hints.holds = contents

    @contextmanager
    def gathering(self, module: str, byte_type: str | None = None) -> Iterator[None]:
        """Collectives in this block carry `module`'s weights. Plain bytes are `byte_type`."""
        hints = self._hints
        before = hints.module, hints.byte_type
        hints.module, hints.byte_type = module, byte_type
        try:
            yield
        finally:
            hints.module, hints.byte_type = before

    def wanted(self) -> bool:
        window = self._books.steps.window
        if window.collectives >= MAX_CALLS and window.takes_collectives:
            window.takes_collectives = False
            message = f"a step with over {MAX_CALLS:,} collectives has none of them reported"
            self._books.faults.warn("collectives", message)
        if not window.takes_collectives:
            self._hints.holds = None
        return window.takes_collectives and not (self._device.cuda and self._device.capturing())

    def begin(
        self, op: str, group: Group, order: int, contents: Contents, on_device: bool, waits: bool
    ) -> Call:
        """`waits` is true where the caller, or its stream, goes no further until the end."""
        books, window = self._books, self._books.steps.window
        kind, node = self._kind(op, group, contents), self._timeline.current().number
        blocking, stream = waits and self._timeline.holds_caller(), None
        with self._timeline.exclusive():
            if on_device:
                books.look_for_device()
                window, stream = books.steps.window, self._device.usable_stream()
                blocking = blocking and stream == self._device.compute_stream
            with books.outbox.lock:
                window.collectives += 1
            queued = perf_counter_ns()
            call = Call(
                (window.index, node, kind, order, DEVICE if on_device else HOST, blocking, queued)
            )
            if len(self._open) >= MAX_OPEN:
                self.end(next(iter(self._open)), UNKNOWN)
            self._open[call] = None
            if not on_device:
                call.start = queued
            elif stream is not None:
                call.stream = stream
                self._device.mark(stream, lambda time: setattr(call, "start", time))
        return call

    def end(self, call: Call, time: int) -> None:
        """From any thread. The first word on a call's end stands."""
        if self._open.pop(call, True) is None:
            self._books.outbox.add_row("collectives", *call.row, call.start, time, essential=False)

    def end_on_stream(self, call: Call, stream: Any) -> None:
        """It ends when `stream` gets here. None: it does not show on any stream that we have."""
        if call.stream is None:
            self.end(call, UNKNOWN)
            return
        with self._timeline.exclusive():
            self._device.mark(
                call.stream if stream is None else stream,
                lambda time: self.end(call, UNKNOWN if stream is None else time),
            )
        self._timeline.poll(if_due=True)

    def begin_stall(self) -> Callable[[], None]:
        """Returns the function that ends it."""
        if not self._books.steps.window.takes_collectives or not self._timeline.holds_caller():
            return lambda: None
        node, add_row = self._timeline.current(), self._books.outbox.add_row
        device_start: list[int] = []
        # A gather's own span on the device already says how long the stream waited.
        stream = None if "param_gather" in node.path else self._device.usable_stream()
        on_device = stream is not None and stream == self._device.compute_stream
        if on_device:
            with self._timeline.exclusive():
                self._device.mark(stream, device_start.append)
        start = perf_counter_ns()

        def on_device_end(time: int) -> None:
            add_row("stalls", DEVICE, node.number, device_start[0], time, essential=False)

        def end() -> None:
            add_row("stalls", HOST, node.number, start, perf_counter_ns(), essential=False)
            if on_device:
                with self._timeline.exclusive():
                    self._device.mark(stream, on_device_end)

        return end

    def backward_computed(self) -> None:
        """What is left of this backward pass is waiting for its gradients' collectives."""
        with self._books.faults.contained("timing the end of a backward pass"):
            self._end_of_backward = self._end_of_backward or self.begin_stall()

    def end_backward(self) -> None:
        end, self._end_of_backward = self._end_of_backward, None
        if end:
            end()

    def finish(self) -> None:
        """A backend's thread may be just about to tell us of an end."""
        deadline = perf_counter_ns() + FINISH_DEADLINE_NS
        while (on_host := [call for call in list(self._open) if call.stream is None]) and (
            perf_counter_ns() < deadline
        ):
            sleep(0.001)
        for call in on_host:
            self.end(call, UNKNOWN)

    def _kind(self, op: str, group: Group, contents: Contents) -> int:
        hints, contents = self._hints, tuple(contents)
        if hints.holds is not None:
            holds, hints.holds = tuple(hints.holds), None
            if sum(size for _, size in holds) == sum(size for _, size in contents):
                contents = holds
        key = (op, group, contents, hints.module, hints.byte_type)
        number = self._kinds.get(key)
        if number is None:
            sizes: Counter[str] = Counter()
            for dtype, size in contents:
                name = str(dtype).removeprefix("torch.")
                sizes[hints.byte_type or name if name in ("int8", "uint8") else name] += size
            record = {"op": op, "bytes": sizes, "module": hints.module, "group": group._asdict()}
            with self._books.outbox.lock:
                if len(self._kinds) >= MAX_CACHED_KINDS:
                    self._kinds.clear()
                number = self._kinds[key] = next(self._kind_numbers)
                self._books.outbox.add_record("collective_kinds", record)
        return number
