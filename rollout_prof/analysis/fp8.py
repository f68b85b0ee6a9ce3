"""Whether FP8 all-gather is in effect, and what it gains over bf16."""

from __future__ import annotations

from collections import Counter
from typing import Any

from rollout_prof.analysis.communication import Communication, Row
from rollout_prof.analysis.traffic import payload
from rollout_prof.store.names import path_of


def fp8_figures(communication: Communication, phases: list[Row]) -> dict[str, Any] | None:
    """Times and `*per_step` bytes are for one rank. None where nothing was gathered."""
    by_dtype: Counter[str] = Counter()
    saved_on_bus = bus_bytes = transfer_s = amax_wait_s = amax_calls = 0.0
    for key, kind, figures in communication.cells:
        if "fp8_amax" in path_of(key):
            amax_calls += figures.get("calls", 0)
            amax_wait_s += figures.get("wait", 0)
        if kind["op"] != "all_gather" or "calls" not in figures:
            continue
        by_dtype.update({name: n * int(figures["calls"]) for name, n in kind["bytes"].items()})
        if fp8 := _fp8_bytes(kind["bytes"]):
            # In bf16 each would be two bytes, and each byte goes to every other rank.
            saved_on_bus += fp8 * (kind["group"]["size"] - 1) * figures["calls"]
            bus_bytes += payload(kind)[1] * figures["timed"]
            transfer_s += figures["transfer"]
    if not by_dtype.total():
        return None

    steps, fp8_bytes = communication.steps, _fp8_bytes(by_dtype)
    amax_s, cast_s = (_time_in(phases, name) for name in ("fp8_amax", "fp8_cast"))
    if amax_s is not None:
        # A late rank would be waited for at the next gather anyway.
        amax_s = max(0.0, amax_s - amax_wait_s / steps)
    cost_s = None if cast_s is None else cast_s + (amax_s or 0)
    bandwidth = bus_bytes / transfer_s if transfer_s and bus_bytes else None
    saved_s = saved_on_bus / steps / bandwidth if bandwidth else None
    return {
        "gathered_bytes_by_dtype": dict(by_dtype.most_common()),
        "fp8_share": fp8_bytes / by_dtype.total(),
        "saved_bytes": fp8_bytes,
        "saved_bytes_per_step": fp8_bytes / steps,
        "amax_per_step_s": amax_s,
        "amax_collectives_per_step": amax_calls / steps,
        "cast_per_step_s": cast_s,
        "bus_bytes_per_s": bandwidth,
        "transfer_saved_per_step_s": saved_s,
        "net_gain_per_step_s": None if saved_s is None or cost_s is None else saved_s - cost_s,
        "break_even_bus_bytes_per_s": saved_on_bus / steps / cost_s
        if cost_s and saved_on_bus
        else None,
    }


def _fp8_bytes(by_dtype: dict[str, int]) -> int:
    return sum(size for name, size in by_dtype.items() if name.startswith("float8_"))


def _time_in(phases: list[Row], name: str) -> float | None:
    times = [row["per_step_s"] for row in phases if row["path"][-1] == name]
    return sum(times) if times and None not in times else None
