import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import rollout_prof as rp
from rollout_prof.analysis.summary import summarise
from rollout_prof.record.phase import Phase
from tests.support import assert_adds_up, paths, row


@pytest.fixture
def play(clock):
    """Runs each named phase for one second."""

    def run(names):
        for name in names.split():
            with rp.phase(name):
                clock.sleep(1)

    return run


def lengths(folder):
    steps = rp.load(folder).steps
    return list(zip(steps["step"], steps["time_s"], steps["kind"], strict=True))


def test_an_inferred_step_runs_from_switch_to_switch(tmp_path, clock, play):
    with rp.profile(tmp_path):
        play("data_load")
        for _ in range(3):
            play(
                "switch_to_generate rollout rollout switch_to_train optimizer optimizer checkpoint"
            )
        clock.sleep(60)
    assert lengths(tmp_path) == [(0, 7, "warmup"), (1, 7, "measured"), (2, 7, "measured")]


@pytest.mark.parametrize("on_device", [False, True])
def test_what_follows_the_loop_is_no_part_of_the_last_step(
    request, tmp_path, clock, play, on_device
):
    if on_device:
        request.getfixturevalue("device")
    with rp.profile(tmp_path):
        for _ in range(3):
            play("rollout optimizer log log log log")
        clock.sleep(60)
        gc.collect()
        play("checkpoint")
    report = summarise(tmp_path)
    assert report["steps"]["p95_s"] == pytest.approx(6, rel=1e-3)
    assert row(report, "log")["calls"] == 8
    assert paths(report) == {"rollout", "optimizer", "log"}
    assert [phase["path"] for phase in report["outside_steps"]] == [["gc"], ["checkpoint"]]


def test_a_step_cut_short_is_unfinished(tmp_path, play):
    with pytest.raises(KeyboardInterrupt), rp.profile(tmp_path / "interrupted"):
        play("rollout optimizer optimizer rollout optimizer")
        raise KeyboardInterrupt
    with rp.profile(tmp_path / "no_rollout"):
        play("rollout optimizer switch_to_generate forward optimizer")
    for run in ("interrupted", "no_rollout"):
        assert [kind for *_, kind in lengths(tmp_path / run)] == ["warmup", "unfinished"]


def test_rollouts_in_a_worker_thread_begin_steps(tmp_path, play):
    with rp.profile(tmp_path), ThreadPoolExecutor(1) as pool:
        for _ in range(2):
            pool.submit(play, "rollout").result()
            play("optimizer optimizer")
    assert lengths(tmp_path) == [(0, 3, "warmup"), (1, 3, "measured")]


def test_an_exception_that_cannot_be_written_to_passes_through(tmp_path):
    @dataclass(frozen=True)
    class Frozen(Exception):
        pass

    with pytest.raises(Frozen), rp.profile(tmp_path), rp.step(), rp.phase("work"):
        raise Frozen


def test_a_step_may_begin_inside_a_users_phase(tmp_path, clock, play):
    with rp.profile(tmp_path):
        for _ in range(3):
            with rp.phase("experience"):
                play("rollout reward")
            play("optimizer")
    report = summarise(tmp_path)
    assert (row(report, "experience")["calls"], row(report, "experience")["per_step_s"]) == (2, 2)
    assert_adds_up(report)


def test_without_rollouts_each_update_ends_a_step(tmp_path, play):
    with rp.profile(tmp_path):
        for _ in range(3):
            play("forward backward optimizer")
        play("checkpoint")
    assert lengths(tmp_path) == [(0, 3, "warmup"), (1, 3, "measured"), (2, 3, "measured")]
    assert [phase["path"] for phase in summarise(tmp_path)["outside_steps"]] == [["checkpoint"]]


def test_a_second_engines_update_and_a_validation_start_no_step(tmp_path, play):
    with rp.profile(tmp_path):
        for _ in range(2):
            play("rollout optimizer switch_to_train optimizer")
            with rp.phase("validation"):
                play("switch_to_generate rollout")
    assert lengths(tmp_path) == [(0, 6, "warmup"), (1, 6, "measured")]


def test_marked_steps_override_inferred_ones_and_take_numbers(tmp_path, play):
    with rp.profile(tmp_path):
        play("rollout optimizer rollout")
        with rp.step(np.int64(100)):
            play("rollout optimizer rollout")
        with rp.step(), rp.step(7):
            play("rollout")
    assert lengths(tmp_path) == [(100, 3, "warmup"), (101, 1, "measured")]


def test_per_module_spans_are_kept_in_whole_steps(tmp_path, clock):
    gather = Phase("param_gather", automatic=True, per_module=True)
    with rp.profile(tmp_path):
        for _ in range(150):
            with rp.step():
                for _ in range(3):
                    with gather:
                        clock.sleep(1)
    found = row(summarise(tmp_path), "param_gather")
    assert (found["calls"], found["sampled_calls"], found["per_step_s"]) == (3 * 149, 3 * 20, 3)


def test_metrics_describe_the_latest_finished_step(tmp_path, clock, play):
    with rp.profile(tmp_path):
        with rp.step(5):
            assert rp.metrics() == {}
            with rp.phase("rollout", label="vllm"):
                play("decode decode")
                rp.sequences([3, 4], [10, 20])
            clock.sleep(1)
        with rp.step():
            metrics = rp.metrics()
    assert metrics.pop("rollout_prof/memory/peak_bytes") > 0
    assert metrics == {
        "rollout_prof/step": 5,
        "rollout_prof/step_s": 3,
        "rollout_prof/unattributed_s": 1,
        "rollout_prof/phase/rollout[vllm]_s": 2,
        "rollout_prof/phase/rollout[vllm]/decode_s": 2,
        "rollout_prof/tokens/prompt": 7,
        "rollout_prof/tokens/generated": 30,
        "rollout_prof/tokens/generated_per_s": 15,
    }
    assert all(type(value) is float for value in metrics.values())


@pytest.mark.parametrize(
    "container", [list, tuple, iter, np.array, torch.tensor, lambda v: list(torch.tensor(v))]
)
def test_sequences_from_an_unknown_generator(tmp_path, play, container):
    with rp.profile(tmp_path), rp.step():
        play("rollout")
        rp.sequences(container([8, 8]), container([4, 64]))
    report = summarise(tmp_path, warmup=0)
    assert report["tokens"] == {
        "prompt": 16,
        "generated": 68,
        "padding": None,
        "generated_per_s": 68,
    }
    assert report["rollouts"]["per_token_s"] is None
    assert rp.load(tmp_path).rollouts["generated_tokens"].tolist() == [68]


@pytest.mark.parametrize("bad", [[1], [1, -2], [1, 2.5], ["secret prompt", "x"], None, [[1], [2]]])
def test_bad_lengths_warn_once_and_count_nothing(tmp_path, caplog, bad):
    with rp.profile(tmp_path):
        rp.sequences([1, 2], bad)
        rp.sequences([1, 2], bad)
    assert len(caplog.records) == 1
    assert "secret" not in caplog.text
    assert summarise(tmp_path)["tokens"]["generated"] is None
