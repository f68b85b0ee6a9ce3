"""Each rollout of one process: its stages, its time a token, and what it produced."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollout_prof.analysis.recording import Floats, Recording, select
from rollout_prof.store.format import HOST
from rollout_prof.store.names import path_of
from rollout_prof.store.reader import Ints, Table

STAGES = (
    *("prompt_expansion", "prefill", "decode", "post_process"),
    *("graph_capture", "schedule", "cache_manage"),
)


@dataclass
class Rollout:
    """Times are nanoseconds; `start`, `end` and `token_times` are on the host's clock."""

    window: int
    key: int
    start: int
    end: int
    duration: int
    judges: bool  # it runs inside `reward`, so its tokens are not the policy's
    stage_times: dict[str, int] = field(default_factory=dict)
    stage_calls: dict[str, int] = field(default_factory=dict)
    first_token: int | None = None
    token_times: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    notes: list[dict[str, Any]] = field(default_factory=list)

    @property
    def token_gaps_s(self) -> Floats:
        return np.diff(self.token_times) / 1e9


def find_rollouts(recording: Recording) -> tuple[list[Rollout], list[dict[str, Any]]]:
    """The rollouts in order, and the notes of sequences that belong to none."""
    names = np.array([node.name for node in recording.log.nodes])
    spans = recording.counted_spans
    stages = select(spans, np.isin(names, STAGES)[spans["node"]])
    stages = select(stages, np.argsort(stages["start"], kind="stable"))
    rollouts: dict[int, Rollout] = {}
    for node in _rollout_nodes(recording, names):
        parents = recording.parent_of_node[stages["node"]]
        # HybridEngine captures a graph inside the pass that first needs it.
        captures = (names[stages["node"]] == "graph_capture") & (names[parents] == "decode")
        parents = np.where(captures, recording.parent_of_node[parents], parents)
        below = select(stages, parents == node)
        own = select(spans, spans["node"] == node)
        for row, host_start in enumerate(_host_starts(recording, node, own)):
            span = {name: int(column[row]) for name, column in own.items()}
            first, last = np.searchsorted(below["start"], [span["start"], span["end"] + 1])
            inside = select(below, np.arange(first, last))
            same_lane = (inside["track"] == span["track"]) & (inside["clock"] == span["clock"])
            # On a busy device, the next rollout's first stage starts just as this one ends.
            inside = select(inside, same_lane & (inside["end"] <= span["end"]))
            rollouts[host_start] = _measure(recording, span, inside, names)

    loose: list[dict[str, Any]] = []
    for note in recording.log.records["sequences"]:
        started = note["rollout_start"]
        rollout = None if started is None else rollouts.get(started - recording.origin)
        is_its_own = rollout and rollout.window == note["window"]
        (rollout.notes if rollout and is_its_own else loose).append(note)
    return sorted(rollouts.values(), key=lambda rollout: rollout.start), loose


def _rollout_nodes(recording: Recording, names: Any) -> list[int]:
    """Where a user's `rollout` phase wraps a generator that we time, its calls are the rollouts."""
    nodes = np.flatnonzero(names == "rollout")
    wrappers = set()
    for node in nodes:
        while node:
            node = recording.parent_of_node[node]
            wrappers.add(node)
    return [int(node) for node in nodes if node not in wrappers]


def _host_starts(recording: Recording, node: int, own: Table) -> list[int]:
    """Notes name a rollout by its start on the host. Both clocks list spans in one order."""
    spans = recording.spans
    on_host = select(spans, (spans["node"] == node) & (spans["clock"] == HOST))
    by_window = defaultdict(list)
    for window, start in zip(on_host["window"][::-1], on_host["start"][::-1], strict=True):
        by_window[window].append(int(start))
    return [
        by_window[window].pop() if by_window[window] else -row - 1
        for row, window in enumerate(own["window"])
    ]


def _measure(recording: Recording, span: dict[str, int], inside: Table, names: Any) -> Rollout:
    start, end = recording.aligned(np.array([span["start"], span["end"]]), span["clock"])
    key = int(recording.key_of_node[span["node"]])
    judges = "reward" in path_of(recording.keys[key])
    rollout = Rollout(
        span["window"], key, int(start), int(end), span["end"] - span["start"], judges
    )
    stage = names[inside["node"]]
    for name in np.unique(stage):
        rollout.stage_times[name] = int((inside["end"] - inside["start"])[stage == name].sum())
        rollout.stage_calls[name] = int((stage == name).sum())
    decoded = inside["end"][stage == "decode"]
    prefilled = inside["end"][stage == "prefill"]
    prefilled = prefilled[prefilled <= decoded[0]] if len(decoded) else prefilled
    if len(prefilled):
        rollout.first_token = int(prefilled[-1]) - span["start"]
    rollout.token_times = recording.aligned(
        np.concatenate([prefilled[-1:], decoded]), span["clock"]
    )
    return rollout
