"""A role's collectives, by phase and operation."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollout_prof.analysis.digest import Digest, Mask
from rollout_prof.analysis.phase_tree import identity
from rollout_prof.analysis.role import Role
from rollout_prof.analysis.traffic import payload
from rollout_prof.store.directory import Process
from rollout_prof.store.names import Key

Row = dict[str, Any]


@dataclass
class _Sums:
    figures: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    bytes: Counter[str] = field(default_factory=Counter)
    groups: set[str] = field(default_factory=set)
    wait_caused: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))


class Communication:
    """Figures come from the steps in which every rank of the role recorded its collectives."""

    def __init__(self, role: Role) -> None:
        self.role = role
        lacking = {
            (process.attempt, ordinal)
            for process, digest, chosen in role.windows()
            for ordinal in digest.windows.ordinal[chosen & ~digest.traffic.complete].tolist()
        }
        self.sampled: list[tuple[Process, Digest, Mask]] = []
        for process, digest, chosen in role.windows():
            ordinals = [ordinal for attempt, ordinal in lacking if attempt == process.attempt]
            chosen = chosen & digest.traffic.complete
            chosen &= ~(digest.windows.is_step & np.isin(digest.windows.ordinal, ordinals))
            if chosen.any():
                self.sampled.append((process, digest, chosen))
        self.steps = sum(role.divisor(chosen) for _, _, chosen in self.sampled)
        # Sums for each process, phase and kind of call. Times are in seconds.
        self.cells = list(self._sum_cells())

    def step_numbers(self) -> list[int]:
        steps = [d.windows.number[chosen & d.windows.is_step] for _, d, chosen in self.sampled]
        return sorted({number for numbers in steps for number in numbers.tolist()})

    def _sum_cells(self) -> Iterator[tuple[Key, Row, dict[str, float]]]:
        for _, digest, chosen in self.sampled:
            traffic, width = digest.traffic, len(digest.traffic.kinds)
            timed = ~np.isnan(traffic.transfer)
            exposed, exposed_wait, exposed_transfer = traffic.exposed()
            call = traffic.exposure["call"]
            own_exposed = np.bincount(call, exposed, len(timed))
            by_call = {
                "calls": np.ones(len(timed)),
                "ended": ~np.isnan(traffic.end),
                "timed": timed,
                "transfer": traffic.transfer / 1e9,
                "wait": traffic.wait / 1e9,
                "overlapped": np.clip(traffic.end - traffic.begin - own_exposed, 0, None) / 1e9,
            }
            by_stall = {
                "exposed": exposed / 1e9,
                "exposed_timed": timed[call],
                "exposed_wait": exposed_wait / 1e9,
                "exposed_transfer": exposed_transfer / 1e9,
            }
            for keys, calls, columns in (
                (traffic.key, np.arange(len(timed)), by_call),
                (traffic.exposure["key"], call, by_stall),
            ):
                inside = chosen[traffic.window[calls]]
                cells, index = np.unique(
                    (keys * width + traffic.kind[calls])[inside], return_inverse=True
                )
                sums = {
                    n: np.bincount(index, np.nan_to_num(v[inside] * 1.0))
                    for n, v in columns.items()
                }
                for at, cell in enumerate(cells.tolist()):
                    figures = {name: float(values[at]) for name, values in sums.items()}
                    yield digest.keys[cell // width], traffic.kinds[cell % width], figures

    def rows(self) -> list[Row]:
        """Calls and bytes go to the phase that makes the call, and time to the one that waits."""
        merged: defaultdict[tuple[Key, str], _Sums] = defaultdict(_Sums)
        for key, kind, figures in self.cells:
            sums = merged[key, kind["op"]]
            sums.groups.add(kind["group"]["name"])
            for name, value in figures.items():
                sums.figures[name] += value
            if calls := int(figures.get("calls", 0)):
                sums.bytes.update({dtype: size * calls for dtype, size in kind["bytes"].items()})
                size, bus_size = payload(kind)
                sums.figures["size"] += size * figures["timed"]
                sums.figures["bus_size"] += bus_size * figures["timed"]
        self._add_blame(merged)
        rows = [self._row(key, op, sums) for (key, op), sums in merged.items()]
        return sorted(rows, key=lambda row: -(row["exposed_per_step_s"] or 0))

    def _add_blame(self, merged: dict[tuple[Key, str], _Sums]) -> None:
        for _, digest, chosen in self.sampled:
            traffic, waits = digest.traffic, digest.traffic.exposed()[1]
            call = traffic.exposure["call"]
            blamed = (waits > 0) & ~np.isnan(traffic.late_rank[call])
            for at in np.flatnonzero(chosen[traffic.window[call]] & blamed):
                key, kind = traffic.exposure["key"][at], traffic.kinds[traffic.kind[call[at]]]
                late = int(traffic.late_rank[call[at]])
                merged[digest.keys[key], kind["op"]].wait_caused[late] += waits[at]

    def _row(self, key: Key, op: str, sums: _Sums) -> Row:
        figures, caused = sums.figures, sums.wait_caused

        def per_step(name: str, known: float) -> float | None:
            return figures[name] / self.steps if known else None

        def rate(name: str) -> float | None:
            return (
                figures[name] / figures["transfer"]
                if figures["transfer"] and figures[name]
                else None
            )

        split = figures["timed"] + figures["exposed_timed"]
        late_rank = max(caused, key=caused.__getitem__, default=None)
        return {
            **identity(self.role, key),
            "op": op,
            "groups": sorted(sums.groups),
            "calls": int(figures["calls"]),
            "calls_per_step": figures["calls"] / self.steps,
            "timed_calls": int(figures["timed"]),
            "bytes_by_dtype": dict(sums.bytes.most_common()),
            "bytes_per_step": sums.bytes.total() / self.steps,
            "transfer_per_step_s": per_step("exposed_transfer", split),
            "wait_per_step_s": per_step("exposed_wait", split),
            "exposed_per_step_s": per_step("exposed", figures["ended"] + figures["exposed"]),
            "overlapped_per_step_s": per_step("overlapped", figures["ended"]),
            "late_rank": late_rank,
            "late_rank_share": None
            if late_rank is None
            else caused[late_rank] / sum(caused.values()),
            "algorithm_bytes_per_s": rate("size"),
            "bus_bytes_per_s": rate("bus_size"),
        }
