"""The tree of phases. Each node collects the edges of its own spans."""

from __future__ import annotations

import threading
from typing import Any

from rollout_prof.record.faults import Faults
from rollout_prof.record.phase import Phase
from rollout_prof.store.format import TIMELINE
from rollout_prof.store.names import NodeInfo

MAX_NODES = 10_000
MAX_DEPTH = 64


class Node:
    def __init__(self, number: int, parent: Node | None, phase: Phase, place: str) -> None:
        self.number = number
        self.parent: Node = parent or self
        self.path: tuple[str, ...] = (*parent.path, phase.name) if parent else ()
        self.name = phase.name
        self.automatic = phase.automatic
        self.per_module = phase.per_module
        self.place = place
        self.children: dict[object, Node] = {}

        # A node on the timeline is open at most once, so starts and ends alternate.
        self.edges: list[int] = []
        self.device_edges: list[int] = []

        # Set while a span here needs nothing but two clock reads.
        self.fast_children: dict[Phase, Node] = {}
        self.fast_phase: Phase | None = None
        self.recent_calls = 0

        # The open span, where it took the full path.
        self.opener: Phase | None = None
        self.stream: Any = None
        self.memory_at_start: Any = None


class Tree:
    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        self._lock = threading.RLock()  # a garbage collection can interrupt its holder
        self.root = Node(0, None, Phase("", automatic=True), TIMELINE)
        self.nodes = [self.root]
        self.infos = [NodeInfo(0, "", None, False, False, TIMELINE, None)]

    def child(self, parent: Node, phase: Phase, place: str) -> Node | None:
        """The node for `phase` under `parent`, or None once the tree is full."""
        return parent.children.get((phase.key, place)) or self._add(parent, phase, place)

    def _add(self, parent: Node, phase: Phase, place: str) -> Node | None:
        if len(self.nodes) >= MAX_NODES or len(parent.path) >= MAX_DEPTH:
            self._faults.warn(
                "tree",
                f"over {MAX_NODES:,} distinct phases, or over {MAX_DEPTH} levels; further ones "
                "count toward the phase round them. Put values that vary in attributes.",
            )
            return None
        echo = phase.automatic and phase.name == parent.name and place == parent.place
        described = (phase.name, phase.label, phase.default_label, echo, place, phase.module)
        info = NodeInfo(parent.number, *described)
        key, node = (phase.key, place), Node(0, parent, phase, place)
        with self._lock:
            if key not in parent.children:
                node.number = len(self.nodes)
                self.infos.append(info)
                self.nodes.append(node)
                parent.children[key] = node
        return parent.children[key]
