"""What gathering and releasing each sharded module costs."""

from __future__ import annotations

from collections import defaultdict

from rollout_prof.analysis.communication import Communication, Row
from rollout_prof.analysis.role import Role

FIGURES = {"param_gather": "gather_per_step_s", "param_release": "release_per_step_s"}


def module_rows(role: Role, communication: Communication) -> list[Row]:
    """The dearest first."""
    times: defaultdict[str, dict[str, float]] = defaultdict(
        lambda: dict.fromkeys(FIGURES.values(), 0.0)
    )
    steps = sum(role.divisor(chosen) for _, _, chosen in role.windows())
    for _, digest, chosen in role.windows():
        for (module, phase), (windows, seconds) in digest.module_times.items():
            times[module][FIGURES[phase]] += float(seconds[chosen[windows]].sum()) / steps
    gathers: defaultdict[str, float] = defaultdict(float)
    sizes: defaultdict[str, float] = defaultdict(float)
    for _, kind, figures in communication.cells:
        if kind["module"] and kind["op"] == "all_gather":
            calls = figures.get("calls", 0) / communication.steps
            gathers[kind["module"]] += calls
            sizes[kind["module"]] += calls * sum(kind["bytes"].values())
    rows: list[Row] = [
        {
            "role": role.name,
            "module": module,
            **figures,
            "gathers_per_step": gathers[module] if communication.steps else None,
            "bytes_per_step": sizes[module] if communication.steps else None,
        }
        for module, figures in times.items()
    ]
    return sorted(rows, key=lambda row: -sum(row[name] for name in FIGURES.values()))
