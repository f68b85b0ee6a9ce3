"""The report, as the dictionary that `--format json` prints and the other formats draw from."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from rollout_prof.analysis import phase_tree
from rollout_prof.analysis.communication import Communication, Row
from rollout_prof.analysis.digest import MEASURED, OUTSIDE, UNFINISHED, WARMUP
from rollout_prof.analysis.fp8 import fp8_figures
from rollout_prof.analysis.frames import Member
from rollout_prof.analysis.microbatching import microbatching_figures
from rollout_prof.analysis.modules import module_rows
from rollout_prof.analysis.role import Role, roles_of
from rollout_prof.analysis.run import read_members
from rollout_prof.analysis.throughput import distribution, generation_figures
from rollout_prof.store.format import HOST
from rollout_prof.store.names import display_path, path_of

SCHEMA = 1
Summary = dict[str, Any]

NO_MEASURED_STEP = {
    WARMUP: "only warm-up steps finished, so the figures are warm-up's",
    UNFINISHED: "no step finished, so the figures are those of the unfinished step",
    OUTSIDE: "no steps were marked or inferred, so the whole recording counts as one step",
}


def summarise(
    path: str | os.PathLike[str], *, warmup: int = 1, run_id: str | None = None
) -> Summary:
    members, warnings = read_members(path, warmup, run_id)
    roles = roles_of(members)
    phases = {role: phase_tree.phase_rows(role) for role in roles}
    traffic = {role: Communication(role) for role in roles}
    role_figures = [_role_figures(role, phases[role], traffic[role]) for role in roles]
    collectives = [row for role in roles for row in traffic[role].rows()]
    tokens, rollouts = generation_figures(roles)
    return {
        "schema": SCHEMA,
        "steps": role_figures[0]["steps"],
        "unattributed_per_step_s": role_figures[0]["unattributed_per_step_s"],
        "roles": role_figures,
        "processes": [_process_figures(member) for member in members],
        "phases": [row for role in roles for row in phases[role]],
        "outside_steps": [row for role in roles for row in phase_tree.rows_apart(role, OUTSIDE)],
        "tokens": tokens,
        "rollouts": rollouts,
        "memory": role_figures[0]["memory"],
        "collectives": collectives if any(traffic[role].steps for role in roles) else None,
        "modules": [row for role in roles for row in module_rows(role, traffic[role])],
        "fp8": role_figures[0]["fp8"],
        "microbatching": role_figures[0]["microbatching"],
        "device": {"busy_s": None, "span_s": None},
        "findings": [],
        "warnings": [*warnings, *(text for role in roles for text in _caveats(role))],
    }


def _role_figures(role: Role, phases: list[Row], communication: Communication) -> dict[str, Any]:
    lengths = distribution(role.measured_lengths_s()) or {}
    mean_s, unattributed_s = role.mean_s(), role.mean_s(unattributed=True)
    return {
        "role": role.name,
        "ranks": len({process.rank for process, _ in role.members}),
        "attempts": len({process.attempt for process, _ in role.members}),
        "steps": {
            "measured": role.step_count(MEASURED),
            "warmup": role.step_count(WARMUP),
            "unfinished": role.step_count(UNFINISHED),
            "mean_s": role.mean_s(MEASURED),
            "p50_s": lengths.get("p50"),
            "p95_s": lengths.get("p95"),
            "warmup_mean_s": role.mean_s(WARMUP),
            "between_s": phase_tree.between_steps_s(role),
            "inferred": all(digest.windows.inferred for _, digest in role.members),
            "basis": role.basis,
            "basis_mean_s": mean_s,
        },
        "unattributed_per_step_s": unattributed_s,
        "unattributed_share": (unattributed_s or 0) / mean_s if mean_s else None,
        "memory": _memory_figures(role),
        "collective_steps": communication.step_numbers() if communication.steps else None,
        "fp8": fp8_figures(communication, phases),
        "microbatching": microbatching_figures(role),
    }


def _memory_figures(role: Role) -> dict[str, Any] | None:
    measured = [
        (digest.memory, process, digest) for process, digest in role.members if digest.memory
    ]
    if not measured:
        return None
    use, process, digest = max(measured, key=lambda entry: (entry[0].on_device, entry[0].peak))
    in_step = use.peak_window is not None and digest.windows.is_step[use.peak_window]
    where = phase_tree.identity(role, use.peak_phase) if use.peak_phase else {}
    return {
        "kind": "allocated" if use.on_device else "resident",
        "peak_bytes": use.peak,
        "reserved_bytes": use.reserved,
        "rank": process.rank,
        "step": int(digest.windows.number[use.peak_window]) if in_step else None,
        **{name: where.get(name) for name in ("path", "label", "labels")},
    }


def _process_figures(member: Member) -> dict[str, Any]:
    process, digest = member
    names = ("role", "rank", "attempt", "host", "pid", "timer", "state", "run_id", "versions")
    return {
        **{name: getattr(process, name) for name in names},
        "open": digest.open_phase and list(path_of(digest.open_phase)),
    }


def _caveats(role: Role) -> Iterator[str]:
    if role.basis != MEASURED:
        yield f"{role.name}: {NO_MEASURED_STEP[role.basis]}"
    unfinished = [member for member in role.members if member[0].state != "finished"]
    for process, digest in unfinished[:3]:
        windows = digest.windows
        in_step = f" in step {windows.number[-1]}" if windows.is_step[-1] else ""
        in_phase = f", in {display_path(digest.open_phase)}" if digest.open_phase else ""
        state = {"running": "is running", "dead": "died"}.get(process.state, "was last heard from")
        yield f"{process.name} {state}{in_step}{in_phase}"
    if len(unfinished) > 3:
        yield f"{len(unfinished) - 3} more {role.name} processes have not finished"

    on_host = untimed = 0
    for process, digest, chosen in role.windows():
        if process.timer != "host" and role.basis != OUTSIDE:
            on_host += int((digest.windows.clock[chosen] == HOST).sum())
        untimed += int(digest.breakdown.untimed_calls[chosen[digest.breakdown.window]].sum())
    if on_host:
        yield (
            f"{role.name}: the device's times are missing for {on_host} of the ranks' steps. "
            "They use the host's clock, which says when work was queued, not when it ran."
        )
    if untimed:
        yield (
            f"{role.name}: {untimed:,} calls are not measured on the device, as in a graph "
            "capture. Their time counts toward the phase round them."
        )
