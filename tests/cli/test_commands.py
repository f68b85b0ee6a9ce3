import shutil
import struct

import pytest

from tests.support import FIXTURES, cli, python, slices_by_track, trace_of

RUN = FIXTURES / "format-1"
LOG = sorted(RUN.iterdir())[0].read_bytes()


def assert_refused(result, *words):
    assert (result.returncode, result.stdout) == (2, "")
    assert "Traceback" not in result.stderr
    for word in words:
        assert word in result.stderr


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (None, "does not exist"),
        ({}, "is empty"),
        ({"notes.txt": b"x"}, "holds no .rplog files"),
        ({"a.rplog": b""}, "a.rplog is empty"),
        ({"a.rplog": b"step 1 took 3 s, step 2 took 4 s"}, "a.rplog is not a rollout-prof log"),
        ({"a.rplog": LOG[:60]}, "a.rplog is cut off"),
        ({"a.rplog": LOG[:40] + bytes(8) + LOG[48:]}, "a.rplog is damaged"),
        ({"a.rplog": LOG, "b.rplog": LOG[:16] + struct.pack("<I", 2)}, "Upgrade rollout-prof"),
    ],
)
def test_a_bad_run_gets_a_message_and_costs_no_earlier_output(tmp_path, files, cause):
    run, earlier = tmp_path / "my run", tmp_path / "trace.json"
    if files is not None:
        run.mkdir()
        for name, data in files.items():
            (run / name).write_bytes(data)
    earlier.write_text("earlier")
    assert_refused(cli("report", run), str(run), cause)
    assert_refused(cli("trace", run, "-o", earlier), str(run), cause)
    assert earlier.read_text() == "earlier"


def test_a_torn_tail_costs_only_itself(tmp_path):
    (tmp_path / "a.rplog").write_bytes(LOG[:-5])
    result = cli("report", tmp_path, "--format", "json")
    assert result.returncode == 0
    assert "a.rplog is cut off" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--steps", "a:b"], "--steps takes"),
        (["--steps", "50:60"], "no step in that range"),
        (["--ranks", "3-1"], "--ranks takes"),
        (["--ranks", "0,5"], "no rank 5"),
        (["-o", "/dev/null/trace.json"], "cannot write /dev/null/trace.json"),
    ],
)
def test_bad_trace_options(tmp_path, arguments, cause):
    assert_refused(cli("trace", RUN, "-o", tmp_path / "trace.json", *arguments), cause)
    assert list(tmp_path.iterdir()) == []


def test_a_report_never_replaces_a_log(tmp_path):
    log = sorted(shutil.copytree(RUN, tmp_path / "run").iterdir())[0]
    assert_refused(cli("report", tmp_path / "run", "-o", log), "will not write")
    assert log.read_bytes() == LOG


def test_a_trace_of_some_steps_and_ranks(tmp_path):
    tracks = slices_by_track(
        trace_of(RUN, tmp_path / "t.json.gz", "--steps", "1:2", "--ranks", "1")
    )
    assert {process for process, _ in tracks} == {"trainer rank 1"}
    assert [event["name"] for event in tracks["trainer rank 1", "steps"]] == ["step 1"]
    assert [event["name"] for event in tracks["trainer rank 1", "device"]].count("rollout") == 1


def test_report_to_a_file(tmp_path):
    result = cli("report", RUN, "--format", "md", "-o", tmp_path / "new" / "report.md")
    assert (result.returncode, result.stdout) == (0, "")
    assert (tmp_path / "new" / "report.md").read_text().startswith("## Step")


def test_selftest_on_the_host():
    result = cli("selftest")
    assert result.returncode == 0, result.stdout
    assert "Timer: host" in result.stdout
    assert "One span costs" in result.stdout


@pytest.mark.parametrize(("drift_ppm", "status"), [(80, 0), (200_000, 1)])
def test_selftest_tells_a_good_device_from_one_whose_clock_is_wrong(drift_ppm, status):
    result = python(
        f"""
import torch
from rollout_prof.cli.main import main
from tests.simulated_device import SimulatedDevice
SimulatedDevice(drift_ppm={drift_ppm}).install().synchronising_allowed = True
torch.cuda.is_available = lambda: True
main()
""",
        "selftest",
    )
    assert (result.returncode, "FAILED" in result.stdout) == (status, bool(status)), result.stdout
    assert "Timer: cuda (simulated device)" in result.stdout
