"""The phase tree of one role, merged over its ranks and steps."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollout_prof.analysis.digest import OUTSIDE, WARMUP, Digest, Mask
from rollout_prof.analysis.memory import PhaseMemory
from rollout_prof.analysis.role import Role
from rollout_prof.store.names import Key, label_of, path_of

Row = dict[str, Any]

SUMMED = ("calls", "untimed_calls", "time", "self_time", "host_time", "overlapped")


@dataclass
class _Merged:
    sums: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    by_rank: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    call_times: list[np.ndarray] = field(default_factory=list)

    @property
    def timed(self) -> bool:
        return self.sums["time"] > 0 or self.sums["calls"] > self.sums["untimed_calls"]


def phase_rows(role: Role) -> list[Row]:
    """Parents before their children, and siblings in the order in which they run."""
    merged = _merge(role, role.basis)
    steps_by_rank: Counter[int] = Counter()
    for process, digest, chosen in role.windows():
        steps_by_rank[process.rank] += role.divisor(chosen)
        _add_call_times(merged, digest, chosen)
    steps, mean_step = steps_by_rank.total(), role.mean_s()
    warmup = _merge(role, WARMUP)
    warmup_steps = sum(int(chosen.sum()) for _, _, chosen in role.windows(WARMUP))
    memory = memory_by_phase(role)

    rows = []
    for key in _in_tree_order(role, merged):
        phase = merged[key]
        sums, timed = phase.sums, phase.timed
        per_rank = {rank: phase.by_rank[rank] / n for rank, n in steps_by_rank.items() if n}
        call_times = np.concatenate([*phase.call_times, np.empty(0)])
        p50, p95 = np.percentile(call_times, [50, 95]) if len(call_times) else (None, None)
        timed_calls = sums["calls"] - sums["untimed_calls"]
        times = {
            "per_step_s": sums["time"] / steps,
            "self_per_step_s": sums["self_time"] / steps,
            "overlapped_per_step_s": sums["overlapped"] / steps,
            "share": sums["time"] / steps / mean_step if mean_step else None,
            "mean_s": sums["time"] / timed_calls if timed_calls else None,
            "p50_s": p50 and float(p50),
            "p95_s": p95 and float(p95),
            "rank_min_per_step_s": min(per_rank.values()),
            "rank_max_per_step_s": max(per_rank.values()),
            "slowest_rank": max(per_rank, key=per_rank.__getitem__),
        }
        in_warmup = warmup[key].sums["time"] if key in warmup else 0.0
        rows.append(
            {
                **identity(role, key),
                "calls": int(sums["calls"]),
                "calls_per_step": sums["calls"] / steps,
                **(times if timed else dict.fromkeys(times)),
                "host_per_step_s": sums["host_time"] / steps,
                "sampled_calls": len(call_times),
                "warmup_per_step_s": in_warmup / warmup_steps if warmup_steps else None,
                **memory_figures(memory.get(key)),
            }
        )
    return rows


def rows_apart(role: Role, kind: str) -> list[Row]:
    """Phases in windows that the breakdown leaves out: seconds in all, as a mean over ranks."""
    if kind == role.basis:
        return []
    merged = _merge(role, kind)
    ranks = len({process.rank for process, _ in role.members})
    return [
        {
            **identity(role, key),
            "calls": int(merged[key].sums["calls"]),
            "total_s": merged[key].sums["time"] / ranks if merged[key].timed else None,
        }
        for key in _in_tree_order(role, merged)
    ]


def between_steps_s(role: Role) -> float | None:
    """The mean time from one step's end to the next one's start."""
    total, count = 0, 0
    for _, digest, outside in role.windows(OUTSIDE):
        ordinal = digest.windows.ordinal
        total += digest.windows.length[outside & (ordinal >= 0) & (ordinal < ordinal[-1])].sum()
        count += max(int(ordinal[-1]), 0)
    return float(total) / count / 1e9 if count else None


def identity(role: Role, key: Key) -> Row:
    return {
        "role": role.name,
        "path": list(path_of(key)),
        "label": label_of(key),
        "labels": [label for _, label in key],
    }


def memory_by_phase(role: Role) -> dict[Key, PhaseMemory]:
    """The worst rank's, over the whole run: the high-water mark mostly rises in warm-up."""
    worst: dict[Key, PhaseMemory] = {}
    for _, digest in role.members:
        for key, own in (digest.memory.phases if digest.memory else {}).items():
            other = worst.get(key, own)
            higher = own if own.peak >= other.peak else other
            worst[key] = PhaseMemory(higher.peak, higher.peak_exact, max(own.growth, other.growth))
    return worst


def memory_figures(memory: PhaseMemory | None) -> Row:
    return {
        "memory_peak_bytes": memory and memory.peak,
        "memory_peak_exact": memory and memory.peak_exact,
        "memory_growth_bytes": memory and memory.growth,
    }


def _merge(role: Role, kind: str) -> dict[Key, _Merged]:
    merged: defaultdict[Key, _Merged] = defaultdict(_Merged)
    for process, digest, chosen in role.windows(kind):
        rows = digest.breakdown
        inside = chosen[rows.window]
        keys = rows.key[inside]
        sums = {
            name: np.bincount(keys, np.nan_to_num(getattr(rows, name)[inside])) for name in SUMMED
        }
        for index in np.unique(keys):
            phase = merged[digest.keys[index]]
            for name in SUMMED:
                phase.sums[name] += float(sums[name][index])
            phase.by_rank[process.rank] += float(sums["time"][index])
    for key in list(merged):  # a task may outlive the phase that it was started in
        for depth in range(1, len(key)):
            merged.setdefault(key[:depth], _Merged())
    return dict(merged)


def _add_call_times(merged: dict[Key, _Merged], digest: Digest, chosen: Mask) -> None:
    inside = chosen[digest.calls.window]
    keys, seconds = digest.calls.key[inside], digest.calls.seconds[inside]
    order = np.argsort(keys, kind="stable")
    present, starts = np.unique(keys[order], return_index=True)
    for index, times in zip(present, np.split(seconds[order], starts[1:]), strict=False):
        merged[digest.keys[index]].call_times.append(times)


def _in_tree_order(role: Role, merged: dict[Key, _Merged]) -> list[Key]:
    first_run: dict[Key, tuple[float, int]] = {}
    for _, digest in role.members:
        for key, offset in zip(digest.keys, digest.offsets.tolist(), strict=True):
            first_run.setdefault(key, (offset, len(first_run)))
    return sorted(merged, key=lambda key: [first_run[key[: n + 1]] for n in range(len(key))])
