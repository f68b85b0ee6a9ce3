"""Collectives as slices, with arrows from the late rank to those that waited for it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollout_prof.analysis.digest import Mask
from rollout_prof.analysis.traffic import Traffic
from rollout_prof.store.directory import Process

Slice = tuple[int, int, str, dict[str, Any]]  # start, end, name, arguments
ArrowEnd = tuple[int, bool, str, int]  # the arrow's number, whether it starts here, track, time

SHORTEST_WAIT_NS = 1_000_000  # that gets an arrow


@dataclass
class CollectiveTracks:
    slices: dict[str, list[Slice]] = field(default_factory=dict)
    arrows: list[ArrowEnd] = field(default_factory=list)


def collective_tracks(
    parties: Sequence[tuple[Process, Traffic, Mask]], origin: int
) -> list[CollectiveTracks]:
    tracks = [CollectiveTracks() for _ in parties]
    late: dict[int, tuple[CollectiveTracks, str, int]] = {}
    waiting: list[tuple[int, CollectiveTracks, str, int, int]] = []
    for (process, traffic, chosen), own in zip(parties, tracks, strict=True):
        shift, lanes = process.started_unix_ns - origin, list[int]()
        calls = np.flatnonzero(chosen[traffic.window])
        starts = np.where(np.isnan(traffic.drawn[0]), traffic.queued, traffic.drawn[0])
        ends = np.fmax(traffic.drawn[1], starts + 1)
        for call in calls[np.argsort(starts[calls], kind="stable")]:
            start, end = (max(0, int(edge[call]) + shift) for edge in (starts, ends))
            track = _free_lane(lanes, start, end)
            own.slices.setdefault(track, []).append((start, end, *_describe(traffic, call)))
            if traffic.late_rank[call] == process.rank:
                arrival = end - int(traffic.transfer[call])
                late[traffic.match[call]] = (own, track, min(max(start, arrival) + 1, end - 1))
            elif traffic.wait[call] >= SHORTEST_WAIT_NS:
                waiting.append((traffic.match[call], own, track, start, end))

    for number, (match, own, track, start, end) in enumerate(waiting, 1):
        if match in late:
            source, source_track, arrival = late[match]
            if max(start, arrival) + 1 < end:  # else the hosts' clocks disagree too much
                source.arrows.append((number, True, source_track, arrival))
                own.arrows.append((number, False, track, max(start, arrival) + 1))
    return tracks


def _free_lane(busy_until: list[int], start: int, end: int) -> str:
    """Calls that overlap cannot share a track."""
    lane = next((n for n, until in enumerate(busy_until) if until <= start), len(busy_until))
    busy_until[lane : lane + 1] = [end]
    return f"collectives +{lane}" if lane else "collectives"


def _describe(traffic: Traffic, call: int) -> tuple[str, dict[str, Any]]:
    kind = traffic.kinds[traffic.kind[call]]
    arguments = {
        "bytes": sum(kind["bytes"].values()),
        "bytes_by_dtype": kind["bytes"],
        "group": kind["group"]["name"],
    }
    if kind["module"]:
        arguments["module"] = kind["module"]
    if np.isnan(traffic.transfer[call]):
        arguments["end" if np.isnan(traffic.end[call]) else "wait_ms"] = "not measured"
    else:
        arguments["wait_ms"] = traffic.wait[call] / 1e6
        arguments["transfer_ms"] = traffic.transfer[call] / 1e6
    if not np.isnan(traffic.late_rank[call]):
        arguments["late_rank"] = int(traffic.late_rank[call])
    mostly = max(kind["bytes"], key=kind["bytes"].get, default="")
    return f"{kind['op']} {mostly}".strip(), arguments
