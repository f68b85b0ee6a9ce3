"""`rollout-prof demo`"""

from __future__ import annotations

import shlex
import time
from pathlib import Path
from typing import Annotated

import typer

from rollout_prof.cli.console import fail, tell
from rollout_prof.cli.report import report
from rollout_prof.demo.launch import DemoError, launch


def demo(
    out: Annotated[
        Path | None, typer.Option("--output", "-o", help="Default: runs/demo-DATE-TIME.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(help="A Hugging Face model or folder. Default: a tiny built-in one."),
    ] = None,
    gpus: Annotated[int, typer.Option(min=0, help="One rank a GPU. 0: two CPU ranks.")] = 0,
    steps: Annotated[
        int | None, typer.Option(min=1, help="Default: 16, or 4 with --model.")
    ] = None,
) -> None:
    """Run a small real HybridEngine job, then report on it."""
    out = out or Path("runs", time.strftime("demo-%Y%m%d-%H%M%S"))
    try:
        launch(out, model, gpus, steps or (4 if model else 16))
    except DemoError as error:
        fail(str(error))
    report(out)
    tell(f"for a timeline: rollout-prof trace {shlex.quote(str(out))} -o trace.json.gz")
