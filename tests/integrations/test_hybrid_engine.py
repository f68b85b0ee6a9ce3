"""Real two-rank HybridEngine jobs: both paths, each ZeRO stage, built before and after."""

import pytest

import rollout_prof as rp
from tests.support import Launch, assert_adds_up, paths, row

every_job = pytest.mark.parametrize(
    "job",
    [
        f"{family}-{zero}-{built}"
        for family in ("Qwen2", "Llama")
        for zero in (0, 2, 3)
        for built in ("before", "after")
    ],
)


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    return Launch("hybrid_matrix", tmp_path_factory.mktemp("matrix"))


def measured(launch, job):
    return [step for rank in launch.facts(job) for step in rank["steps"][1:]]


def test_both_paths_ran_without_a_warning(launch):
    assert launch.facts("Qwen2-0-before")[0]["containers"] == 0
    assert launch.facts("Llama-0-before")[0]["containers"] == 2
    assert "rollout-prof:" not in launch.stderr


@every_job
def test_counts_are_exact(launch, job):
    report, steps = launch.report(job), measured(launch, job)
    assert (report["steps"]["measured"], report["steps"]["warmup"]) == (3, 1)
    once_a_step = ("switch_to_generate", "rollout", "rollout/prefill", "log_probs")
    for path in (*once_a_step, "switch_to_train", "forward", "backward", "optimizer"):
        assert row(report, path, label=None)["calls"] == 6, path
    assert row(report, "rollout/decode")["calls"] == sum(step["passes"] - 1 for step in steps)
    generated = sum(sum(step["lengths"]) for step in steps)
    assert report["tokens"]["generated"] == generated
    assert report["tokens"]["padding"] == sum(4 * step["width"] for step in steps) - generated > 0
    assert report["tokens"]["prompt"] == sum(step["prompt"] for step in steps)
    assert_adds_up(report)


@every_job
def test_each_sequence_has_its_real_length(launch, job):
    sequences = rp.load(launch.folder / job).sequences
    for rank, facts in enumerate(launch.facts(job)):
        for number, step in enumerate(facts["steps"]):
            own = sequences[(sequences["rank"] == rank) & (sequences["step"] == number)]
            assert own["generated_tokens"].tolist() == step["lengths"]


@every_job
def test_rollout_time_agrees_with_the_jobs_own_clock(launch, job):
    ours = rp.load(launch.folder / job).rollouts.query("not warmup")["time_s"]
    theirs = [step["seconds"] for step in measured(launch, job)]
    assert (ours / theirs).median() == pytest.approx(1, abs=0.03)


@every_job
def test_tokens_and_losses_are_bit_identical_and_nothing_stays_patched(launch, job):
    off = launch.facts(job.rsplit("-", 1)[0] + "-off")
    for with_profile, without in zip(launch.facts(job), off, strict=True):
        assert [s["result"] for s in with_profile["steps"]] == [
            s["result"] for s in without["steps"]
        ]
        assert with_profile["patched"] == []


def test_gathers_are_where_they_happen(launch):
    per_token = launch.report("Qwen2-3-before")
    assert {"rollout/decode/param_gather", "rollout/decode/param_release"} <= paths(per_token)
    assert {"forward/param_gather", "backward/param_gather"} <= paths(per_token)
    pinned = launch.report("Llama-3-before")
    assert row(pinned, "rollout/param_gather")["calls"] == 6
    assert row(pinned, "rollout/param_release")["calls"] == 6
    assert "rollout/prefill/param_gather" not in paths(pinned)  # its weights are at hand
    assert not any("param_" in path for path in paths(launch.report("Qwen2-2-before")))


def test_a_zero3_switch_shows_its_collection_and_cache_emptying(launch):
    report = launch.report("Qwen2-3-after")
    assert row(report, "switch_to_generate/gc")["calls"] >= 6
    assert row(report, "switch_to_generate/empty_cache")["calls"] == 6
