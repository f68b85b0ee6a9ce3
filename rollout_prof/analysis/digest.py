"""What is kept of one log once it is read, so that a large run is never in memory whole."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollout_prof.analysis.breakdown import Breakdown, break_down
from rollout_prof.analysis.memory import MemoryUse, memory_use
from rollout_prof.analysis.recording import Floats, Recording, Windows, select
from rollout_prof.analysis.rollouts import Rollout, find_rollouts
from rollout_prof.analysis.traffic import Traffic, read_traffic
from rollout_prof.store.format import TRAINING_TRACK
from rollout_prof.store.names import Key
from rollout_prof.store.reader import Ints, Log

Mask = NDArray[np.bool_]

MEASURED, WARMUP, UNFINISHED, OUTSIDE = "measured", "warmup", "unfinished", "outside"


@dataclass
class Calls:
    """The calls whose own spans were kept."""

    window: NDArray[np.int32]
    key: NDArray[np.int16]
    seconds: NDArray[np.float32]


@dataclass
class Digest:
    keys: list[Key]
    windows: Windows
    kind: NDArray[Any]  # of each window: measured, warmup, unfinished or outside
    breakdown: Breakdown
    calls: Calls
    offsets: Floats  # by key: how far into a measured step it first runs, else infinity
    rollouts: list[Rollout]
    loose_notes: list[dict[str, Any]]
    memory: MemoryUse | None
    open_phase: Key | None
    traffic: Traffic
    module_times: dict[tuple[str, str], tuple[Ints, Floats]]  # windows and seconds
    microbatching: list[dict[str, Any]]


def digest_log(log: Log, warmup: int) -> Digest:
    recording = Recording(log)
    windows = recording.windows
    kind = np.select(
        [~windows.is_step, ~windows.finished, windows.ordinal < warmup],
        [OUTSIDE, UNFINISHED, WARMUP],
        MEASURED,
    )
    spans = recording.counted_spans
    spans = select(spans, ~recording.is_echo[spans["node"]])
    calls = Calls(
        spans["window"].astype(np.int32),
        recording.key_of_node[spans["node"]].astype(np.int16),
        ((spans["end"] - spans["start"]) / 1e9).astype(np.float32),
    )
    offsets = np.full(len(recording.keys), np.inf)
    measured = (kind == MEASURED)[spans["window"]]
    into_step = spans["start"] - windows.start[spans["clock"], spans["window"]]
    np.minimum.at(offsets, calls.key[measured], into_step[measured].astype(float))
    still_open = [
        node for node, track, _ in log.records["heartbeat"][-1]["open"] if track == TRAINING_TRACK
    ]
    open_keys = [recording.keys[recording.key_of_node[node]] for node in still_open]
    return Digest(
        recording.keys,
        windows,
        kind,
        break_down(recording),
        calls,
        offsets,
        *find_rollouts(recording),
        memory_use(recording),
        max(open_keys, key=len, default=None),
        read_traffic(recording),
        _module_times(recording),
        log.records["microbatching"],
    )


def _module_times(recording: Recording) -> dict[tuple[str, str], tuple[Ints, Floats]]:
    """By module and phase name."""
    nodes: dict[tuple[str, str], list[int]] = {}
    for number, node in enumerate(recording.log.nodes):
        if node.module:
            nodes.setdefault((node.module, node.name), []).append(number)
    totals = recording.log.tables["totals"]
    totals = select(totals, recording.counts(totals))
    rows = {name: np.isin(totals["node"], numbers) for name, numbers in nodes.items()}
    return {name: (totals["window"][at], totals["time"][at] / 1e9) for name, at in rows.items()}
