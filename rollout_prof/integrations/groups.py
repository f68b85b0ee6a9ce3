"""Names process groups alike on every rank, and gives each call its place in its group's order."""

from __future__ import annotations

import zlib
from collections import Counter
from contextlib import suppress
from typing import Any

from rollout_prof.record.collectives import Group


class Groups:
    def __init__(self, distributed: Any) -> None:
        self._distributed = distributed
        self._groups: dict[tuple[str, int, str], Group] = {}
        self._calls: Counter[object] = Counter()
        self._pair_calls: Counter[Group] = Counter()

    def collective(self, process_group: Any, device: Any) -> tuple[Group, int]:
        """The backend's own count does not depend on when each rank began to record."""
        group = self._group(process_group, device)
        try:
            backend = process_group._get_backend(device)
            order = backend._get_sequence_number_for_group()
        except RuntimeError:
            self._calls[group] += 1
            return group, self._calls[group]
        # gloo also counts sends and receives, which only two of the ranks make.
        return group, order - (self._pair_calls[group] if backend.name() == "gloo" else 0)

    def pair(
        self, process_group: Any, device: Any, peer: int | None, sends: bool
    ) -> tuple[Group, int]:
        """A send and its receive are a group of two."""
        whole = self._group(process_group, device)
        self._pair_calls[whole] += 1
        source, target = (whole.member, peer) if sends else (peer, whole.member)
        group = Group(f"{whole.name} {'any' if source is None else source}>{target}", 2, int(sends))
        self._calls[group] += 1
        return group, self._calls[group]

    def _group(self, process_group: Any, device: Any) -> Group:
        key = (process_group.group_name, process_group.size(), device.type)
        if key not in self._groups:
            ranks: list[int] = []
            with suppress(KeyError, ValueError, RuntimeError):  # made behind torch's back
                ranks = self._distributed.get_process_group_ranks(process_group)
            # Disjoint groups that were made by one call can share a name.
            members = f"{zlib.crc32(repr(ranks).encode()):08x}"
            name = f"{process_group.group_desc}:{key[0]}:{device.type}:{members}"
            self._groups[key] = Group(name, key[1], process_group.rank())
        return self._groups[key]
