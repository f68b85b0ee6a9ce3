"""One process's memory, by phase."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from rollout_prof.analysis.recording import Recording, select
from rollout_prof.store.names import Key
from rollout_prof.store.reader import Table


@dataclass
class PhaseMemory:
    peak: int
    peak_exact: bool
    growth: int  # the most that one call left in use


@dataclass
class MemoryUse:
    on_device: bool
    peak: int
    peak_phase: Key | None  # None where the mark was set outside any phase
    peak_window: int | None
    reserved: int | None
    phases: dict[Key, PhaseMemory]


def readings(recording: Recording) -> Table:
    """A process that finds its device late has a few readings of resident size first."""
    rows = recording.log.tables["memory"]
    return select(rows, rows["on_device"] == rows["on_device"].max(initial=0))


def memory_use(recording: Recording) -> MemoryUse | None:
    rows = readings(recording)
    if not len(rows["node"]):
        return None
    rose = rows["peak_after"] > rows["peak_before"]
    # A mark that moved either way was set inside the span: a fall means that the job reset it.
    moved = rows["peak_after"] != rows["peak_before"]
    peaks = np.maximum.reduce([rows["before"], rows["after"], rows["peak_after"] * moved])
    keys = recording.key_of_node[rows["node"]]
    phases: dict[Key, PhaseMemory] = {}
    for index in np.unique(keys):
        own = keys == index
        peak = peaks[own].max()
        phases[recording.keys[index]] = PhaseMemory(
            int(peak),
            bool(rose[own & (peaks == peak)].any()),
            int((rows["after"] - rows["before"])[own].max()),
        )
    for key in sorted(phases, key=len, reverse=True):
        parent = phases.get(key[:-1])
        if parent and parent.peak < phases[key].peak:
            parent.peak, parent.peak_exact = phases[key].peak, False

    highest = int(max(rows["peak_after"].max(), rows["peak_before"].max()))
    # Rows come in order of ending, so the first is the innermost.
    setter = next(iter(np.flatnonzero(moved & (rows["peak_after"] == highest))), None)
    on_device = bool(rows["on_device"][0])
    return MemoryUse(
        on_device=on_device,
        peak=highest,
        peak_phase=None if setter is None else recording.keys[keys[setter]],
        peak_window=None if setter is None else int(rows["window"][setter]),
        reserved=int(rows["reserved"].max()) if on_device else None,
        phases=phases,
    )
