"""Finds a run's logs, and says which attempt each belongs to and how its process fares."""

from __future__ import annotations

import os
import platform
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import psutil

from rollout_prof.store.format import SUFFIX
from rollout_prof.store.reader import Log, NewerFormatError, RunError, read_log

SILENT_AFTER_S = 30
T = TypeVar("T")


@dataclass
class Process:
    path: Path
    role: str
    rank: int
    world_size: int | None
    run_id: str | None
    host: str
    pid: int
    timer: str
    state: str
    versions: dict[str, str]
    started_unix_ns: int
    ended_unix_ns: int
    attempt: int = 0

    @property
    def name(self) -> str:
        attempt = f", attempt {self.attempt}" if self.attempt else ""
        return f"{self.role} rank {self.rank}{attempt}"


def read_run(
    path: str | os.PathLike[str], digest: Callable[[Log], T], run_id: str | None = None
) -> tuple[list[tuple[Process, T]], list[str]]:
    """Each process with `digest` of its log, and warnings. One log is in memory at a time."""
    found: list[tuple[Process, T]] = []
    problems: list[str] = []
    notes: dict[Path, list[str]] = {}
    for file in _log_files(Path(path)):
        try:
            log = read_log(file)
            process = _describe(log)
            found.append((process, digest(log)))
        except NewerFormatError:
            raise
        except RunError as error:
            problems.append(str(error))
        except (LookupError, TypeError, ValueError, OverflowError) as error:
            problems.append(f"{file} is damaged: its records do not fit together ({error!r})")
        else:
            notes[file] = [str(message) for message in log.records["warnings"]]
            # A running process may be in the middle of a write.
            if log.damage and not (log.torn and process.state == "running"):
                notes[file].append(f"{log.damage}; what comes before is reported")
    if not found:
        others = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
        raise RunError(problems[0] + others)

    warnings = [f"{problem}; it is left out" for problem in problems]
    found.sort(key=lambda entry: entry[0].started_unix_ns)
    found = _one_run(found, path, run_id, warnings)
    _number_attempts([process for process, _ in found], warnings)
    found.sort(key=lambda entry: (entry[0].role, entry[0].attempt, entry[0].rank))
    senders: defaultdict[str, list[Process]] = defaultdict(list)
    for process, _ in found:
        for message in notes[process.path]:
            senders[message].append(process)
    for message, processes in senders.items():
        others = f" and {len(processes) - 1} more" if len(processes) > 1 else ""
        warnings.append(f"{processes[0].name}{others}: {message}")
    return found, warnings


def _log_files(path: Path) -> list[Path]:
    try:
        if not path.is_dir():
            path.stat()
            return [path]
        # "._" files are macOS's notes on files, made when a run is copied.
        entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith("._"))
    except FileNotFoundError:
        raise RunError(f"{path} does not exist") from None
    except OSError as error:
        raise RunError(f"cannot read {path}: {error.strerror}") from None
    if logs := [entry for entry in entries if entry.suffix == SUFFIX]:
        return logs
    below = next(path.glob(f"*/*{SUFFIX}"), None)
    hint = f" There is a run in {below.parent}." if below else ""
    what = f"holds no {SUFFIX} files" if entries else "is empty"
    raise RunError(f"{path} {what}: no profile was recorded there.{hint}")


def _describe(log: Log) -> Process:
    described = log.process
    elapsed = log.records["heartbeat"][-1]["time"] - described["started"]
    ended = described["started_unix_ns"] + elapsed
    return Process(
        path=log.path,
        state="finished" if log.records["end"] else _state(log, ended),
        ended_unix_ns=ended,
        **{name: described[name] for name in ("role", "rank", "world_size", "run_id", "host")},
        **{name: described[name] for name in ("pid", "timer", "versions", "started_unix_ns")},
    )


def _state(log: Log, heard_unix_ns: int) -> str:
    described = log.process
    if log.damage and not log.torn:
        return "unknown"
    if described["host"] != platform.node():
        return "running" if time.time() - heard_unix_ns / 1e9 < SILENT_AFTER_S else "unknown"
    try:
        process = psutil.Process(described["pid"])
        same_process = process.create_time() < described["started_unix_ns"] / 1e9 + 2
        return "running" if same_process and process.status() != psutil.STATUS_ZOMBIE else "dead"
    except psutil.NoSuchProcess:
        return "dead"
    except psutil.Error:
        return "unknown"


def _one_run(
    found: list[tuple[Process, T]], path: Any, run_id: str | None, warnings: list[str]
) -> list[tuple[Process, T]]:
    ids = list(dict.fromkeys(process.run_id for process, _ in found if process.run_id))
    if run_id is not None and run_id not in ids:
        raise RunError(f"{path} holds no run {run_id!r}; its run ids: {', '.join(ids) or 'none'}")
    if run_id is None and len(ids) > 1:
        run_id = next(process.run_id for process, _ in reversed(found) if process.run_id)
        warnings.append(
            f"{path} holds the runs {', '.join(ids)}. This is the latest, {run_id}; "
            "choose another with --run-id."
        )
    return [entry for entry in found if run_id is None or entry[0].run_id == run_id]


def _number_attempts(processes: list[Process], warnings: list[str]) -> None:
    """In order of starting, a role begins a new attempt when a rank repeats or its size changes."""
    attempts: defaultdict[str, list[dict[int, Process]]] = defaultdict(list)
    for process in processes:
        of_role = attempts[process.role]
        latest = of_role[-1] if of_role else {}
        first = next(iter(latest.values()), None)
        earlier = latest.get(process.rank)
        if first is None or earlier or first.world_size != process.world_size:
            of_role.append({})
        if earlier and earlier.ended_unix_ns > process.started_unix_ns + 1e9:
            warnings.append(
                f"two processes were {process.role} rank {process.rank} at once, and are read as "
                "two attempts. Give each job its own directory or run_id, and each worker a rank."
            )
        of_role[-1][process.rank] = process
        process.attempt = len(of_role) - 1
    for role, of_role in attempts.items():
        for number, ranks in enumerate(of_role):
            size = next(iter(ranks.values())).world_size
            # Roles may share one world.
            world = {p.rank for p in processes if (p.attempt, p.world_size) == (number, size)}
            if size and len(world) < size:
                warnings.append(
                    f"only {len(ranks)} of {size} {role} ranks of attempt {number} are here; "
                    "counts and sums cover those"
                )
