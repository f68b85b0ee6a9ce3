"""Composer's search for a microbatch size, over the whole run: most of it is in warm-up."""

from __future__ import annotations

from typing import Any

import numpy as np

from rollout_prof.analysis.digest import Digest
from rollout_prof.analysis.role import Role


def microbatching_figures(role: Role) -> dict[str, Any] | None:
    """Every rank takes the same decisions, so each attempt's first speaks for all."""
    speakers: dict[int, Digest] = {}
    for process, digest in role.members:
        if digest.microbatching:
            speakers.setdefault(process.attempt, digest)
    if not speakers:
        return None
    events, sync_calls, sync_s = [], 0, 0.0
    for digest in speakers.values():
        calls, rows = digest.calls, digest.breakdown
        lost = iter(calls.seconds[np.isin(calls.key, _keys_named(digest, "oom_retry"))].tolist())
        for note in digest.microbatching:
            window = note["window"]
            events.append(
                {
                    "step": int(digest.windows.number[window])
                    if digest.windows.is_step[window]
                    else None,
                    "event": note["event"],
                    "size": note["size"],
                    "lost_s": next(lost, None) if note["event"] == "retry" else None,
                }
            )
        syncs = np.isin(rows.key, _keys_named(digest, "oom_sync"))
        sync_calls += int(rows.calls[syncs].sum())
        sync_s += float(np.nansum(rows.time[syncs]))
    return {"events": events, "sync_calls": sync_calls, "sync_s": sync_s}


def _keys_named(digest: Digest, name: str) -> list[int]:
    return [index for index, key in enumerate(digest.keys) if key and key[-1][0] == name]
