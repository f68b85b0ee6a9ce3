import platform
import time

import pytest

import rollout_prof as rp
from rollout_prof.analysis.summary import summarise
from rollout_prof.store import directory
from tests.support import row


@pytest.fixture
def record(tmp_path, clock):
    def run(seconds, first_step=0, name="optimizer", **identity):
        with rp.profile(tmp_path, **identity):
            for number, length in enumerate(seconds, first_step):
                with rp.step(number), rp.phase(name):
                    clock.sleep(length / 1000)

    return run


def test_a_restart_is_a_second_attempt_with_its_own_warm_up(tmp_path, record):
    for first_step in (0, 100):
        for rank in (0, 1):
            record([50, 1 + rank, 1 + rank], first_step, rank=rank)
    report = summarise(tmp_path)
    assert [(p["attempt"], p["rank"]) for p in report["processes"]] == [
        (0, 0),
        (0, 1),
        (1, 0),
        (1, 1),
    ]
    assert (report["steps"]["measured"], report["steps"]["warmup"]) == (4, 2)
    found = row(report, "optimizer")
    assert (found["calls"], found["slowest_rank"]) == (8, 1)
    spread = [found[name] for name in ("rank_min_per_step_s", "per_step_s", "rank_max_per_step_s")]
    assert spread == pytest.approx([0.001, 0.0015, 0.002])
    assert set(rp.load(tmp_path).steps.query("warmup")["step"]) == {0, 100}


def test_the_role_that_trains_gives_the_headline(tmp_path, record):
    record([1, 7], name="reward", role="a/../judge")
    record([1, 3], role="learner")
    report = summarise(tmp_path)
    assert [role["role"] for role in report["roles"]] == ["learner", "a/../judge"]
    assert report["steps"]["mean_s"] == pytest.approx(0.003)
    assert row(report, "reward")["share"] == pytest.approx(1)


def test_run_ids_keep_runs_in_one_directory_apart(tmp_path, record):
    record([1, 2], run_id="monday")
    record([1, 5], run_id="tuesday")
    latest = summarise(tmp_path)
    assert latest["steps"]["mean_s"] == pytest.approx(0.005)
    assert "monday" in latest["warnings"][0]
    assert summarise(tmp_path, run_id="monday")["steps"]["mean_s"] == pytest.approx(0.002)
    with pytest.raises(ValueError, match="no run 'friday'"):
        rp.load(tmp_path, run_id="friday")


def test_missing_and_unreadable_ranks_are_named(tmp_path, record, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    record([1, 1])
    (tmp_path / "trainer-1.rplog").write_text("not a log, but long enough to have a header")
    first, second = summarise(tmp_path)["warnings"]
    assert "trainer-1.rplog is not a rollout-prof log" in first
    assert "only 1 of 2 trainer ranks" in second


def test_a_silent_process_on_another_host_is_unknown_not_dead(tmp_path, monkeypatch):
    def state():
        return summarise(tmp_path)["processes"][0]["state"]

    with rp.profile(tmp_path):
        while not any(file.stat().st_size > 100 for file in tmp_path.iterdir()):
            time.sleep(0.01)
        assert state() == "running"
        monkeypatch.setattr(platform, "node", lambda: "another host")
        assert state() == "running"
        monkeypatch.setattr(directory, "SILENT_AFTER_S", -1)
        assert state() == "unknown"
