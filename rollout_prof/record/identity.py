"""Who this process is. Only the variables named here are read from the environment."""

from __future__ import annotations

import os
import platform
import re
import sys
from typing import Any

from rollout_prof.store.format import SUFFIX
from rollout_prof.version import VERSION

LAUNCHER_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("PMIX_RANK", "PMIX_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
)
LIBRARIES = ("torch", "deepspeed", "transformers", "torchao", "fairscale", "composer")


class Identity:
    def __init__(self, role: str, rank: int | None, run_id: str | None, detail: str) -> None:
        self._fixed = {
            "role": role,
            "run_id": run_id,
            "detail": detail,
            "host": platform.node(),
            "pid": os.getpid(),
        }
        self._settled = rank is not None
        self._rank, self._world_size = _from_launcher() if rank is None else (rank, None)

    def look_for_rank(self) -> None:
        """The process group may form after the profile has begun."""
        if not self._settled and (found := _from_torch()):
            self._settled, (self._rank, self._world_size) = True, found

    def describe(self) -> dict[str, Any]:
        self.look_for_rank()
        versions = {"rollout-prof": VERSION, "python": platform.python_version()}
        for name in LIBRARIES:
            if version := getattr(sys.modules.get(name), "__dict__", {}).get("__version__"):
                versions[name] = str(version)
        place = {"rank": self._rank, "world_size": self._world_size}
        return {**self._fixed, **place, "versions": versions}

    def file_name(self) -> str:
        """Unique, so that nothing is overwritten. The log's contents say whose it is."""
        stem = "{role:.40}-{rank}-{host:.64}-{pid}".format(**self.describe())
        return f"{re.sub(r'[^A-Za-z0-9_-]', '_', stem)}-{os.urandom(4).hex()}{SUFFIX}"


def _from_torch() -> tuple[int, int] | None:
    distributed: Any = sys.modules.get("torch.distributed")
    try:
        if distributed.is_initialized():
            return distributed.get_rank(), distributed.get_world_size()
    except (AttributeError, RuntimeError, ValueError):
        pass  # not imported, or another thread is importing it or ending its group
    return None


def _from_launcher() -> tuple[int, int | None]:
    for names in LAUNCHER_VARIABLES:
        rank, size = (os.environ.get(name, "").strip() for name in names)
        if rank.isdecimal():
            return int(rank), int(size) if size.isdecimal() else None
    return 0, None
