import gc
import os
import sys
import threading

import pytest

import rollout_prof as rp
from rollout_prof.analysis.summary import summarise
from tests.support import paths, python, row


def one_step(name="work"):
    with rp.step(), rp.phase(name):
        rp.sequences([1], [2])


def test_outside_a_profile_everything_is_inert(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLOUT_PROF_DISABLE", "1")
    with rp.profile(tmp_path / "run"):
        one_step()
        assert rp.metrics() == {}
    assert list(tmp_path.iterdir()) == []


def test_stop_leaves_nothing_behind(tmp_path):
    def state():
        ours = [
            thread for thread in threading.enumerate() if thread.name.startswith("rollout-prof")
        ]
        return ours, gc.callbacks[:], sys.meta_path[:], len(os.listdir("/proc/self/fd"))

    before = state()
    profile = rp.profile(tmp_path).start()
    one_step()
    profile.stop()
    profile.stop()
    assert state() == before
    assert rp.metrics() == {}


def test_an_inner_profile_joins_the_outer(tmp_path, caplog):
    with rp.profile(tmp_path / "outer", role="actor") as outer:
        with rp.profile(tmp_path / "outer"), outer:
            one_step("agrees")
        assert not caplog.records
        with rp.profile(tmp_path / "inner", role="critic"):
            one_step("conflicts")
        one_step("after")
    assert "role='critic'" in caplog.text
    assert paths(summarise(tmp_path / "outer", warmup=0)) == {"agrees", "conflicts", "after"}
    assert not (tmp_path / "inner").exists()


def test_an_unknown_detail_level_is_refused(tmp_path):
    with pytest.raises(ValueError, match="auto, phases, full"):
        rp.profile(tmp_path, detail="all")


@pytest.mark.parametrize(
    ("environment", "argument", "rank"),
    [
        ({}, None, 0),
        ({"RANK": "3", "SLURM_PROCID": "5"}, None, 3),
        ({"RANK": "", "SLURM_PROCID": "5"}, None, 5),
        ({"OMPI_COMM_WORLD_RANK": "6"}, None, 6),
        ({"RANK": "3"}, 9, 9),
    ],
)
def test_where_the_rank_comes_from(tmp_path, monkeypatch, environment, argument, rank):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with rp.profile(tmp_path, rank=argument):
        one_step()
    assert summarise(tmp_path)["processes"][0]["rank"] == rank


def test_a_process_group_formed_later_gives_the_rank(tmp_path):
    result = python(
        """
import sys, rollout_prof as rp, torch.distributed as dist
with rp.profile(sys.argv[1] + "/run"):
    dist.init_process_group("gloo", f"file://{sys.argv[1]}/meet", rank=0, world_size=1)
    with rp.step():
        pass
    dist.destroy_process_group()
""",
        tmp_path,
        env={"RANK": "7"},
    )
    assert result.returncode == 0, result.stderr
    assert summarise(tmp_path / "run")["processes"][0]["rank"] == 0


def test_a_forked_child_records_nothing_and_a_forgotten_stop_is_made_up_for(tmp_path):
    result = python(
        """
import os, sys, rollout_prof as rp
rp.profile(sys.argv[1]).start()
with rp.step(), rp.phase("parent"):
    if os.fork() == 0:
        with rp.phase("child"):
            sys.exit(len(rp.metrics()))
    assert os.wait()[1] == 0
""",
        tmp_path,
    )
    assert (result.returncode, result.stderr) == (0, "")
    report = summarise(tmp_path, warmup=0)
    assert (paths(report), report["processes"][0]["state"]) == ({"parent"}, "finished")


def test_a_killed_job_keeps_its_steps_and_the_phase_that_it_died_in(tmp_path):
    python(
        """
import os, sys, time, rollout_prof as rp
with rp.profile(sys.argv[1]):
    for number in range(9):
        with rp.step(), rp.phase("reward"):
            if number == 3:
                time.sleep(1)
                os.kill(os.getpid(), 9)
""",
        tmp_path,
    )
    report = summarise(tmp_path, warmup=0)
    assert (report["steps"]["measured"], row(report, "reward")["calls"]) == (3, 3)
    assert (report["processes"][0]["state"], report["processes"][0]["open"]) == ("dead", ["reward"])
    assert "trainer rank 0 died in step 3, in reward" in report["warnings"]
