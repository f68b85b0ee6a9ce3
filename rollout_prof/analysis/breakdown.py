"""One process's time in each phase of each window. Self times and the rest make the window."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rollout_prof.analysis.exposure import exposed_time
from rollout_prof.analysis.recording import Floats, Recording, select
from rollout_prof.store.format import HOST
from rollout_prof.store.reader import Ints


@dataclass
class Breakdown:
    """A row for each phase that ran in each window. Times are in seconds."""

    window: Ints
    key: Ints
    calls: Ints
    untimed_calls: Ints  # made while the device could not be used
    time: Floats
    self_time: Floats
    host_time: Floats
    overlapped: Floats
    unattributed: Floats  # by window


def break_down(recording: Recording) -> Breakdown:
    totals = recording.log.tables["totals"]
    totals = select(totals, ~recording.is_echo[totals["node"]])
    exposed = exposed_time(recording)
    key_of, width = recording.key_of_node, len(recording.keys)

    def cell(window: Ints, key: Ints) -> Ints:
        return window * width + key

    own = cell(totals["window"], key_of[totals["node"]])
    above = cell(totals["window"], recording.parent_of_key[key_of[totals["node"]]])
    exposed_own = cell(exposed["window"], key_of[exposed["node"]])
    exposed_waiter = cell(exposed["window"], key_of[exposed["waiter"]])
    roots = cell(np.arange(len(recording.windows)), np.zeros(1, np.int64))
    cells = np.unique(np.concatenate([own, above, exposed_own, exposed_waiter, roots]))

    def add_up(at: Ints, values: Ints, where: NDArray[np.bool_] | bool = True) -> Floats:
        return np.bincount(np.searchsorted(cells, at), values * where, len(cells)).astype(float)

    counted, on_host = recording.counts(totals), totals["clock"] == HOST
    on_timeline = counted & recording.on_timeline[totals["node"]]
    time = add_up(own, totals["time"], counted)
    timeline_time = add_up(own, totals["time"], on_timeline)
    timeline_time[np.searchsorted(cells, roots)] = recording.windows.length
    self_time = (
        timeline_time
        - add_up(above, totals["time"], on_timeline)
        - add_up(exposed_waiter, exposed["time"])
        + add_up(exposed_own, exposed["time"])
    )
    self_time = np.maximum(self_time, 0)

    # What a phase's overlapped calls and their children exposed is not overlapped after all.
    overlapped = time - timeline_time
    nodes, windows, times = exposed["node"], exposed["window"], exposed["time"]
    while len(nodes):
        overlapped -= add_up(cell(windows, key_of[nodes]), times, ~recording.is_echo[nodes])
        nodes = recording.parent_of_node[nodes]
        beside = ~recording.on_timeline[nodes]
        nodes, windows, times = nodes[beside], windows[beside], times[beside]

    calls = add_up(own, totals["calls"], on_host).astype(np.int64)
    timed_calls = add_up(own, totals["calls"], counted).astype(np.int64)
    never_timed = (calls > 0) & (timed_calls == 0) & (time == 0)
    time[never_timed] = self_time[never_timed] = np.nan
    host_time = add_up(own, totals["time"], on_host)
    is_root = cells % width == 0
    is_phase = ~is_root & ((calls > 0) | (host_time > 0) | (time > 0) | (self_time > 0))
    return Breakdown(
        window=cells[is_phase] // width,
        key=cells[is_phase] % width,
        calls=calls[is_phase],
        untimed_calls=np.maximum(calls - timed_calls, 0)[is_phase],
        time=time[is_phase] / 1e9,
        self_time=self_time[is_phase] / 1e9,
        host_time=host_time[is_phase] / 1e9,
        overlapped=np.maximum(overlapped, 0)[is_phase] / 1e9,
        unattributed=self_time[is_root] / 1e9,
    )
