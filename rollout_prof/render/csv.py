"""The phase tree as CSV. An empty cell is a figure that was not measured."""

from __future__ import annotations

import csv
from typing import Any, TextIO

from rollout_prof.analysis.summary import Summary
from rollout_prof.render.text import plain

COLUMNS = (
    *("role", "path", "label", "calls", "calls_per_step"),
    *("per_step_s", "self_per_step_s", "host_per_step_s", "overlapped_per_step_s", "share"),
    *("mean_s", "p50_s", "p95_s", "sampled_calls", "warmup_per_step_s"),
    *("rank_min_per_step_s", "rank_max_per_step_s", "slowest_rank"),
    *("memory_peak_bytes", "memory_peak_exact", "memory_growth_bytes"),
)


def write_csv(summary: Summary, out: TextIO, *, every_phase: bool = True) -> None:
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(COLUMNS)
    for role in summary["roles"]:
        rest = role["unattributed_per_step_s"]
        rows = [row for row in summary["phases"] if row["role"] == role["role"]]
        rows.append(
            {
                "role": role["role"],
                "path": ["unattributed"],
                "per_step_s": rest,
                "self_per_step_s": rest,
                "share": role["unattributed_share"],
            }
        )
        for row in rows:
            cells = {**row, "path": "/".join(row["path"])}
            writer.writerow(_cell(cells.get(name)) for name in COLUMNS)


def _cell(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    # A spreadsheet would run a cell that starts like a formula.
    return ("'" if value.lstrip().startswith(("=", "+", "-", "@")) else "") + plain(value)
