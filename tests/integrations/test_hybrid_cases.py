from collections import Counter

import pytest

import rollout_prof as rp
from tests.support import Launch, assert_adds_up, calls_by_op, collective, paths, row


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    return Launch("hybrid_cases", tmp_path_factory.mktemp("cases"))


@pytest.mark.parametrize(
    "case", ["plain", "pad_is_end", "several_ends", "dictionary", "own_criteria"]
)
def test_responses_of_4_and_64_tokens(launch, case):
    tokens = launch.report(f"padding-{case}", warmup=0)["tokens"]
    assert (tokens["generated"], tokens["padding"], tokens["prompt"]) == (2 * 68, 2 * 60, 2 * 10)


def test_gradient_accumulation_is_one_step_one_switch_and_one_update(launch):
    report = launch.report("accumulation")
    assert report["steps"]["measured"] == 2
    for path in ("switch_to_generate", "switch_to_train", "optimizer"):
        assert row(report, path)["calls_per_step"] == 1
    assert (
        row(report, "forward")["calls_per_step"] == row(report, "backward")["calls_per_step"] == 4
    )


def test_without_rollouts_each_real_update_ends_a_step(launch):
    report = launch.report("no_rollouts")
    assert (report["steps"]["measured"], report["steps"]["unfinished"]) == (2, 0)
    assert row(report, "update/backward")["calls_per_step"] == 4
    assert "optimizer/optimizer" not in paths(report)


def test_the_memory_peak_goes_to_the_gather_before_generation(launch):
    report, weights = (
        launch.report("memory_peak", warmup=0),
        launch.facts("memory_peak")[0]["bytes"],
    )
    gather = row(report, "param_gather")
    assert gather["memory_peak_exact"]
    assert gather["memory_growth_bytes"] > 0.9 * weights
    assert gather["memory_peak_bytes"] > 0.95 * report["memory"]["peak_bytes"]
    assert report["memory"]["path"] == ["param_gather"]


def test_several_engines_are_told_apart(launch):
    report = launch.report("several_engines")
    assert report["steps"]["measured"] == 2

    def labels(path):
        return {p["label"] for p in report["phases"] if p["path"] == path.split("/")}

    actor, reference = "Qwen2ForCausalLM", "Qwen2ForCausalLM#2"
    assert labels("rollout") == labels("rollout/decode") == {actor}
    assert labels("log_probs") == {actor, reference}
    assert labels("optimizer") == labels("backward") == {actor, "critic"}
    assert not any(path.startswith("reward/") for path in paths(report))
    assert_adds_up(report)


def test_lora_and_the_inference_cache(launch):
    report = launch.report("lora_and_cache")
    for name in ("lora_fuse", "lora_unfuse", "cache_acquire", "cache_release", "empty_cache"):
        assert row(report, f"rollout/{name}")["calls"] == 2
    assert all(facts["on"] == facts["off"] for facts in launch.facts("lora_and_cache"))


def test_containers_without_pinning_gather_for_every_token(launch):
    assert row(launch.report("unpinned"), "rollout/decode/param_gather")["calls_per_step"] >= 3 * 2


def test_a_peft_model_has_its_passes_counted_once(launch):
    report = launch.report("peft")
    assert [row(report, p)["calls"] for p in ("rollout", "rollout/prefill", "rollout/decode")] == [
        2,
        2,
        6,
    ]
    assert row(report, "forward")["calls"] == row(report, "switch_to_train")["calls"] == 2
    assert report["tokens"]["generated"] == 2 * 4 * 4


def test_checkpoints_are_timed_and_hold_nothing_of_ours(launch):
    assert row(launch.report("checkpoint"), "checkpoint")["calls"] == 2
    assert not launch.facts("checkpoint")[0]["mentions_us"]


def test_tensor_parallel_ranks_count_a_shared_response_once(launch):
    assert launch.report("tensor_parallel", warmup=0)["tokens"]["generated"] == 4 * 5
    assert len(rp.load(launch.folder / "tensor_parallel").sequences) == 4


def test_an_unwritable_directory_warns_once_a_rank_and_the_job_trains(launch):
    assert launch.stderr.count("rollout-prof:") == 2
    assert launch.stderr.count("cannot write /dev/null/run") == 2
    assert all(facts["on"] == facts["off"] for facts in launch.facts("unwritable"))


def test_the_jobs_exception_passes_through(launch):
    for facts in launch.facts("job_raises"):
        assert "no_such_option" in facts["error"]
        assert (facts["context"], facts["patched"]) == ("None", [])
    steps = launch.report("job_raises")["steps"]
    assert (steps["warmup"], steps["measured"], steps["unfinished"]) == (1, 1, 1)


def test_zero3_collectives_equal_torch_profilers_and_none_is_added(launch):
    report, ranks = launch.report("zero3", warmup=0), launch.facts("zero3")
    assert all(facts["on"] == facts["off"] for facts in ranks)
    assert calls_by_op(report) == Counter(ranks[0]["on"][1]) + Counter(ranks[1]["on"][1])
    # The two ranks' shards make the whole model, once in each pass.
    for path, passes in (("forward", 2), ("rollout/prefill", 2), ("rollout/decode", 6)):
        gathers = collective(report, f"{path}/param_gather", "all_gather")
        assert gathers["bytes_by_dtype"] == {"float32": passes * ranks[0]["bytes"]}
        assert gathers["transfer_per_step_s"] > 0


def test_quantised_gathers_are_int8_with_their_scales(launch):
    gathers = collective(launch.report("quantised"), "", "all_gather")
    assert gathers["bytes_by_dtype"] == {"int8": 32 * 64, "float32": 2 * 4}


def test_a_critics_own_method_is_a_pass_and_a_judges_tokens_are_not_the_policys(launch):
    report = launch.report("value_model")
    assert (
        row(report, "log_probs", "Critic")["calls"]
        == row(report, "forward", "Critic")["calls"]
        == 2
    )
    assert row(report, "reward/rollout")["calls"] == 2
    assert (report["tokens"]["generated"], report["rollouts"]["calls"]) == (2 * 4 * 4, 2)
