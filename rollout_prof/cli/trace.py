"""`rollout-prof trace`"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated

import typer

from rollout_prof.analysis.tracks import StepRange, run_tracks
from rollout_prof.cli.console import RunArgument, RunIdOption, fail, output, tell
from rollout_prof.render.trace import write_trace


def trace(
    run: RunArgument,
    out: Annotated[Path, typer.Option("--output", "-o", help="gzip if it ends in .gz.")],
    steps: Annotated[
        str, typer.Option(metavar="A:B", help="From step A up to, not including, B.")
    ] = ":",
    ranks: Annotated[str | None, typer.Option(metavar="LIST", help="Such as 0,4-7.")] = None,
    run_id: RunIdOption = None,
) -> None:
    """Write one Chrome trace of all ranks, for Perfetto."""
    chosen_ranks = None if ranks is None else _parse_ranks(ranks)
    processes, warnings = run_tracks(run, _parse_steps(steps), chosen_ranks, run_id)
    with output(out) as file:
        write_trace(processes, file)
    for warning in warnings:
        tell(f"warning: {warning}")
    tell(f"wrote {out}; open it at https://ui.perfetto.dev")


def _parse_steps(text: str) -> StepRange:
    found = re.fullmatch(r"(\d{1,18})|(\d{0,18}):(\d{0,18})", text.strip())
    if not found:
        fail(f"--steps takes A:B, A:, :B or one step's number, not {text!r}")
    if found[1]:
        return StepRange(int(found[1]), int(found[1]) + 1)
    return StepRange(*(int(bound) if bound else None for bound in found.groups()[1:]))


def _parse_ranks(text: str) -> set[int]:
    ranks: set[int] = set()
    for part in text.split(","):
        found = re.fullmatch(r"(\d{1,6})(?:-(\d{1,6}))?", part.strip())
        if not found or int(found[2] or found[1]) < int(found[1]):
            fail(f"--ranks takes a list such as 0,4-7, not {text!r}")
        ranks.update(range(int(found[1]), int(found[2] or found[1]) + 1))
    return ranks
