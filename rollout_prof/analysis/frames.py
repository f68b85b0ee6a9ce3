"""The DataFrames of a run. docs/python.md lists their columns."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd

from rollout_prof.analysis.digest import WARMUP, Digest
from rollout_prof.analysis.rollouts import STAGES, Rollout
from rollout_prof.analysis.traffic import payload
from rollout_prof.store.directory import Process
from rollout_prof.store.format import DEVICE, HOST
from rollout_prof.store.names import label_of, path_of
from rollout_prof.store.reader import Ints

Member = tuple[Process, Digest]
Columns = dict[str, Any]

ROLLOUT_COLUMNS = (
    *("label", "start_s", "time_s", "first_token_s", "per_token_p50_s", "per_token_p95_s"),
    *(f"{stage}_s" for stage in STAGES),
    *("generation_s", "generation_overhead_s", "prefill_calls", "decode_calls", "graph_captures"),
    *("prompts", "sequences", "prompt_width", "response_width", "slots", "peak_running"),
    *("prompt_tokens", "generated_tokens", "padding_tokens", "generated_per_s"),
)


def build(
    members: Iterable[Member], columns_of: Callable[[Process, Digest], Columns]
) -> pd.DataFrame:
    parts = [columns_of(*member) for member in members]
    frame = pd.DataFrame({name: np.concatenate([p[name] for p in parts]) for name in parts[0]})
    return frame.astype(
        {name: "Int64" for name in ("step", "rollout", "late_rank") if name in frame}
    )


def step_columns(process: Process, digest: Digest) -> Columns:
    windows = digest.windows
    steps = np.flatnonzero(windows.is_step)
    return {
        **_where(process, digest, steps),
        "start_s": windows.start[HOST, steps] / 1e9,
        "time_s": windows.length[steps] / 1e9,
        "host_s": (windows.end - windows.start)[HOST, steps] / 1e9,
        "unattributed_s": digest.breakdown.unattributed[steps],
        "timer": np.where(windows.clock[steps] == DEVICE, process.timer, "host"),
    }


def phase_columns(process: Process, digest: Digest) -> Columns:
    rows = digest.breakdown
    paths = [path_of(key) for key in digest.keys]
    return {
        **_where(process, digest, rows.window),
        "path": _objects(paths)[rows.key],
        "name": _objects([path[-1] if path else "" for path in paths])[rows.key],
        "label": _objects([label_of(key) for key in digest.keys])[rows.key],
        "calls": rows.calls,
        "time_s": rows.time,
        "self_s": rows.self_time,
        "host_s": rows.host_time,
        "overlapped_s": rows.overlapped,
    }


def rollout_columns(process: Process, digest: Digest) -> Columns:
    rows = [_rollout_row(digest, rollout) for rollout in digest.rollouts]
    return {
        **_where(process, digest, np.array([r.window for r in digest.rollouts], np.int64)),
        "rollout": np.arange(len(rows)),
        "path": _objects([path_of(digest.keys[rollout.key]) for rollout in digest.rollouts]),
        "label": _objects([row["label"] for row in rows]),
        **{
            name: np.array([row.get(name) for row in rows], float)
            for name in ROLLOUT_COLUMNS
            if name != "label"
        },
    }


def sequence_columns(process: Process, digest: Digest) -> Columns:
    notes: list[tuple[float, dict[str, Any]]] = [
        (index, note) for index, rollout in enumerate(digest.rollouts) for note in rollout.notes
    ]
    notes += [(np.nan, note) for note in digest.loose_notes]
    notes = [(index, note) for index, note in notes if not note.get("apart")]
    sizes = np.array([len(note["responses"]) for _, note in notes], np.int64)

    def each(values: list[Any], dtype: type) -> Any:
        return np.repeat(np.array(values, dtype), sizes)

    responses = np.array([n for _, note in notes for n in note["responses"]], np.int64)
    return {
        **_where(process, digest, each([note["window"] for _, note in notes], np.int64)),
        "rollout": each([index for index, _ in notes], float),
        "prompt_tokens": np.array([n for _, note in notes for n in note["prompts"]], np.int64),
        "generated_tokens": responses,
        "padding_tokens": each([note.get("response_width") for _, note in notes], float)
        - responses,
    }


def collective_columns(process: Process, digest: Digest) -> Columns:
    traffic, kinds = digest.traffic, digest.traffic.kinds
    exposed = np.bincount(traffic.exposure["call"], traffic.exposed()[0], len(traffic.kind))
    transfer_s = np.where(traffic.transfer > 0, traffic.transfer, np.nan) / 1e9
    columns = {
        **_where(process, digest, traffic.window),
        "path": _objects([path_of(key) for key in digest.keys])[traffic.key],
        "label": _objects([label_of(key) for key in digest.keys])[traffic.key],
        "module": traffic.of_kind([kind["module"] for kind in kinds], object),
        "op": traffic.of_kind([kind["op"] for kind in kinds], object),
        "group": traffic.of_kind([kind["group"]["name"] for kind in kinds], object),
        "group_size": traffic.of_kind([kind["group"]["size"] for kind in kinds], np.int64),
        "order": traffic.order,
        "bytes": traffic.of_kind([sum(kind["bytes"].values()) for kind in kinds], np.int64),
        "bytes_by_dtype": traffic.of_kind([kind["bytes"] for kind in kinds], object),
        "start_s": traffic.drawn[0] / 1e9,
        "time_s": (traffic.end - traffic.start) / 1e9,
        "wait_s": traffic.wait / 1e9,
        "transfer_s": traffic.transfer / 1e9,
        "exposed_s": np.where(np.isnan(traffic.end), np.nan, exposed / 1e9),
        "late_rank": traffic.late_rank,
        "algorithm_bytes_per_s": traffic.of_kind([payload(kind)[0] for kind in kinds]) / transfer_s,
        "bus_bytes_per_s": traffic.of_kind([payload(kind)[1] for kind in kinds]) / transfer_s,
    }
    return {name: column[traffic.complete[traffic.window]] for name, column in columns.items()}


def _where(process: Process, digest: Digest, windows: Ints) -> Columns:
    count = len(windows)
    return {
        "role": np.full(count, process.role, object),
        "attempt": np.full(count, process.attempt),
        "rank": np.full(count, process.rank),
        "step": np.where(digest.windows.is_step, digest.windows.number, np.nan)[windows],
        "kind": digest.kind[windows],
        "warmup": digest.kind[windows] == WARMUP,
    }


def _rollout_row(digest: Digest, rollout: Rollout) -> dict[str, Any]:
    row: dict[str, Any] = {
        "label": label_of(digest.keys[rollout.key]),
        "start_s": rollout.start / 1e9,
        "time_s": rollout.duration / 1e9,
        **{f"{stage}_s": time / 1e9 for stage, time in rollout.stage_times.items()},
    }
    if rollout.first_token is not None:
        row["first_token_s"] = rollout.first_token / 1e9
    if len(gaps := rollout.token_gaps_s):
        row["per_token_p50_s"], row["per_token_p95_s"] = np.percentile(gaps, [50, 95])
    if calls := rollout.stage_calls:
        outside = row.get("prompt_expansion_s", 0) + row.get("post_process_s", 0)
        row["generation_s"] = row["time_s"] - outside
        in_passes = row.get("prefill_s", 0) + row.get("decode_s", 0)
        row["generation_overhead_s"] = row["generation_s"] - in_passes
        row["prefill_calls"], row["decode_calls"] = calls.get("prefill", 0), calls.get("decode", 0)
        row["graph_captures"] = calls.get("graph_capture", 0)
    if notes := rollout.notes:
        first = notes[0]
        row["sequences"] = sum(len(note["responses"]) for note in notes)
        row["prompt_tokens"] = sum(sum(note["prompts"]) for note in notes)
        row["generated_tokens"] = sum(sum(note["responses"]) for note in notes)
        if rollout.duration:
            row["generated_per_s"] = row["generated_tokens"] / row["time_s"]
        row.update({name: first.get(name) for name in ("prompt_width", "response_width", "slots")})
        if first.get("response_width") is not None:
            block = first["response_width"] * len(first["responses"])
            row["padding_tokens"] = block - sum(first["responses"])
            row["prompts"] = first["prompt_count"]
            running = (count for _, count in first["running"])
            row["peak_running"] = max(running, default=len(first["responses"]))
    return row


def _objects(values: list[Any]) -> Any:
    """A flat array, also of tuples."""
    return np.fromiter(values, object, len(values))
