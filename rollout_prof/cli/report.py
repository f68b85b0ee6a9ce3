"""`rollout-prof report`"""

from __future__ import annotations

from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from rollout_prof.analysis.summary import summarise
from rollout_prof.cli.console import RunArgument, RunIdOption, output, tell
from rollout_prof.render.csv import write_csv
from rollout_prof.render.json import write_json
from rollout_prof.render.markdown import write_markdown
from rollout_prof.render.table import write_table


class Format(str, Enum):
    table = "table"
    json = "json"
    csv = "csv"
    md = "md"


WRITERS = {
    Format.table: write_table,
    Format.json: write_json,
    Format.csv: write_csv,
    Format.md: write_markdown,
}


def report(
    run: RunArgument,
    format: Annotated[Format, typer.Option()] = Format.table,
    out: Annotated[
        Path | None, typer.Option("--output", "-o", help="Default: standard output.")
    ] = None,
    warmup: Annotated[
        int, typer.Option(min=0, help="Steps of each attempt to leave out as warm-up.")
    ] = 1,
    every_phase: Annotated[
        bool, typer.Option("--all", help="Also show phases under 0.1% of the step.")
    ] = False,
    run_id: RunIdOption = None,
) -> None:
    """Say where the step went."""
    summary = summarise(run, warmup=warmup, run_id=run_id)
    with output(out) as file:
        WRITERS[format](summary, file, every_phase=every_phase)
    if out or format is not Format.table:
        for warning in summary["warnings"]:
            tell(f"warning: {warning}")
