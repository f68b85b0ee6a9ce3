import json
import re

import pytest

from rollout_prof.analysis.summary import summarise
from rollout_prof.demo.launch import launch
from tests import support
from tests.support import assert_adds_up, assert_perfetto_reads, cli, row, slices_by_track, trace_of


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    result = cli("demo", "-o", folder, "--steps", 8)
    assert result.returncode == 0, result.stderr
    return folder, result


@pytest.fixture(scope="module")
def on_device(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo-on-device")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(support.ROOT))
        launch(folder, None, 0, steps=3, module="tests.jobs.demo_on_device")
    return folder


def test_the_reward_rises(demo):
    rewards = [float(reward) for reward in re.findall(r"reward (\S+)", demo[1].stderr)]
    assert len(rewards) == 8
    assert rewards[-1] > rewards[0] + 0.3


def test_the_first_screen_says_where_the_step_went(demo):
    lines = demo[1].stdout.splitlines()
    assert re.match(r"Step [\d.]+ m?s: .*rollout \d+%", lines[0])
    assert max(map(len, lines)) <= 80


def test_the_step_is_accounted_for(demo):
    report = summarise(demo[0])
    assert report["warnings"] == []
    assert [(p["rank"], p["timer"], p["state"]) for p in report["processes"]] == [
        (0, "host", "finished"),
        (1, "host", "finished"),
    ]
    assert report["unattributed_per_step_s"] <= 0.05 * report["steps"]["mean_s"]
    assert_adds_up(report)


def test_the_trace_opens_in_perfetto(demo, tmp_path):
    events = trace_of(demo[0], tmp_path / "trace.json.gz")
    assert {e["name"] for e in events if e["ph"] == "C"} == {"memory", "sequences"}
    running = [e["args"]["running"] for e in events if e["name"] == "sequences"]
    assert (running[0], running[-1]) == (32, 0)
    assert any(0 < count < 32 for count in running)
    assert_perfetto_reads(tmp_path / "trace.json.gz")


def test_on_the_simulated_device_times_are_the_devices(on_device):
    for rank in (0, 1):
        facts = json.loads((on_device / f"facts.{rank}.json").read_text())
        assert facts == {"violations": [], "polling_threads": 1}
    report = summarise(on_device)
    assert report["warnings"] == []
    assert [process["timer"] for process in report["processes"]] == ["cuda", "hip"]
    decode = row(report, "rollout/decode")
    passes = decode["calls_per_step"]
    assert decode["rank_min_per_step_s"] == pytest.approx(0.06 * passes, rel=0.03)
    assert decode["rank_max_per_step_s"] == pytest.approx(0.09 * passes, rel=0.03)
    assert decode["slowest_rank"] == 1
    assert decode["host_per_step_s"] < 0.8 * decode["per_step_s"]
    assert row(report, "backward/param_gather")["overlapped_per_step_s"] == 0
    assert report["memory"]["kind"] == "allocated"
    assert_adds_up(report)


def test_on_the_simulated_device_the_trace_has_both_clocks(on_device, tmp_path):
    tracks = slices_by_track(trace_of(on_device, tmp_path / "trace.json", "--steps", "1:"))
    for rank in (0, 1):
        host, device = (
            [
                event["ts"]
                for event in tracks[f"trainer rank {rank}", clock]
                if event["name"] == "decode"
            ]
            for clock in ("host", "device")
        )
        lags = [ran - queued for queued, ran in zip(host, device, strict=True)]
        assert min(lags) > -400  # us: the drift allowed over the two seconds between anchors
        assert max(lags) > 100_000
    assert_perfetto_reads(tmp_path / "trace.json")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--gpus", 2], "--gpus 2 was asked for, but torch finds 0"),
        (["--model", "/no/such/model"], "cannot load /no/such/model"),
        (["-o", "/dev/null/run"], "cannot write to /dev/null/run"),
    ],
)
def test_what_the_demo_cannot_do_gets_a_message(tmp_path, arguments, cause):
    result = cli("demo", *arguments, cwd=tmp_path)
    assert (result.returncode, "Traceback" in result.stderr) == (2, False)
    assert cause in result.stderr
