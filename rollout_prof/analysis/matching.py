"""Matches collectives across ranks, and splits each into waiting and transfer.

A collective ends on all its ranks together. So the rank with the shortest call came last, its
call is all transfer, and the others waited for the difference. No two clocks are compared.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from rollout_prof.analysis.traffic import Traffic
from rollout_prof.store.directory import Process
from rollout_prof.store.reader import Ints

Party = tuple[Process, Traffic]
Seat = tuple[Process, Traffic, int, Ints]  # with its place in the group, and its calls there

MAX_REPEATS = 1 << 16


def match_collectives(parties: Sequence[Party]) -> None:
    """Fills in each party's `transfer`, `wait`, `late_rank` and `match`."""
    groups: defaultdict[tuple[int, str, int], list[Seat]] = defaultdict(list)
    for process, traffic in parties:
        kinds_by_group = defaultdict(list)
        for index, kind in enumerate(traffic.kinds):
            group = kind["group"]
            kinds_by_group[group["name"], group["size"], group["member"]].append(index)
        for (name, size, member), kinds in kinds_by_group.items():
            calls = np.flatnonzero(np.isin(traffic.kind, kinds))
            groups[process.attempt, name, size].append((process, traffic, member, calls))

    matches = 0
    for (_, _, size), seats in groups.items():
        for together in _worlds(seats, size):
            if sorted(member for _, _, member, _ in together) == list(range(size)):
                matches += _match(together, matches)


def _worlds(seats: list[Seat], size: int) -> list[list[Seat]]:
    """Roles may share one group, or each have its own of the same name."""
    if len({member for _, _, member, _ in seats}) == len(seats) <= size:
        return [seats]
    roles = {process.role for process, *_ in seats}
    return [[seat for seat in seats if seat[0].role == role] for role in sorted(roles)]


def _match(seats: list[Seat], first_number: int) -> int:
    places = [_places(traffic.order[calls]) for _, traffic, _, calls in seats]
    shared, counts = np.unique(np.concatenate(places), return_counts=True)
    shared = shared[counts == len(seats)]
    rows, lengths, ops = [], [], []
    for (_, traffic, _, calls), own in zip(seats, places, strict=True):
        row = calls[np.intersect1d(own, shared, assume_unique=True, return_indices=True)[1]]
        rows.append(row)
        lengths.append((traffic.end - traffic.begin)[row])
        names = [kind["op"].replace("recv", "send") for kind in traffic.kinds]
        ops.append(traffic.of_kind([hash(name) for name in names], np.int64)[row])
    known = ~np.isnan(lengths).any(axis=0) & (np.array(ops) == ops[0]).all(axis=0)
    table = np.array(lengths)[:, known]
    ranks = np.array([process.rank for process, *_ in seats])
    transfer, late_rank = table.min(axis=0), ranks[table.argmin(axis=0)]
    for (_, traffic, _, _), row, length in zip(seats, rows, table, strict=True):
        traffic.transfer[row[known]] = transfer
        traffic.wait[row[known]] = length - transfer
        traffic.late_rank[row[known]] = late_rank
        traffic.match[row[known]] = first_number + np.arange(len(transfer))
    return len(transfer)


def _places(order: Ints) -> Ints:
    """A number repeats when calls are coalesced, or a group is made again under its name."""
    by_order = np.argsort(order, kind="stable")
    repeats = np.empty_like(order)
    repeats[by_order] = np.arange(len(order)) - np.searchsorted(order[by_order], order[by_order])
    return order * MAX_REPEATS + repeats
