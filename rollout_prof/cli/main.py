"""The `rollout-prof` program."""

from __future__ import annotations

import io
import sys
from typing import Annotated

import typer

from rollout_prof.cli.console import tell
from rollout_prof.cli.demo import demo
from rollout_prof.cli.report import report
from rollout_prof.cli.selftest import selftest
from rollout_prof.cli.trace import trace
from rollout_prof.store.reader import RunError
from rollout_prof.version import VERSION

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # they print local variables
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (demo, report, trace, selftest):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"rollout-prof {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """A profiler for RLHF and RL post-training that says where the step went."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="rollout-prof")
    except RunError as error:
        tell(f"error: {error}")
        sys.exit(2)
