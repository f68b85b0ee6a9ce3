"""One log as arrays, with every time in nanoseconds since its process began to record."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from rollout_prof.store.format import CONCURRENT, DEVICE, HOST, TIMELINE
from rollout_prof.store.names import Key, keys_of
from rollout_prof.store.reader import Ints, Log, Table

Floats = NDArray[np.float64]

# Real clocks drift 10 to 100 parts in a million.
MAX_DRIFT = 2e-4


@dataclass
class Windows:
    """Steps and the stretches between them. Arrays by clock are indexed [clock, window]."""

    is_step: NDArray[np.bool_]
    number: Ints
    ordinal: Ints  # among this process's steps, from 0
    finished: NDArray[np.bool_]
    start: Ints
    end: Ints
    clock: Ints  # the device's where it timed both ends, else the host's
    inferred: bool

    def __len__(self) -> int:
        return len(self.is_step)

    @property
    def length(self) -> Ints:
        lengths: Ints = (self.end - self.start)[self.clock, np.arange(len(self))]
        return lengths


class Recording:
    def __init__(self, log: Log) -> None:
        self.log = log
        self.origin: int = log.process["started"]
        node_keys = keys_of(log.nodes)
        # Nodes that users see as one phase share a position in `keys`. Position 0 is the root.
        self.keys: list[Key] = list(dict.fromkeys(node_keys))
        position = {key: index for index, key in enumerate(self.keys)}
        self.key_of_node = np.array([position[key] for key in node_keys])
        self.parent_of_key = np.array([position[key[:-1]] for key in self.keys])
        self.parent_of_node = np.array([node.parent for node in log.nodes])
        self.is_echo = np.array([node.echo for node in log.nodes])
        self.on_timeline = np.array([node.place == TIMELINE for node in log.nodes])
        self.is_concurrent = np.array([node.place == CONCURRENT for node in log.nodes])
        self.windows = self._read_windows()

    def counts(self, table: Table) -> NDArray[np.bool_]:
        """The rows that are on the clock that their figures come from."""
        clock = np.where(
            self.is_concurrent[table["node"]], HOST, self.windows.clock[table["window"]]
        )
        chosen: NDArray[np.bool_] = table["clock"] == clock
        return chosen

    @cached_property
    def spans(self) -> Table:
        runs, edges = self.log.tables["runs"], self.log.tables["spans"]
        if runs["count"].sum() != len(edges["start"]):
            raise ValueError("spans and runs differ in length")
        spans = {name: np.repeat(runs[name], runs["count"]) for name in runs if name != "count"}
        spans.update(start=edges["start"] - self.origin, end=edges["end"] - self.origin)
        return {**spans, "window": self.window_at(spans["window"], spans["clock"], spans["end"])}

    def window_at(self, recorded: Ints, clock: Ints | int, time: Ints) -> Ints:
        """The last inferred step ends in hindsight, before some of what was recorded in it."""
        windows = self.windows
        last_step = recorded == np.flatnonzero(windows.finished).max(initial=-1)
        timed = (clock == HOST) | (windows.clock[recorded] == DEVICE)
        window: Ints = recorded + (last_step & timed & (time > windows.end[clock, recorded]))
        return window

    @cached_property
    def counted_spans(self) -> Table:
        return select(self.spans, self.counts(self.spans))

    def aligned(self, times: Ints, clock: Ints | int) -> Ints:
        """Times of either clock, on the host's.

        No event runs before the host queues it, so each anchor is a floor under the offset
        between the clocks. The offset is the highest floor, each sinking at the worst drift.
        """
        anchors = self.log.tables["anchors"]
        if not len(anchors["device"]):
            return times
        order = np.argsort(anchors["device"])
        at = anchors["device"][order] - self.origin
        floor = (anchors["host"] - anchors["device"])[order]
        from_left = np.maximum.accumulate(floor + MAX_DRIFT * at) - MAX_DRIFT * at
        from_right = np.maximum.accumulate((floor - MAX_DRIFT * at)[::-1])[::-1] + MAX_DRIFT * at
        offset = np.interp(times, at, np.maximum(from_left, from_right))
        return times + np.where(clock == DEVICE, np.rint(offset).astype(np.int64), 0)

    def _read_windows(self) -> Windows:
        records, cuts = self.log.records["windows"], self.log.tables["cuts"]
        count = len(records)
        edge = np.zeros((2, count + 1), np.int64)
        known = np.zeros((2, count + 1), bool)
        edge[cuts["clock"], cuts["window"]] = cuts["time"] - self.origin
        known[cuts["clock"], cuts["window"]] = True
        edge[HOST, count] = self.log.records["heartbeat"][-1]["time"] - self.origin
        on_device = known[DEVICE, :-1] & known[DEVICE, 1:]

        is_step = np.array([record["step"] is not None for record in records])
        inferred = np.array([record["inferred"] for record in records])
        marked = is_step & ~inferred
        finished = np.array([*(record["previous_finished"] for record in records[1:]), False])
        if marked.any():
            is_step = marked  # what looked like a step before the first marked one was set-up
        elif is_step.any():
            # Each update opens the next step, so a job's last update leaves an empty one.
            last = np.flatnonzero(is_step)[-1]
            totals = self.log.tables["totals"]
            in_last = {self.log.nodes[n].name for n in totals["node"][totals["window"] == last]}
            is_step[last] = finished[last] or bool(in_last & {"forward", "backward", "rollout"})
        return Windows(
            is_step=is_step,
            number=np.array([record["step"] or 0 for record in records], np.int64),
            ordinal=np.cumsum(is_step) - 1,
            finished=finished & is_step,
            start=edge[:, :-1],
            end=edge[:, 1:],
            clock=np.where(on_device, DEVICE, HOST),
            inferred=not marked.any(),
        )


def select(table: Table, rows: NDArray[np.bool_] | Ints) -> Table:
    return {name: column[rows] for name, column in table.items()}
