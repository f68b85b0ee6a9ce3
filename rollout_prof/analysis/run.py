"""A run, as `rollout_prof.load` returns it."""

from __future__ import annotations

import os
from functools import cached_property, partial
from typing import Any

import pandas as pd

from rollout_prof.analysis import frames
from rollout_prof.analysis.digest import digest_log
from rollout_prof.analysis.matching import match_collectives
from rollout_prof.store.directory import read_run


class Run:
    """docs/python.md lists the columns of each table."""

    def __init__(self, members: list[frames.Member], warnings: list[str]) -> None:
        self._members = members
        self.warnings = warnings
        self.findings: list[dict[str, Any]] = []

    @cached_property
    def steps(self) -> pd.DataFrame:
        return frames.build(self._members, frames.step_columns)

    @cached_property
    def phases(self) -> pd.DataFrame:
        return frames.build(self._members, frames.phase_columns)

    @cached_property
    def rollouts(self) -> pd.DataFrame:
        return frames.build(self._members, frames.rollout_columns)

    @cached_property
    def sequences(self) -> pd.DataFrame:
        return frames.build(self._members, frames.sequence_columns)

    @cached_property
    def collectives(self) -> pd.DataFrame:
        return frames.build(self._members, frames.collective_columns)


def read_members(
    path: str | os.PathLike[str], warmup: int, run_id: str | None
) -> tuple[list[frames.Member], list[str]]:
    if warmup < 0:
        raise ValueError(f"warmup must be 0 or more, not {warmup}")
    members, warnings = read_run(path, partial(digest_log, warmup=warmup), run_id)
    match_collectives([(process, digest.traffic) for process, digest in members])
    return members, warnings


def load_run(path: str | os.PathLike[str], *, warmup: int, run_id: str | None) -> Run:
    return Run(*read_members(path, warmup, run_id))
