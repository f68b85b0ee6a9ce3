"""`HybridEngineRollout`, against its own `get_last_profile()`."""

import numpy as np
import pytest

import rollout_prof as rp
from tests.support import Launch, assert_adds_up, paths, row

BATCHED = ["batched", "samples", "zero3", "containers"]
CONTINUOUS = ["continuous", "aligned"]

TIMES = {
    "total_ms": "time_s",
    "prompt_expansion_ms": "prompt_expansion_s",
    "generation_ms": "generation_s",
    "prefill_forward_ms": "prefill_s",
    "decode_forward_ms": "decode_s",
    "generation_overhead_ms": "generation_overhead_s",
    "post_processing_ms": "post_process_s",
    "graph_capture_ms": "graph_capture_s",
    "scheduler_overhead_ms": "schedule_s",
    "cache_management_overhead_ms": "cache_manage_s",
}
COUNTS = {
    "num_prefill_forwards": "prefill_calls",
    "num_decode_forwards": "decode_calls",
    "num_graph_captures": "graph_captures",
    "batch_size": "prompts",
    "prompt_length": "prompt_width",
    "response_length": "response_width",
    "active_batch_size": "peak_running",
    "continuous_batch_size": "slots",
}
DERIVED = {"num_generated_tokens", "tokens_per_second", "num_samples_per_prompt"}


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    return Launch("hybrid_rollout", tmp_path_factory.mktemp("rollout"))


def calls(launch, scenario):
    """Our row beside what the job saw, for every call on every rank."""
    ours = rp.load(launch.folder / scenario).rollouts.to_dict("records")
    seen = [call for facts in launch.facts(scenario) for call in facts["on"]]
    return list(zip(ours, seen, strict=True))


def test_nothing_warned(launch):
    assert "rollout-prof:" not in launch.stderr


@pytest.mark.parametrize("scenario", [*BATCHED, *CONTINUOUS, "continuous_graph"])
def test_every_count_agrees(launch, scenario):
    for ours, seen in calls(launch, scenario):
        theirs = seen["theirs"]
        assert set(theirs) - {"generation_strategy"} <= {*TIMES, *COUNTS, *DERIVED}
        assert {name: ours[COUNTS[name]] for name in COUNTS.keys() & theirs} == {
            name: theirs[name] for name in COUNTS.keys() & theirs
        }
        assert ours["sequences"] == ours["prompts"] * theirs["num_samples_per_prompt"]
        assert ours["generated_tokens"] == sum(seen["lengths"])
        assert ours["prompt_tokens"] == seen["prompt"]
        # DeepSpeed's batched count includes padding.
        padding = ours["padding_tokens"] if scenario in BATCHED else 0
        assert ours["generated_tokens"] + padding == theirs["num_generated_tokens"]


@pytest.mark.parametrize("scenario", BATCHED + CONTINUOUS)
def test_every_time_agrees(launch, scenario):
    pairs = calls(launch, scenario)
    for _, seen in pairs if scenario in BATCHED else ():
        # DeepSpeed starts a pass's clock after ZeRO-3's hooks have launched its first gather.
        first, *later = seen["hooks_ms"]
        seen["theirs"]["prefill_forward_ms"] += first
        seen["theirs"]["decode_forward_ms"] += sum(later)
        seen["theirs"]["generation_overhead_ms"] -= first + sum(later)
    total_ms = np.median([seen["theirs"]["total_ms"] for _, seen in pairs])
    for name in TIMES.keys() & pairs[0][1]["theirs"]:
        ours = np.nan_to_num([mine[TIMES[name]] * 1000 for mine, _ in pairs])
        theirs = np.array([seen["theirs"][name] for _, seen in pairs])
        # Each clock's own calls fall inside or outside the other's spans.
        slack_ms = 0.05 * np.median(theirs) + 0.02 * total_ms
        if name == "generation_overhead_ms":  # a remainder, which takes on the passes' error
            slack_ms = 0.07 * total_ms
        assert abs(np.median(ours - theirs)) <= slack_ms, name
        assert np.all(ours > 0) or not np.all(theirs > 0), name


@pytest.mark.parametrize("scenario", BATCHED + CONTINUOUS)
def test_tokens_are_the_same_and_nothing_stays_patched(launch, scenario):
    for facts in launch.facts(scenario):
        assert [call["tokens"] for call in facts["on"]] == [call["tokens"] for call in facts["off"]]
        assert facts["patched"] == []
    report = launch.report(scenario)
    assert row(report, "rollout")["calls"] == row(report, "weight_sync")["calls"] == 8
    assert_adds_up(report)


def test_time_to_first_token_and_time_a_token(launch):
    for ours, _ in calls(launch, "batched"):
        assert ours["prefill_s"] < ours["first_token_s"] < ours["time_s"] - ours["decode_s"]
        assert 0 < ours["per_token_p50_s"] <= ours["per_token_p95_s"] < ours["time_s"]


@pytest.mark.parametrize("scenario", ["graph", "continuous_graph", "engine_graph"])
def test_replayed_graphs_are_decode_passes_and_capture_touches_no_event(launch, scenario):
    assert all(facts["violations"] == [] for facts in launch.facts(scenario))
    report = launch.report(scenario, warmup=0)
    assert any(path.endswith("/graph_capture") for path in paths(report))
    assert not any("graph_capture/" in path for path in paths(report))
    assert row(launch.report(scenario), "rollout/decode")["p50_s"] == pytest.approx(0.02, rel=0.1)
    assert_adds_up(report)


def test_each_replay_counts(launch):
    assert {ours["decode_calls"] for ours, _ in calls(launch, "graph")} <= {0, 15}
    report = launch.report("engine_graph", warmup=0)
    assert row(report, "rollout/decode")["calls"] == 2 * 2 * 4
    assert row(report, "rollout/decode/graph_capture")["calls"] == 2 * 4
    assert rp.load(launch.folder / "engine_graph").rollouts["graph_captures"].tolist() == [4, 0] * 2
