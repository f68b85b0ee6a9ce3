"""Figures and users' names as short text."""

from __future__ import annotations

from typing import Any

from rollout_prof.store.names import display_name, display_path

NOT_MEASURED = "not measured"


def plain(text: str) -> str:
    """Control characters are spelt out, so that a name cannot move the cursor or break a line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return NOT_MEASURED
    for unit, size in (("s", 1), ("ms", 1e-3), ("us", 1e-6)):
        if seconds >= 0.9995 * size:
            return f"{number(seconds / size)} {unit}"
    return "<1 us" if seconds else "0"


def number(value: float | None) -> str:
    """Three significant digits, but never an exponent."""
    if value is None:
        return NOT_MEASURED
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}" if value >= 0.001 else "0"


def percent(share: float | None) -> str:
    if share is None:
        return NOT_MEASURED
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def size(count: float | None) -> str:
    if count is None:
        return NOT_MEASURED
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(count) >= 0.9995 * scale:
            return f"{'-' if count < 0 else ''}{number(abs(count) / scale)} {unit}"
    return f"{count:.0f} B"


def rate(bytes_per_s: float | None) -> str:
    return NOT_MEASURED if bytes_per_s is None else f"{size(bytes_per_s)}/s"


def number_ranges(numbers: list[int]) -> str:
    """Such as "1-19, 32, 64"."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and number == runs[-1][-1] + 1:
            runs[-1][1:] = [number]
        else:
            runs.append([number])
    parts = ["-".join(map(str, run)) for run in runs]
    return ", ".join(parts if len(parts) <= 6 else [*parts[:4], "...", parts[-1]])


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def phase_name(row: dict[str, Any]) -> str:
    return display_name(row["path"][-1], row["labels"][-1])


def phase_path(row: dict[str, Any]) -> str:
    return display_path(tuple(zip(row["path"], row["labels"], strict=True)))
