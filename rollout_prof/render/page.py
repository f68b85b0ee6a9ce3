"""What the report says, as lines and tables. The terminal and Markdown lay it out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from rollout_prof.analysis.summary import Summary
from rollout_prof.render import text
from rollout_prof.render.section import Row, Section
from rollout_prof.render.sharding import sharding_sections
from rollout_prof.render.text import counted, duration, percent, phase_name, phase_path

SMALLEST_SHARE = 0.001  # of phases that get a row, unless all are asked for
UPDATE = ("forward", "backward", "optimizer")
BASIS = {
    "measured": "Step",
    "warmup": "Warm-up step",
    "unfinished": "Unfinished step",
    "outside": "Recording",
}
TIMERS = {"host": "host clock", "cuda": "CUDA events", "hip": "HIP events"}


def sections(summary: Summary, *, every_phase: bool) -> Iterator[Section]:
    details: list[Section] = []
    for position, role in enumerate(summary["roles"]):
        phases = [row for row in summary["phases"] if row["role"] == role["role"]]
        shown = phases if every_phase else _worth_a_row(phases)
        suffix = f": {role['role']}" if len(summary["roles"]) > 1 else ""
        yield Section(_verdict(role, phases), _facts(summary, role))
        if position == 0 and summary["warnings"]:
            yield Section(lines=[f"Warning: {warning}" for warning in summary["warnings"]])
        yield _breakdown(role, shown, len(phases) - len(shown))
        details += sharding_sections(summary, role, suffix, every_row=every_phase)
        details += [_calls(shown, suffix), _memory(role, shown, suffix)]
        details.append(_outside_steps(summary, role, suffix))
    yield from (s for s in [_generation(summary), *details] if s.lines or s.rows)


def _worth_a_row(phases: list[Row]) -> list[Row]:
    large = [row for row in phases if row["share"] is None or row["share"] >= SMALLEST_SHARE]
    needed = {
        (*row["path"][:depth], *row["labels"][:depth])
        for row in large
        for depth in range(1, len(row["path"]) + 1)
    }
    top_level_fits = sum(len(row["path"]) == 1 for row in phases) <= 20
    return [
        row
        for row in phases
        if (*row["path"], *row["labels"]) in needed
        or (top_level_fits and len(row["path"]) == 1 and row["path"] != ["gc"])
    ]


def _verdict(role: Row, phases: list[Row]) -> str:
    step_s = role["steps"]["basis_mean_s"]
    groups: Counter[str] = Counter()
    for row in phases:
        name = row["path"][0]
        name = "update" if name in UPDATE else "switches" if name.startswith("switch_to") else name
        groups[name] += row["self_per_step_s"] or 0
    groups["unattributed"] += role["unattributed_per_step_s"]
    parts = [
        f"{name} {seconds / step_s:.0%}"
        for name, seconds in groups.most_common(4)
        if step_s and seconds / step_s >= 0.01
    ]
    return f"{BASIS[role['steps']['basis']]} {duration(step_s)}: {', '.join(parts) or 'empty'}."


def _facts(summary: Summary, role: Row) -> list[str]:
    steps = role["steps"]
    timers = {TIMERS[p["timer"]] for p in summary["processes"] if p["role"] == role["role"]}
    facts = [f"{role['role']}: {counted(role['ranks'], 'rank')}"]
    if role["attempts"] > 1:
        facts.append(counted(role["attempts"], "attempt"))
    kind = "inferred step" if steps["inferred"] else "step"
    facts.append(f"{counted(steps['measured'], kind)} measured")
    if steps["measured"] > 1:
        facts[-1] += f" (p95 {duration(steps['p95_s'])})"
    lines = [f"{', '.join([*facts, *sorted(timers)])}."]

    apart = []
    if steps["warmup"] and steps["basis"] != "warmup":
        apart.append(
            f"{counted(steps['warmup'], 'warm-up step')} of {duration(steps['warmup_mean_s'])}"
        )
    if steps["unfinished"] and steps["basis"] != "unfinished":
        apart.append(counted(steps["unfinished"], "unfinished step"))
    if (steps["between_s"] or 0) > 0.01 * steps["basis_mean_s"]:
        apart.append(f"{duration(steps['between_s'])} between steps")
    return [*lines, f"Left apart: {', '.join(apart)}."] if apart else lines


def _breakdown(role: Row, phases: list[Row], hidden: int) -> Section:
    section = Section(columns=("Phase", "Calls", "Per step", "Self", "Share", "Rank min", "max"))
    for row in phases:
        overlaps = (row["overlapped_per_step_s"] or 0) > 0
        cells = [phase_name(row) + (" *" if overlaps else ""), text.number(row["calls_per_step"])]
        if row["per_step_s"] is None:
            cells += [text.NOT_MEASURED, "", "", "", ""]
        else:
            cells += [duration(row["per_step_s"]), duration(row["self_per_step_s"])]
            cells += [percent(row["share"])]
            cells += [duration(row["rank_min_per_step_s"]), duration(row["rank_max_per_step_s"])]
        section.rows.append((len(row["path"]) - 1, cells))
    rest = duration(role["unattributed_per_step_s"])
    section.rows.append(
        (0, ["unattributed", "", rest, rest, percent(role["unattributed_share"]), "", ""])
    )
    section.notes.append("Calls are for one rank and step. Self times add up to the step.")
    if any(row["overlapped_per_step_s"] for row in phases):
        section.notes.append(
            "* Ran beside other work. Self is only the part that held up the step."
        )
    if hidden:
        section.notes.append(
            f"Not shown: {counted(hidden, 'phase')} under {SMALLEST_SHARE:.1%} of the step (--all)."
        )
    return section


def _generation(summary: Summary) -> Section:
    tokens, rollouts = summary["tokens"], summary["rollouts"]
    section = Section("Generation")
    if tokens["generated"] is not None:
        padding = text.NOT_MEASURED if tokens["padding"] is None else f"{tokens['padding']:,}"
        section.lines.append(
            f"Tokens: {tokens['generated']:,} generated, {tokens['prompt']:,} prompt; "
            f"padding {padding}."
        )
        section.lines.append(
            f"Tokens a second, whole job: {text.number(tokens['generated_per_s'])}."
        )
    elif rollouts["calls"]:
        section.lines.append("Tokens: not measured. Give their counts to rollout_prof.sequences().")
    else:
        return section
    section.columns = ("", "Mean", "p50", "p95", "Max")
    for title, name, show in (
        ("Time to first token", "first_token_s", duration),
        ("Time a token", "per_token_s", duration),
        ("Response length", "response_tokens", text.number),
    ):
        found = rollouts[name]
        cells = (
            [show(value) for value in found.values()] if found else [text.NOT_MEASURED, "", "", ""]
        )
        section.rows.append((0, [title, *cells]))
    return section


def _calls(phases: list[Row], suffix: str) -> Section:
    section = Section(
        f"One call{suffix}", columns=("Phase", "Calls", "Mean", "p50", "p95", "Warm-up")
    )
    for row in phases:
        partial = " +" if row["sampled_calls"] < row["calls"] and row["mean_s"] is not None else ""
        times = [duration(row[name]) for name in ("mean_s", "p50_s", "p95_s")]
        warmup = row["warmup_per_step_s"]
        slower = f"{warmup / row['per_step_s']:,.1f}x" if warmup and row["per_step_s"] else ""
        cells = [phase_name(row) + partial, f"{row['calls']:,}", *times, slower]
        section.rows.append((len(row["path"]) - 1, cells))
    section.notes.append(
        "Calls are for all ranks. Warm-up is its time a step, against later steps."
    )
    if any(cells[0].endswith(" +") for _, cells in section.rows):
        section.notes.append("+ p50 and p95 are of the calls in sampled steps.")
    return section


def _memory(role: Row, phases: list[Row], suffix: str) -> Section:
    memory = role["memory"]
    if memory is None:
        return Section(f"Memory{suffix}", [text.NOT_MEASURED.capitalize() + "."])
    where = f"in {phase_path(memory)}" if memory["path"] else "outside the phases"
    when = "" if memory["step"] is None else f", step {memory['step']}"
    peak = f"{text.size(memory['peak_bytes'])} {memory['kind']}"
    section = Section(f"Memory{suffix}", [f"Peak {peak}, {where} (rank {memory['rank']}{when})."])
    section.columns = ("Phase", "Peak", "Most left in use")
    for row in phases:
        if row["memory_peak_bytes"] is not None:
            bound = "" if row["memory_peak_exact"] else ">= "
            sizes = [
                bound + text.size(row["memory_peak_bytes"]),
                text.size(row["memory_growth_bytes"]),
            ]
            section.rows.append((len(row["path"]) - 1, [phase_name(row), *sizes]))
    section.notes.append("The worst rank, warm-up included. >= marks a lower bound.")
    return section


def _outside_steps(summary: Summary, role: Row, suffix: str) -> Section:
    section = Section(f"Outside steps{suffix}", columns=("Phase", "Calls", "In all"))
    for row in summary["outside_steps"]:
        if row["role"] == role["role"] and len(row["path"]) == 1 and row["path"] != ["gc"]:
            section.rows.append(
                (0, [phase_name(row), f"{row['calls']:,}", duration(row["total_s"])])
            )
    return section
