"""The processes of one role, and the steps that their figures come from."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from rollout_prof.analysis.digest import MEASURED, OUTSIDE, UNFINISHED, WARMUP, Digest, Mask
from rollout_prof.analysis.frames import Member
from rollout_prof.store.directory import Process


class Role:
    def __init__(self, name: str, members: list[Member]) -> None:
        self.name = name
        self.members = members
        # With no measured step, a report of what there is beats an empty one.
        kinds = (MEASURED, WARMUP, UNFINISHED)
        self.basis = next((kind for kind in kinds if self.step_count(kind)), OUTSIDE)

    def step_count(self, kind: str) -> int:
        """Ranks take the same steps together, so each attempt counts as its longest rank."""
        by_attempt: dict[int, int] = {}
        for process, digest in self.members:
            count = int((digest.kind == kind).sum())
            by_attempt[process.attempt] = max(count, by_attempt.get(process.attempt, 0))
        return sum(by_attempt.values())

    def windows(self, kind: str | None = None) -> Iterator[tuple[Process, Digest, Mask]]:
        for process, digest in self.members:
            yield process, digest, digest.kind == (kind or self.basis)

    def divisor(self, chosen: Mask) -> int:
        """What one process adds to a mean a step. Without steps its whole recording is one."""
        return 1 if self.basis == OUTSIDE else int(chosen.sum())

    def mean_s(self, kind: str | None = None, *, unattributed: bool = False) -> float | None:
        total, count = 0.0, 0
        for _, digest, chosen in self.windows(kind):
            times = digest.breakdown.unattributed if unattributed else digest.windows.length / 1e9
            total += float(times[chosen].sum())
            count += int(chosen.sum()) if kind else self.divisor(chosen)
        return total / count if count else None

    def measured_lengths_s(self) -> np.ndarray:
        chosen = [digest.windows.length[mask] for _, digest, mask in self.windows(MEASURED)]
        return np.concatenate(chosen) / 1e9

    @property
    def trains(self) -> bool:
        names = {key[-1][0] for _, digest in self.members for key in digest.keys if key}
        return bool(names & {"optimizer", "backward"})


def roles_of(members: list[Member]) -> list[Role]:
    """The role that trains comes first."""
    grouped: dict[str, list[Member]] = {}
    for member in members:
        grouped.setdefault(member[0].role, []).append(member)
    roles = [Role(name, of_role) for name, of_role in grouped.items()]
    return sorted(roles, key=lambda role: (not role.trains, role.name != "trainer"))
