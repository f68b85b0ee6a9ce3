"""`rollout-prof selftest`"""

from __future__ import annotations

import typer

from rollout_prof.render.text import duration, plain
from rollout_prof.selftest import run_selftest


def selftest() -> None:
    """Check the timers on this machine's device against known answers."""
    result = run_selftest()
    print(f"Timer: {result.timer} ({plain(result.device)})")
    for check in result.checks:
        relation = "at most" if check.upper_bound else "expected"
        figures = f"{duration(check.measured_s):>9}, {relation} {duration(check.expected_s)}"
        print(f"{'ok' if check.passed else 'FAILED':<7}{check.name:<42}{figures}")
    for warning in result.warnings:
        print(f"FAILED {plain(warning)}")
    print(f"One span costs {result.span_cost_s * 1e6:.2f} us on the host.")
    if not result.passed:
        raise typer.Exit(1)
