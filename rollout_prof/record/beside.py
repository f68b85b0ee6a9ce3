"""Spans that run beside the training thread's timeline: threads, asyncio tasks, side streams."""

from __future__ import annotations

import heapq
import itertools
import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from time import perf_counter_ns
from typing import Any

from rollout_prof.record.device import DeviceTimer
from rollout_prof.record.ledger import Ledger
from rollout_prof.record.phase import Phase
from rollout_prof.record.tree import Node

Caller = tuple[int, object]  # a thread, and the asyncio task on it if there is one

GC_TRACK, OVERLAY_TRACK = 1, 2


@dataclass(eq=False)
class Span:
    phase: Phase
    node: Node
    caller: Caller
    outer: Span | None
    track: int
    owns_track: bool
    stream: Any
    start: int = 0
    device_start: int = 0


class Beside:
    def __init__(self, host: Ledger, on_device: Ledger, device: DeviceTimer) -> None:
        self._host = host
        self._on_device = on_device
        self._device = device
        self._innermost: ContextVar[Span | None] = ContextVar("rollout_prof_span", default=None)
        self._lock = threading.RLock()
        self._free_tracks: list[int] = []
        self._new_tracks = itertools.count(OVERLAY_TRACK + 1)
        self._stream_tracks: dict[object, int] = {}
        self.open: dict[Span, None] = {}

    def innermost(self) -> Span | None:
        """The caller's innermost span, or the one that its task was created in."""
        return self._innermost.get()

    def own(self, caller: Caller) -> Span | None:
        span = self._innermost.get()
        return span if span in self.open and span.caller == caller else None

    def enter(self, phase: Phase, node: Node, caller: Caller, stream: Any) -> int:
        around = self.own(caller)
        track = around.track if around else self._take_track()
        span = Span(phase, node, caller, self._innermost.get(), track, not around, stream)
        self._innermost.set(span)
        if stream is not None:
            self._device.mark(stream, lambda time: setattr(span, "device_start", time))
        span.start = perf_counter_ns()
        self.open[span] = None
        return span.start

    def exit_own(self, phase: Phase, caller: Caller) -> bool:
        inner: list[Span] = []
        span = self._innermost.get()
        while span and span.caller == caller:
            inner.append(span)
            if span.phase is phase and span in self.open:
                self._innermost.set(span.outer)
                for each in inner:
                    self._close(each)
                return True
            span = span.outer
        return False

    def exit_any(self, phase: Phase) -> bool:
        """For a span that one thread or task opens and another closes."""
        span = next((span for span in list(self.open) if span.phase is phase), None)
        if span:
            self._close(span)
        return span is not None

    def begin_overlay(self) -> Callable[[Node], None]:
        """Returns a function that makes a span of the time since now, should it deserve one."""
        start, device_start = perf_counter_ns(), list[int]()
        self._device.mark(self._device.compute_stream, device_start.append)

        def name_it(node: Node) -> None:
            def on_device(end: int) -> None:
                self._on_device.beside.extend((node, OVERLAY_TRACK, at, end) for at in device_start)

            self._host.beside.append((node, OVERLAY_TRACK, start, perf_counter_ns()))
            self._device.mark(self._device.compute_stream, on_device)

        return name_it

    def close_all(self) -> None:
        for span in reversed(list(self.open)):
            self._close(span)

    def _close(self, span: Span) -> None:
        end = perf_counter_ns()
        with self._lock:
            if span not in self.open:
                return
            del self.open[span]
            if span.owns_track:
                heapq.heappush(self._free_tracks, span.track)
        self._host.beside.append((span.node, span.track, span.start, end))
        if span.stream is not None:
            track = self._stream_tracks.setdefault(
                span.stream, OVERLAY_TRACK + 1 + len(self._stream_tracks)
            )
            finished = self._on_device.beside
            self._device.mark(
                span.stream,
                lambda time: finished.append((span.node, track, span.device_start, time)),
            )

    def _take_track(self) -> int:
        with self._lock:
            return heapq.heappop(self._free_tracks) if self._free_tracks else next(self._new_tracks)
