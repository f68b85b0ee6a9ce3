"""The report as JSON."""

from __future__ import annotations

import json
from typing import TextIO

from rollout_prof.analysis.summary import Summary


def write_json(summary: Summary, out: TextIO, *, every_phase: bool = True) -> None:
    out.write(json.dumps(summary, indent=2, allow_nan=False) + "\n")
