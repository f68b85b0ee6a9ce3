"""These need a CUDA or HIP device. Each runs in its own process, to leave this one without."""

import os

import pytest
import torch

from rollout_prof.analysis.summary import summarise
from tests.support import assert_adds_up, cli, python, row

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA or HIP device")

SEES_DEVICE = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0")}


def record(folder, body):
    header = "import sys, torch, rollout_prof as rp\nx = torch.ones(1024, 1024, device='cuda')\n"
    result = python(header + body, folder, env=SEES_DEVICE)
    assert result.returncode == 0, result.stderr
    assert "rollout-prof:" not in result.stderr
    return summarise(folder, warmup=0)


def test_selftest_passes():
    result = cli("selftest", env=SEES_DEVICE)
    assert result.returncode == 0, result.stdout
    assert "Timer: host" not in result.stdout


def test_recording_never_synchronises(tmp_path):
    report = record(
        tmp_path,
        """
lengths = torch.tensor([4, 64], device="cuda")
with rp.profile(sys.argv[1]):
    torch.cuda.set_sync_debug_mode("error")
    for _ in range(3):
        with rp.step(), rp.phase("rollout"):
            torch.cuda._sleep(200_000_000)
            rp.sequences(lengths, lengths)
            rp.metrics()
""",
    )
    rollout = row(report, "rollout")
    assert rollout["host_per_step_s"] < rollout["per_step_s"] / 2
    assert report["tokens"]["generated"] == 3 * 68
    assert_adds_up(report)


def test_graph_capture_survives(tmp_path):
    report = record(
        tmp_path,
        """
graph = torch.cuda.CUDAGraph()
with rp.profile(sys.argv[1]), rp.step():
    with torch.cuda.graph(graph), rp.phase("captured"):
        x += 1
    with rp.phase("replay"):
        graph.replay()
assert x[0, 0].item() == 2
""",
    )
    assert row(report, "graph_capture/captured")["per_step_s"] is None
    assert row(report, "replay")["per_step_s"] > 0


def test_allocator_figures(tmp_path):
    report = record(
        tmp_path,
        """
with rp.profile(sys.argv[1]), rp.phase("allocate"):
    kept = torch.empty(1 << 28, dtype=torch.uint8, device="cuda")
""",
    )
    assert row(report, "allocate")["memory_growth_bytes"] == 1 << 28


def test_the_demo_runs_on_the_device(tmp_path):
    result = cli("demo", "--gpus", 1, "--steps", 3, "-o", tmp_path, env=SEES_DEVICE)
    assert result.returncode == 0, result.stderr
    report = summarise(tmp_path)
    assert report["processes"][0]["timer"] in ("cuda", "hip")
    assert row(report, "backward/param_gather")["overlapped_per_step_s"] == 0
    assert_adds_up(report)
