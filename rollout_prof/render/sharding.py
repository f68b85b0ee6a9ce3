"""The report's sections on collectives, FP8, sharded modules and microbatching."""

from __future__ import annotations

from collections.abc import Iterator

from rollout_prof.analysis.summary import Summary
from rollout_prof.render import text
from rollout_prof.render.section import Row, Section
from rollout_prof.render.text import counted, duration, rate, size
from rollout_prof.store.names import display_name

MOST_COLLECTIVES = 10
MOST_MODULES = 5
MOST_EVENTS = 12
# A rank is named where it caused this much of the waiting.
CLEARLY_LATE = 2 / 3
NOTABLE_WAIT_S = 0.001
EVENTS = {
    "size": "size set",
    "retry": "out of memory: retry",
    "hooks_added": "sync hooks put back",
    "hooks_removed": "sync hooks removed",
}


def sharding_sections(
    summary: Summary, role: Row, suffix: str, *, every_row: bool
) -> list[Section]:
    def own(rows: list[Row] | None) -> list[Row]:
        return [row for row in rows or () if row["role"] == role["role"]]

    sections = [
        _collectives(role, own(summary["collectives"]), None if every_row else MOST_COLLECTIVES),
        _fp8(role["fp8"]),
        _modules(own(summary["modules"]), None if every_row else MOST_MODULES),
        _microbatching(role["microbatching"], None if every_row else MOST_EVENTS),
    ]
    for section in sections:
        section.title += suffix
    return sections


def _collectives(role: Row, rows: list[Row], most: int | None) -> Section:
    section = Section("Collectives")
    steps = role["collective_steps"]
    if not rows:
        if role["ranks"] > 1:
            section.lines.append("Not measured." if steps is None else "None.")
        return section
    if steps:
        section.lines.append(f"From {counted(len(steps), 'step')}: {text.number_ranges(steps)}.")
    section.columns = ("Phase, operation", "Calls", "Bytes", "Transfer", "Waiting", "Late", "Bus")
    section.rows = list(_as_tree(rows[:most], 0))
    section.notes.append(
        "For one rank and step. Transfer and waiting are what held up the step; Late is the rank "
        "that was mostly waited for."
    )
    if unsplit := sum(row["calls"] - row["timed_calls"] for row in rows):
        calls = sum(row["calls"] for row in rows)
        section.notes.append(
            f"Not measured: the times of {unsplit:,} of {calls:,} calls, whose end was not seen "
            "on every rank. > marks a figure that lacks some."
        )
    return _noting_hidden(section, len(rows[most:]) if most else 0)


def _as_tree(rows: list[Row], depth: int) -> Iterator[tuple[int, list[str]]]:
    """Operations under their phases, each level in the order of its dearest row."""
    below: dict[str, list[Row]] = {}
    for row in rows:
        if len(row["path"]) == depth:
            yield depth, _collective_cells(row)
        else:
            below.setdefault(display_name(row["path"][depth], row["labels"][depth]), []).append(row)
    for name, inside in below.items():
        yield depth, [name, *[""] * 6]
        yield from _as_tree(inside, depth + 1)


def _collective_cells(row: Row) -> list[str]:
    cells = [row["op"], text.number(row["calls_per_step"]), size(row["bytes_per_step"])]
    if row["transfer_per_step_s"] is None:
        return [*cells, text.NOT_MEASURED, "", "", ""]
    is_clear = (row["late_rank_share"] or 0) >= CLEARLY_LATE
    late = str(row["late_rank"]) if is_clear and row["wait_per_step_s"] >= NOTABLE_WAIT_S else ""
    bound = ">" if row["timed_calls"] < row["calls"] else ""
    times = [bound + duration(row[name]) for name in ("transfer_per_step_s", "wait_per_step_s")]
    return [*cells, *times, late, rate(row["bus_bytes_per_s"]) if row["bus_bytes_per_s"] else ""]


def _fp8(fp8: Row | None) -> Section:
    section = Section("FP8 all-gather")
    if fp8 is None:
        return section
    total = sum(fp8["gathered_bytes_by_dtype"].values())
    types = ", ".join(
        f"{text.percent(count / total)} {name}"
        for name, count in fp8["gathered_bytes_by_dtype"].items()
    )
    if not fp8["fp8_share"]:
        section.lines.append(f"Not in effect. Gathered bytes: {types}.")
        return section
    section.lines.append(
        f"In effect for {text.percent(fp8['fp8_share'])} of gathered bytes: {types}."
    )
    net = fp8["net_gain_per_step_s"]
    reduces = text.number(fp8["amax_collectives_per_step"])
    section.columns = ("Against bf16, for one rank and step", "")
    section.rows = [
        (0, ["Bytes saved", size(fp8["saved_bytes_per_step"])]),
        (
            0,
            [
                f"Transfer saved at {rate(fp8['bus_bytes_per_s'])}",
                duration(fp8["transfer_saved_per_step_s"]),
            ],
        ),
        (0, [f"Cost of amax (all-reduces: {reduces})", duration(fp8["amax_per_step_s"])]),
        (0, ["Cost of casting", duration(fp8["cast_per_step_s"])]),
        (0, ["Net loss" if (net or 0) < 0 else "Net gain", duration(net and abs(net))]),
        (0, ["Pays off below a bus bandwidth of", rate(fp8["break_even_bus_bytes_per_s"])]),
    ]
    section.notes.append("An estimate: it takes transfer time to grow in step with bytes.")
    return section


def _modules(rows: list[Row], most: int | None) -> Section:
    section = Section(
        "Sharded modules", columns=("Module", "Gathers", "Bytes", "Gather", "Release")
    )
    for row in rows[:most]:
        counts = [text.number(row["gathers_per_step"]), size(row["bytes_per_step"])]
        times = [duration(row["gather_per_step_s"]), duration(row["release_per_step_s"])]
        section.rows.append((0, [row["module"], *counts, *times]))
    section.notes.append("For one rank and step, the dearest first.")
    return _noting_hidden(section, len(rows) - len(section.rows))


def _microbatching(figures: Row | None, most: int | None) -> Section:
    section = Section("Automatic microbatching", columns=("Event", "Step", "Size", "Thrown away"))
    if figures is None:
        return section
    section.lines.append(
        f"Over the whole run, each rank spent {duration(figures['sync_s'])} in "
        f"{counted(figures['sync_calls'], 'out-of-memory sync')}."
    )
    for event in figures["events"][:most]:
        lost = duration(event["lost_s"]) if event["event"] == "retry" else ""
        cells = ["" if event[name] is None else str(event[name]) for name in ("step", "size")]
        section.rows.append((0, [EVENTS.get(event["event"], event["event"]), *cells, lost]))
    return _noting_hidden(section, len(figures["events"]) - len(section.rows))


def _noting_hidden(section: Section, hidden: int) -> Section:
    if hidden:
        section.notes.append(f"Not shown: {counted(hidden, 'more row')} (--all).")
    return section
