"""A Chrome trace, written one process at a time."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from rollout_prof.analysis.tracks import ProcessTracks
from rollout_prof.render.text import plain


def write_trace(processes: Iterable[ProcessTracks], out: TextIO) -> None:
    out.write('{"displayTimeUnit":"ms","traceEvents":[')
    # Perfetto takes a thread whose id equals a process's for that process's main thread.
    ids = itertools.count(1)
    events = (event for process in processes for event in _events(process, ids))
    for position, event in enumerate(events):
        out.write((",\n" if position else "\n") + json.dumps(event, separators=(",", ":")))
    out.write("\n]}\n")


def _events(process: ProcessTracks, ids: Iterator[int]) -> Iterator[dict[str, Any]]:
    pid = next(ids)
    yield _metadata("process_name", pid, name=plain(process.name))
    yield _metadata("process_sort_index", pid, sort_index=pid)
    tids = {track: next(ids) for track in process.slices}
    for track, slices in process.slices.items():
        tid = tids[track]
        yield {**_metadata("thread_name", pid, name=track), "tid": tid}
        yield {**_metadata("thread_sort_index", pid, sort_index=tid), "tid": tid}
        for start, end, name, arguments in slices:
            event = {"ph": "X", "name": plain(name), "pid": pid, "tid": tid}
            event.update(ts=start / 1000, dur=(end - start) / 1000)
            yield {**event, "args": arguments} if arguments else event
    for number, starts, track, time in process.arrows:
        arrow = {"name": "waited for", "cat": "late", "id": number, "pid": pid, "tid": tids[track]}
        yield {**arrow, "ts": time / 1000, **({"ph": "s"} if starts else {"ph": "f", "bp": "e"})}
    for name, points in process.counters.items():
        # Perfetto names a counter by joining the event's name and the argument's.
        group, series = name.split(" ", 1)
        for time, value in points:
            yield {"ph": "C", "name": group, "pid": pid, "ts": time / 1000, "args": {series: value}}


def _metadata(kind: str, pid: int, **arguments: Any) -> dict[str, Any]:
    return {"ph": "M", "name": kind, "pid": pid, "args": arguments}
