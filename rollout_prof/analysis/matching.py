"""Matches collectives across ranks, and splits each into waiting and transfer.

A collective ends on all its ranks together. So the rank with the shortest call came last, its
call is all transfer, and the others waited for the difference. That needs no common clock.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollout_prof.analysis.traffic import Traffic
from rollout_prof.store.directory import Process
from rollout_prof.store.reader import Ints

# Among three or more ranks, some may leave these before the last has come.
ROOTED = ("broadcast", "reduce", "gather", "scatter")
SAME_SIZE_ON_ALL = ("all_reduce", "reduce_scatter", "broadcast", "reduce")
CLOCK_SLACK_NS = 2_000_000


class Seat(NamedTuple):
    """One process in one group."""

    process: Process
    traffic: Traffic
    member: int
    calls: Ints


class Pairing:
    """Calls side by side. Arrays are indexed [seat, collective]."""

    def __init__(self, seats: list[Seat], place_of: Callable[[Seat], Ints]) -> None:
        self._seats = seats
        places = [place_of(seat) for seat in seats]
        shared, counts = np.unique(np.concatenate(places), return_counts=True)
        shared = shared[counts == len(seats)]
        self.rows = np.array(
            [
                seat.calls[np.intersect1d(own, shared, True, return_indices=True)[1]]
                for seat, own in zip(seats, places, strict=True)
            ]
        )
        self.on_host = all(seat.traffic.on_host[seat.calls].all() for seat in seats)
        self.one_clock = self.on_host and len({seat.process.host for seat in seats}) == 1
        self.rows = self.rows[:, self._plausible()]

    def __len__(self) -> int:
        return int(self.rows.shape[1])

    def of(self, column: Callable[[Traffic], Any]) -> Any:
        pairs = zip(self._seats, self.rows, strict=True)
        return np.array([column(seat.traffic)[row] for seat, row in pairs])

    def on_one_clock(self, column: Callable[[Traffic], Any]) -> Any:
        origins = np.array([seat.process.started_unix_ns for seat in self._seats])
        return self.of(column) + (origins - origins.min())[:, None]

    def has_op(self, ops: tuple[str, ...]) -> Any:
        return self.of(lambda t: t.of_kind([kind["op"] in ops for kind in t.kinds], bool))[0]

    def _plausible(self) -> Any:
        """Calls of one collective agree in kind, and none ends before another has begun."""
        kinds = self.of(lambda t: t.of_kind([_signature(kind) for kind in t.kinds], np.int64))
        agree = (kinds == kinds[0]).all(axis=0)
        if self.one_clock:
            last_start = self.on_one_clock(lambda t: t.start).max(axis=0)
            first_end = self.on_one_clock(lambda t: t.end).min(axis=0)
            may_leave_early = self.has_op((*ROOTED, "send", "recv"))
            agree &= may_leave_early | ~(first_end + CLOCK_SLACK_NS < last_start)
        return agree


def match_collectives(parties: Sequence[tuple[Process, Traffic]]) -> None:
    """Fills in each party's `transfer`, `wait`, `late_rank` and `match`."""
    groups: defaultdict[tuple[int, str, int], list[Seat]] = defaultdict(list)
    for process, traffic in parties:
        kinds_by_group = defaultdict(list)
        for index, kind in enumerate(traffic.kinds):
            group = kind["group"]
            kinds_by_group[group["name"], group["size"], group["member"]].append(index)
        for (name, size, member), kinds in kinds_by_group.items():
            calls = np.flatnonzero(np.isin(traffic.kind, kinds))
            groups[process.attempt, name, size].append(Seat(process, traffic, member, calls))

    matches = 0
    for (_, _, size), seats in groups.items():
        for together in _worlds(seats, size):
            if sorted(seat.member for seat in together) == list(range(size)):
                matches += _split(together, _pair_up(together), matches)


def _worlds(seats: list[Seat], size: int) -> list[list[Seat]]:
    """Roles may share one group, or each have its own of the same name."""
    if len({seat.member for seat in seats}) == len(seats) <= size:
        return [seats]
    roles = {seat.process.role for seat in seats}
    return [[seat for seat in seats if seat.process.role == role] for role in sorted(roles)]


def _pair_up(seats: list[Seat]) -> Pairing:
    by_count = Pairing(seats, lambda seat: _places(seat.traffic.order[seat.calls]))
    if not by_count.on_host or len(seats) < 3:
        return by_count
    # gloo's count includes sends from before the profile, which only some of the ranks made.
    by_step = Pairing(seats, lambda seat: _places(seat.traffic.window[seat.calls]))
    return max(by_step, by_count, key=len)


def _split(seats: list[Seat], pairing: Pairing, first_number: int) -> int:
    pairing.rows = pairing.rows[:, ~np.isnan(pairing.of(lambda t: t.end)).any(axis=0)]
    lengths = pairing.of(lambda t: t.end - t.begin)
    ranks = np.array([seat.process.rank for seat in seats], float)
    waits, late_ranks = lengths - lengths.min(axis=0), ranks[lengths.argmin(axis=0)]
    uneven = pairing.has_op(ROOTED) & (len(seats) > 2)
    late_ranks[uneven] = np.nan
    if pairing.one_clock:
        arrivals = pairing.on_one_clock(lambda t: t.begin)
        waits = np.where(uneven, np.minimum(arrivals.max(axis=0) - arrivals, lengths), waits)
        late_ranks[uneven] = ranks[arrivals.argmax(axis=0)][uneven]
    for seat, row, length, wait in zip(seats, pairing.rows, lengths, waits, strict=True):
        seat.traffic.transfer[row], seat.traffic.wait[row] = length - wait, wait
        seat.traffic.late_rank[row] = late_ranks
        seat.traffic.match[row] = first_number + np.arange(len(pairing))
    return len(pairing)


def _signature(kind: dict[str, Any]) -> int:
    size = sum(kind["bytes"].values()) if kind["op"] in SAME_SIZE_ON_ALL else 0
    return hash((kind["op"].replace("recv", "send"), size))


def _places(numbers: Ints) -> Ints:
    """Each call's number, told apart from earlier calls with the same one."""
    ordered = np.argsort(numbers, kind="stable")
    repeats = np.empty_like(numbers)
    repeats[ordered] = np.arange(len(numbers)) - np.searchsorted(numbers[ordered], numbers[ordered])
    return (numbers << 20) + repeats
