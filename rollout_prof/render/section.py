"""One part of the report, before it is laid out."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

Row = dict[str, Any]


@dataclass
class Section:
    title: str = ""
    lines: list[str] = field(default_factory=list)
    columns: tuple[str, ...] = ()
    rows: list[tuple[int, list[str]]] = field(default_factory=list)  # depth in the tree, cells
    notes: list[str] = field(default_factory=list)
