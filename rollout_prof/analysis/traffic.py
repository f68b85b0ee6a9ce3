"""One process's collectives, and the part of each that held up its step."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollout_prof.analysis.recording import Floats, Recording, select
from rollout_prof.store.format import DEVICE, HOST, UNKNOWN
from rollout_prof.store.reader import Ints, Table

Stall = tuple[int, int, int]  # start, end, key


@dataclass
class Traffic:
    """Arrays have a row for each call, in order of queueing. Unknown times are NaN.

    Times are nanoseconds on the call's own clock, but for `drawn`, which is on the host's.
    """

    kinds: list[dict[str, Any]]
    complete: NDArray[np.bool_]  # by window: all of its calls are here
    window: Ints
    key: Ints
    kind: Ints
    order: Ints
    on_host: NDArray[np.bool_]
    queued: Ints
    start: Floats
    begin: Floats  # when its group had finished the calls before it
    end: Floats
    drawn: Floats  # [start or end, call]
    # The stretches in which a call held up the step, and the key of the phase that waited.
    exposure: Table

    # From matching across ranks:
    transfer: Floats
    wait: Floats
    late_rank: Floats
    match: Ints

    def of_kind(self, values: list[Any], dtype: Any = float) -> Any:
        """One value for each kind, as one for each call."""
        return np.fromiter(values, dtype, len(values))[self.kind]

    def exposed(self) -> tuple[Floats, Floats, Floats]:
        """For each row of `exposure`: all of it, the waiting in it, and the transfer."""
        call, start, end = (self.exposure[name] for name in ("call", "start", "end"))
        transfer: Floats = np.clip(
            end - np.maximum(start, (self.end - self.transfer)[call]), 0, None
        )
        return (end - start).astype(float), end - start - transfer, transfer


def payload(kind: dict[str, Any]) -> tuple[int, float]:
    """The size of a call as nccl-tests counts it, and the same scaled to bus bytes."""
    op, ranks, own = kind["op"], kind["group"]["size"], sum(kind["bytes"].values())
    size = own * ranks if op in ("all_gather", "gather", "scatter") else own
    if op in ("broadcast", "reduce", "send", "recv"):
        return size, size
    return size, size * (2 if op == "all_reduce" else 1) * (ranks - 1) / ranks


def read_traffic(recording: Recording) -> Traffic:
    log = recording.log
    rows, kinds = log.tables["collectives"], log.records["collective_kinds"]
    rows = select(rows, np.argsort(rows["queued"], kind="stable"))
    complete = _complete_windows(recording, rows["window"])
    queued = rows["queued"] - recording.origin
    timed = (rows["start"] != UNKNOWN) & (rows["end"] != UNKNOWN)
    edges = np.array([rows["start"], np.maximum(rows["start"], rows["end"])]) - recording.origin
    start, end = np.where(timed, edges, np.nan)
    groups = np.unique([kind["group"]["name"] for kind in kinds], return_inverse=True)[1]
    keys = recording.key_of_node[rows["node"]]
    return Traffic(
        kinds=kinds,
        complete=complete,
        window=recording.window_at(rows["window"], HOST, queued),
        key=keys,
        kind=rows["kind"],
        order=rows["order"],
        on_host=rows["clock"] == HOST,
        queued=queued,
        start=start,
        begin=_after_earlier_calls(groups[rows["kind"]], start, end),
        end=end,
        drawn=np.where(timed, recording.aligned(edges, rows["clock"]), np.nan),
        exposure=_exposure(recording, rows, keys, edges, timed),
        transfer=np.full(len(keys), np.nan),
        wait=np.full(len(keys), np.nan),
        late_rank=np.full(len(keys), np.nan),
        match=np.full(len(keys), -1),
    )


def _complete_windows(recording: Recording, windows: Ints) -> NDArray[np.bool_]:
    records, count = recording.log.records, len(recording.windows)
    found = np.bincount(windows, minlength=count)
    expected = [record["previous_collectives"] for record in records["windows"][1:]]
    # A window that is still open has no count to check, and shows what there is.
    complete = np.array([*(n == found[i] for i, n in enumerate(expected)), found[-1] > 0])
    complete[: min(records["tapped"], default=count)] = False
    return complete


def _after_earlier_calls(group: Ints, start: Floats, end: Floats) -> Floats:
    """A group runs its calls one after another, and queueing behind them is not transfer."""
    begin = start.copy()
    for one in np.unique(group):
        calls = np.flatnonzero(group == one)
        later, busy_until = calls[1:], np.fmax.accumulate(end[calls])[:-1]
        queued_behind = (busy_until > start[later]) & (busy_until < end[later])
        begin[later[queued_behind]] = busy_until[queued_behind]
    return begin


def _exposure(
    recording: Recording, rows: Table, keys: Ints, edges: Ints, timed: NDArray[np.bool_]
) -> Table:
    found: list[tuple[int, int, int, int]] = []
    starts, ends = edges.tolist()
    for clock in (HOST, DEVICE):
        calls = timed & (rows["clock"] == clock)
        blocking = np.flatnonzero(calls & (rows["blocking"] == 1)).tolist()
        found += [(call, keys[call], starts[call], ends[call]) for call in blocking]
        waiting = np.flatnonzero(calls & (rows["blocking"] == 0)).tolist()
        waiting.sort(key=lambda call: -starts[call])
        taken = [(starts[call], ends[call], -1) for call in blocking]
        running: list[int] = []
        for start, end, key in _disjoint(_stalls(recording, clock), taken) if waiting else ():
            while waiting and starts[waiting[-1]] < end:
                running.append(waiting.pop())
            # Each moment goes to one call: the one that ends first.
            running = sorted((call for call in running if ends[call] > start), key=ends.__getitem__)
            for call in running:
                piece = (max(start, starts[call]), min(end, ends[call]))
                if piece[0] < piece[1]:
                    found.append((call, key, *piece))
                    start = piece[1]
    columns = np.array(found, np.int64).reshape(-1, 4).T
    return dict(zip(("call", "key", "start", "end"), columns, strict=True))


def _stalls(recording: Recording, clock: int) -> list[Stall]:
    rows = recording.log.tables["stalls"]
    rows = select(rows, rows["clock"] == clock)
    sources = [(rows["start"] - recording.origin, rows["end"] - recording.origin, rows["node"])]
    if clock == DEVICE:
        gathers = np.array([node.name == "param_gather" for node in recording.log.nodes])
        spans = recording.spans
        chosen = (gathers & recording.on_timeline)[spans["node"]] & (spans["clock"] == DEVICE)
        sources.append((spans["start"][chosen], spans["end"][chosen], spans["node"][chosen]))
    starts, ends, nodes = map(np.concatenate, zip(*sources, strict=True))
    keys = recording.key_of_node[nodes]
    return list(zip(starts.tolist(), ends.tolist(), keys.tolist(), strict=True))


def _disjoint(stalls: list[Stall], taken: list[Stall]) -> Iterator[Stall]:
    """The stalls in order, less what an earlier one or a blocking call already covers."""
    taken, covered_until = sorted(taken, reverse=True), -(1 << 62)
    for start, end, key in sorted(stalls):
        start = max(start, covered_until)
        while taken and taken[-1][0] < end:
            taken_from, taken_until, _ = taken.pop()
            if start < taken_from:
                yield start, taken_from, key
            start = max(start, taken_until)
        if start < end:
            yield start, end, key
        covered_until = max(start, end)
