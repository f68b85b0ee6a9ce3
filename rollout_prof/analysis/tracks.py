"""A run as tracks of slices and counters, on one clock, ready to be drawn."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rollout_prof.analysis.collective_tracks import (
    ArrowEnd,
    CollectiveTracks,
    Slice,
    collective_tracks,
)
from rollout_prof.analysis.digest import Mask
from rollout_prof.analysis.matching import match_collectives
from rollout_prof.analysis.memory import readings
from rollout_prof.analysis.recording import Recording, select
from rollout_prof.analysis.rollouts import find_rollouts
from rollout_prof.analysis.traffic import Traffic, read_traffic
from rollout_prof.store.directory import Process, read_run
from rollout_prof.store.format import DEVICE, HOST, OVERLAY, TRAINING_TRACK
from rollout_prof.store.names import display_name
from rollout_prof.store.reader import Log, RunError, read_log


@dataclass
class ProcessTracks:
    """Times are nanoseconds since the run began. Within a track, slices nest."""

    name: str
    slices: dict[str, list[Slice]]
    counters: dict[str, list[tuple[int, float]]]
    arrows: list[ArrowEnd]


@dataclass
class StepRange:
    first: int | None = None
    stop: int | None = None

    def choose(self, recording: Recording) -> Mask:
        """The steps in the range, and what lies between them."""
        windows = recording.windows
        if self.first is None and self.stop is None:
            return np.ones(len(windows), bool)
        chosen = windows.is_step.copy()
        if self.first is not None:
            chosen &= windows.number >= self.first
        if self.stop is not None:
            chosen &= windows.number < self.stop
        between = np.maximum.accumulate(chosen) & np.maximum.accumulate(chosen[::-1])[::-1]
        return chosen | (between & ~windows.is_step)


def run_tracks(
    path: str | os.PathLike[str], steps: StepRange, ranks: set[int] | None, run_id: str | None
) -> tuple[Iterator[ProcessTracks], list[str]]:
    """The run is checked at once; each process is then read again when its turn comes."""

    def first_look(log: Log) -> tuple[Traffic, Mask]:
        recording = Recording(log)
        return read_traffic(recording), steps.choose(recording)

    found, warnings = read_run(path, first_look, run_id)
    match_collectives([(process, traffic) for process, (traffic, _) in found])
    present = {process.rank for process, _ in found}
    if missing := sorted((ranks or set()) - present):
        raise RunError(
            f"{path} has no rank {missing[0]}; its ranks go from {min(present)} to {max(present)}"
        )
    chosen = [
        (p, traffic, windows)
        for p, (traffic, windows) in found
        if windows.any() and (ranks is None or p.rank in ranks)
    ]
    if not chosen:
        raise RunError(f"{path} has no step in that range")
    origin = min(process.started_unix_ns for process, _, _ in chosen)
    drawn = zip(chosen, collective_tracks(chosen, origin), strict=True)
    return (_tracks_of(party[0], steps, origin, calls) for party, calls in drawn), warnings


def _tracks_of(
    process: Process, steps: StepRange, origin: int, collectives: CollectiveTracks
) -> ProcessTracks:
    recording = Recording(read_log(process.path))
    chosen, shift = steps.choose(recording), process.started_unix_ns - origin
    slices = {"steps": _step_slices(recording, chosen), **_phase_slices(recording, chosen)}
    counters = {**_memory_counters(recording, chosen), **_running_counter(recording, chosen)}
    return ProcessTracks(
        f"{process.name} ({process.host})",
        {name: _nested(found, shift) for name, found in slices.items() if found}
        | collectives.slices,
        {
            name: [
                (max(0, time + shift), value) for time, value in sorted(points, key=lambda p: p[0])
            ]
            for name, points in counters.items()
            if points
        },
        collectives.arrows,
    )


def _step_slices(recording: Recording, chosen: Mask) -> list[Slice]:
    windows = recording.windows
    steps = np.flatnonzero(chosen & windows.is_step)
    clock = windows.clock[steps]
    starts = recording.aligned(windows.start[clock, steps], clock).tolist()
    ends = recording.aligned(windows.end[clock, steps], clock).tolist()
    slices: list[Slice] = []
    for window, start, end in zip(steps, starts, ends, strict=True):
        note = " (warm-up)" if windows.ordinal[window] == 0 else ""
        note = note if windows.finished[window] else " (unfinished)"
        slices.append((start, end, f"step {windows.number[window]}{note}", {}))
    return slices


def _phase_slices(recording: Recording, chosen: Mask) -> dict[str, list[Slice]]:
    log, spans = recording.log, recording.spans
    spans = select(spans, chosen[spans["window"]] & ~recording.is_echo[spans["node"]])
    attrs = {(n["node"], n["start"] - recording.origin): n["attrs"] for n in log.records["attrs"]}
    names = [display_name(*recording.keys[k][-1]) if k else "" for k in recording.key_of_node]
    modules = [{"module": node.module} if node.module else {} for node in log.nodes]
    rows = [
        (clock, track, node, start, end, attrs.get((node, start), {}) if clock == HOST else {})
        for clock, track, node, start, end in zip(
            *(spans[name].tolist() for name in ("clock", "track", "node")),
            *(recording.aligned(spans[edge], spans["clock"]).tolist() for edge in ("start", "end")),
            strict=True,
        )
    ]
    heartbeat = log.records["heartbeat"][-1]
    for node, track, start in heartbeat["open"] if chosen[-1] else ():
        edges = (start - recording.origin, heartbeat["time"] - recording.origin)
        rows.append((HOST, track, node, *edges, {"unfinished": True}))

    tracks: dict[str, list[Slice]] = {}
    # By node within a track, so that a parent comes before a child with the same edges.
    rows.sort(key=lambda row: (row[1] != TRAINING_TRACK, row[0], row[1], row[2]))
    for clock, track, node, start, end, arguments in rows:
        if clock == DEVICE and start == end:
            continue  # it queued no work, and Perfetto would stack it up as an instant
        name = "device" if clock == DEVICE else "host"
        if log.nodes[node].place == OVERLAY:
            name += ", thrown away"
        elif track != TRAINING_TRACK:
            name += f", side stream {track}" if clock == DEVICE else f", overlapped {track}"
        tracks.setdefault(name, []).append((start, end, names[node], arguments or modules[node]))
    return tracks


def _memory_counters(recording: Recording, chosen: Mask) -> dict[str, list[tuple[int, float]]]:
    rows = readings(recording)
    rows = select(rows, chosen[rows["window"]])

    def points(edge: str, figure: str) -> list[tuple[int, float]]:
        times = (rows[edge] - recording.origin).tolist()
        return list(zip(times, np.round(rows[figure] / 1e6, 3).tolist(), strict=True))

    used = points("start", "before") + points("end", "after")
    if rows["on_device"].any():
        return {"memory allocated (MB)": used, "memory reserved (MB)": points("end", "reserved")}
    return {"memory resident (MB)": used}


def _running_counter(recording: Recording, chosen: Mask) -> dict[str, list[tuple[int, float]]]:
    points: list[tuple[int, float]] = []
    for rollout in find_rollouts(recording)[0]:
        if not chosen[rollout.window] or not rollout.notes:
            continue
        note = rollout.notes[0]
        if note.get("running"):
            points += [(time - recording.origin, count) for time, count in note["running"]]
            continue
        lengths = np.sort(note["responses"])
        points.append((rollout.start, len(lengths)))
        for length in np.unique(lengths[(lengths > 0) & (lengths <= len(rollout.token_times))]):
            left = len(lengths) - np.searchsorted(lengths, length, "right")
            points.append((int(rollout.token_times[length - 1]), int(left)))
        points.append((rollout.end, 0))
    return {"sequences running": points}


def _nested(slices: list[Slice], shift: int) -> list[Slice]:
    """Perfetto drops a slice that outlasts the one it starts in, even by a nanosecond."""
    nested: list[Slice] = []
    open_ends: list[int] = []
    for start, end, name, arguments in sorted(slices, key=lambda one: (one[0], -one[1])):
        start = max(0, start + shift)
        while open_ends and open_ends[-1] <= start:
            open_ends.pop()
        end = max(start, min([end + shift, *open_ends[-1:]]))
        open_ends.append(end)
        nested.append((start, end, name, arguments))
    return nested
