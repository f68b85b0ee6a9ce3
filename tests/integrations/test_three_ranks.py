"""The launch itself checks that ranks which exit with a call unfinished exit cleanly."""

import pytest

import rollout_prof as rp
from tests.support import Launch, collective


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    return Launch("three_ranks", tmp_path_factory.mktemp("three"), ranks=3)


@pytest.mark.parametrize("phase", ["all_reduce", "gather", "subgroup", "future"])
def test_the_late_rank_is_named_though_two_ranks_talked_before_the_profile(launch, phase):
    calls = rp.load(launch.folder / "late").collectives.query("rank == 0 and not warmup")
    calls = calls[calls["path"] == (phase,)]
    assert calls["late_rank"].tolist() == [2, 2, 2]
    assert calls["wait_s"].median() == pytest.approx(0.1, rel=0.2)
    assert calls["exposed_s"].median() == pytest.approx(0.1, rel=0.2)


def test_a_call_that_fails_has_no_transfer_time(launch):
    failed = collective(launch.report("failed"), "", "all_reduce")
    assert (failed["calls"], failed["timed_calls"], failed["transfer_per_step_s"]) == (3, 0, None)
