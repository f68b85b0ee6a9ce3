"""Runs the program and real jobs for tests."""

import gzip
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest

from rollout_prof.analysis.summary import summarise

ROOT = Path(__file__).resolve().parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
PERFETTO_CHECK = Path(
    os.environ.get("PERFETTO_CHECK", ROOT.parent / "shared" / "tools" / "perfetto_check.py")
)
JOB_ENVIRONMENT = {
    "DS_ACCELERATOR": "cpu",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "PYTHONPATH": str(ROOT),
}


def run(*command, timeout=420, env=None, cwd=None):
    """In a process group of its own, so that a timeout ends the ranks too."""
    with subprocess.Popen(
        [str(part) for part in command],
        env={**os.environ, **JOB_ENVIRONMENT, **(env or {})},
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            out, err = process.communicate(timeout=timeout)
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
            raise
    return subprocess.CompletedProcess(command, process.returncode, out, err)


def python(code, *arguments, **options):
    return run(sys.executable, "-c", code, *arguments, **options)


def cli(*arguments, **options):
    return run(sys.executable, "-m", "rollout_prof", *arguments, **options)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Launch:
    """One launch of a file in tests/jobs, whose scenarios each leave a run and facts."""

    def __init__(self, job, folder, ranks=2):
        self.folder = folder
        result = run(
            *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks),
            *("--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1"),
            *("--master-port", free_port(), "-m", f"tests.jobs.{job}", folder),
        )
        assert result.returncode == 0, result.stderr[-6000:]
        self.stderr = result.stderr

    def facts(self, scenario):
        """What each rank saw for itself."""
        return [json.loads((self.folder / f"{scenario}.{r}.json").read_text()) for r in (0, 1)]

    def report(self, scenario, **options):
        return summarise(self.folder / scenario, **options)


def row(report, path, label=...):
    (found,) = [
        phase
        for phase in report["phases"]
        if phase["path"] == path.split("/") and label in (..., phase["label"])
    ]
    return found


def collective(report, path, op):
    (found,) = [c for c in report["collectives"] if ("/".join(c["path"]), c["op"]) == (path, op)]
    return found


def calls_by_op(report):
    counts = Counter()
    for found in report["collectives"]:
        counts[found["op"]] += found["calls"]
    return counts


def paths(report):
    """Less garbage collections, which come when they will."""
    return {"/".join(phase["path"]) for phase in report["phases"] if phase["path"][-1] != "gc"}


def assert_adds_up(report, tolerance=1e-6):
    for role in report["roles"]:
        own = [p["self_per_step_s"] or 0 for p in report["phases"] if p["role"] == role["role"]]
        total = sum(own) + role["unattributed_per_step_s"]
        assert total == pytest.approx(role["steps"]["basis_mean_s"], rel=tolerance)


def trace_of(run_folder, file, *options):
    result = cli("trace", run_folder, "-o", file, *options)
    assert result.returncode == 0, result.stderr
    with (gzip.open if str(file).endswith(".gz") else open)(file, "rb") as opened:
        return json.load(opened)["traceEvents"]


def slices_by_track(events):
    """By (process name, track name)."""
    processes = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    found = {}
    for event in events:
        if event["ph"] == "X":
            process = processes[event["pid"]].split(" (")[0]
            found.setdefault((process, tracks[event["tid"]]), []).append(event)
    return found


def assert_perfetto_reads(trace):
    if not PERFETTO_CHECK.exists():
        pytest.skip("no Perfetto checker: set PERFETTO_CHECK to its path")
    if not shutil.which("node"):
        (pytest.fail if os.environ.get("REQUIRE_PROGRAMS") else pytest.skip)(
            "node is not installed"
        )
    result = run(sys.executable, PERFETTO_CHECK, trace)
    assert result.returncode == 0, result.stdout + result.stderr
