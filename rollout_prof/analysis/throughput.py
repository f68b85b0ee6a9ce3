"""Tokens and the pace of generation, for the whole job."""

from __future__ import annotations

from typing import Any

import numpy as np

from rollout_prof.analysis.role import Role


def generation_figures(roles: list[Role]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The report's `tokens` and `rollouts`."""
    notes, intervals, first_tokens, gaps, calls = [], [], [], [np.empty(0)], 0
    all_timed = True
    for role in roles:
        for process, digest, chosen in role.windows():
            loose = [note for note in digest.loose_notes if chosen[note["window"]]]
            notes += loose
            rollouts = [
                rollout
                for rollout in digest.rollouts
                if chosen[rollout.window] and not rollout.judges
            ]
            all_timed &= not loose or {n["window"] for n in loose} <= {r.window for r in rollouts}
            for rollout in rollouts:
                calls += 1
                notes += rollout.notes
                origin = process.started_unix_ns
                intervals.append((origin + rollout.start, origin + rollout.end))
                gaps.append(rollout.token_gaps_s)
                if rollout.first_token is not None:
                    first_tokens.append(rollout.first_token / 1e9)

    notes = [note for note in notes if not note.get("apart")]
    lengths = [length for note in notes for length in note["responses"]]
    blocks = [note for note in notes if note.get("response_width") is not None]
    padding = sum(n["response_width"] * len(n["responses"]) - sum(n["responses"]) for n in blocks)
    generating_s = _union_ns(intervals) / 1e9
    has_rate = notes and generating_s and all_timed
    tokens = {
        "prompt": sum(sum(note["prompts"]) for note in notes) if notes else None,
        "generated": sum(lengths) if notes else None,
        "padding": padding if blocks else None,
        "generated_per_s": sum(lengths) / generating_s if has_rate else None,
    }
    rollout_figures = {
        "calls": calls,
        "sequences": len(lengths) if notes else None,
        "first_token_s": distribution(first_tokens),
        "per_token_s": distribution(np.concatenate(gaps)),
        "response_tokens": distribution(lengths),
    }
    return tokens, rollout_figures


def distribution(values: Any) -> dict[str, float] | None:
    if not len(values):
        return None
    p50, p95, most = np.percentile(values, [50, 95, 100]).tolist()
    return {"mean": float(np.mean(values)), "p50": p50, "p95": p95, "max": most}


def _union_ns(intervals: list[tuple[int, int]]) -> int:
    total = covered_until = 0
    for start, end in sorted(intervals):
        total += max(0, end - max(start, covered_until))
        covered_until = max(covered_until, end)
    return total
