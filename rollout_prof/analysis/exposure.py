"""How much of the work in other threads and tasks held up the training thread.

Such work counts only while the training thread is in the phase that the work hangs under and in
none of that phase's children, which is when it waits. Spans that run together share the time.
"""

from __future__ import annotations

import numpy as np

from rollout_prof.analysis.recording import Recording, select
from rollout_prof.store.format import HOST
from rollout_prof.store.reader import Ints, Table


def exposed_time(recording: Recording) -> Table:
    """Rows of window, node, the timeline node that waited, and time."""
    rows: dict[str, list[Ints]] = {name: [] for name in ("window", "node", "waiter", "time")}
    spans = recording.counted_spans
    by_waiter: dict[int, list[int]] = {}
    for node in np.unique(spans["node"][recording.is_concurrent[spans["node"]]]):
        waiter = node
        while not recording.on_timeline[waiter]:
            waiter = recording.parent_of_node[waiter]
        by_waiter.setdefault(int(waiter), []).append(int(node))
    for waiter, nodes in by_waiter.items():
        for node, times in _share_wait(recording, waiter, nodes).items():
            windows = np.flatnonzero(times)
            rows["window"].append(windows)
            rows["node"].append(np.full(len(windows), node))
            rows["waiter"].append(np.full(len(windows), waiter))
            rows["time"].append(times[windows])
    return {name: np.concatenate([*parts, np.empty(0, np.int64)]) for name, parts in rows.items()}


def _share_wait(recording: Recording, waiter: int, nodes: list[int]) -> dict[int, Ints]:
    windows, parents = recording.windows, recording.parent_of_node
    siblings = np.flatnonzero(recording.on_timeline & (parents == waiter))
    siblings = siblings[siblings > 0]
    spans = recording.counted_spans
    spans = select(spans, np.isin(spans["node"], [waiter, *siblings, *nodes]))
    starts = recording.aligned(spans["start"], spans["clock"])
    ends = recording.aligned(spans["end"], spans["clock"])
    own_start = windows.start[windows.clock, np.arange(len(windows))]
    window_starts = np.maximum.accumulate(recording.aligned(own_start, windows.clock))
    grid = np.unique(np.concatenate([starts, ends, window_starts, windows.end[HOST, -1:]]))

    def open_count(among: list[int] | Ints) -> Ints:
        chosen = np.isin(spans["node"], among)
        begun = np.searchsorted(np.sort(starts[chosen]), grid[:-1], "right")
        return begun - np.searchsorted(np.sort(ends[chosen]), grid[:-1], "right")

    def innermost_count(node: int) -> Ints:
        children = [other for other in nodes if parents[other] == node]
        return (open_count([node]) - open_count(children)).clip(0)

    waits = (open_count(siblings) == 0) & (waiter == 0 or open_count([waiter]) > 0)
    sharers = np.maximum(sum(innermost_count(node) for node in nodes), 1)
    share = np.diff(grid) * waits / sharers
    window = np.maximum(np.searchsorted(window_starts, grid[:-1], "right") - 1, 0)
    return {
        node: np.bincount(window, share * innermost_count(node), len(windows)).astype(np.int64)
        for node in nodes
    }
