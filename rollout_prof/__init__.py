"""A profiler for RLHF and RL post-training that says where the step went."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from rollout_prof.profiler import metrics, profile, sequences, step
from rollout_prof.record.phase import phase
from rollout_prof.version import VERSION as __version__

if TYPE_CHECKING:
    from rollout_prof.analysis.run import Run

__all__ = ["__version__", "load", "metrics", "phase", "profile", "sequences", "step"]


def load(path: str | os.PathLike[str], *, warmup: int = 1, run_id: str | None = None) -> Run:
    """Read a run as pandas tables. The first `warmup` steps of each attempt are warm-up."""
    from rollout_prof.analysis.run import load_run  # pandas stays out of the training process

    return load_run(path, warmup=warmup, run_id=run_id)
