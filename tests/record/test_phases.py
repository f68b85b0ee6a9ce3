import gc
import time

import pytest
import torch

import rollout_prof as rp
from rollout_prof.analysis.summary import summarise
from rollout_prof.record import ledger, tree
from tests.support import assert_adds_up, paths, row, slices_by_track, trace_of


def test_nested_phases_add_up_and_warm_up_stands_apart(tmp_path, clock):
    with rp.profile(tmp_path):
        for scale in (10, 1, 1):
            with rp.step():
                with rp.phase("outer"):
                    clock.sleep(1 * scale)
                    for length in range(1, 6):
                        with rp.phase("inner"):
                            clock.sleep(length * scale)
                clock.sleep(4 * scale)
    report = summarise(tmp_path)
    assert (report["steps"]["mean_s"], report["steps"]["warmup_mean_s"]) == (20, 200)
    assert report["unattributed_per_step_s"] == 4
    outer, inner = row(report, "outer"), row(report, "outer/inner")
    assert (outer["per_step_s"], outer["self_per_step_s"], outer["share"]) == (16, 1, 0.8)
    assert (inner["calls"], inner["mean_s"], inner["p50_s"], inner["p95_s"]) == (10, 3, 3, 5)
    assert inner["warmup_per_step_s"] == 150
    assert summarise(tmp_path, warmup=0)["steps"]["mean_s"] == 80


def test_a_block_that_raises_keeps_its_measurement(tmp_path, clock):
    error = KeyError("the job's own")
    with pytest.raises(KeyError) as raised, rp.profile(tmp_path), rp.step(), rp.phase("reward"):
        clock.sleep(2)
        raise error
    assert raised.value is error
    report = summarise(tmp_path)
    assert (report["steps"]["unfinished"], report["steps"]["mean_s"]) == (1, None)
    assert row(report, "reward")["per_step_s"] == 2


def test_labels_tell_phases_apart_and_pass_to_children(tmp_path, clock):
    with rp.profile(tmp_path):
        for label, seconds in (("regex", 1), ("judge", 5)):
            with rp.phase("reward", label=label), rp.phase("parse"):
                clock.sleep(seconds)
    report = summarise(tmp_path)
    assert row(report, "reward", "judge")["per_step_s"] == 5
    assert row(report, "reward/parse", "regex")["labels"] == ["regex", None]


def test_functions_decorated_before_the_profile(tmp_path, clock):
    @rp.phase("recurse")
    def recurse(depth):
        clock.sleep(1)
        return depth and recurse(depth - 1) + 1

    @rp.phase("data_load")
    def batches():
        for _ in range(2):
            clock.sleep(3)
            yield (yield "first")

    with rp.profile(tmp_path):
        assert recurse(1) == 1
        loader = batches()
        assert next(loader) == "first"
        clock.sleep(100)
        assert loader.send("echo") == "echo"
        loader.close()
    report = summarise(tmp_path)
    assert recurse.__name__ == "recurse"
    assert row(report, "recurse/recurse")["per_step_s"] == 1
    assert row(report, "data_load")["per_step_s"] == 3


def test_a_phase_round_many_steps_is_split_among_them(tmp_path, clock):
    with rp.profile(tmp_path), rp.phase("epoch"):
        for _ in range(3):
            clock.sleep(7)
            with rp.step(), rp.phase("work"):
                clock.sleep(2)
    report = summarise(tmp_path)
    assert row(report, "epoch")["per_step_s"] == row(report, "epoch/work")["per_step_s"] == 2
    assert report["steps"]["between_s"] == 7
    assert_adds_up(report)


def test_phases_closed_out_of_order_or_never(tmp_path, clock):
    early, first, second = rp.phase("early"), rp.phase("first"), rp.phase("second")
    early.__enter__()
    with rp.profile(tmp_path):
        early.__exit__(None, None, None)
        first.__enter__()
        second.__enter__()
        clock.sleep(1)
        first.__exit__(None, None, None)
        second.__exit__(None, None, None)
        rp.phase("left open").__enter__()
        clock.sleep(2)
    report = summarise(tmp_path)
    assert paths(report) == {"first", "first/second", "left open"}
    assert row(report, "left open")["per_step_s"] == 2
    assert_adds_up(report)


def test_totals_stay_exact_past_the_limit_on_spans(tmp_path, clock, monkeypatch):
    monkeypatch.setattr(ledger, "MAX_SPANS", 10)
    with rp.profile(tmp_path):
        for _ in range(1000):
            with rp.phase("token"):
                clock.sleep(0.5)
    token = row(summarise(tmp_path), "token")
    assert (token["calls"], token["per_step_s"], token["sampled_calls"]) == (1000, 500, 10)


def test_too_many_distinct_phases_warn_once(tmp_path, clock, monkeypatch, caplog):
    monkeypatch.setattr(tree, "MAX_NODES", 20)
    with rp.profile(tmp_path), rp.phase("serve"):
        for request in range(100):
            with rp.phase(f"request {request}"):
                clock.sleep(1)
    report = summarise(tmp_path)
    assert len(caplog.records) == 1
    assert "distinct phases" in report["warnings"][0]
    assert (len(report["phases"]), row(report, "serve")["self_per_step_s"]) == (19, 82)


def test_attributes_reach_the_trace_as_plain_data(tmp_path):
    class Hostile:
        def __repr__(self):
            raise AssertionError

    odd = {"loss": float("nan"), "tensor": torch.ones(1), "thing": Hostile(), "shape": (2, 3)}
    with rp.profile(tmp_path / "run"):
        for number in range(5):
            with rp.phase("reward", number=number, **odd):
                pass
    spans = slices_by_track(trace_of(tmp_path / "run", tmp_path / "t.json"))[
        "trainer rank 0", "host"
    ]
    stored = {"loss": "nan", "tensor": "<Tensor>", "thing": "<Hostile>", "shape": [2, 3]}
    rewards = [span["args"] for span in spans if span["name"] == "reward"]
    assert rewards == [{"number": number, **stored} for number in range(5)]


def test_garbage_collection_is_a_phase(tmp_path):
    with rp.profile(tmp_path), rp.phase("switch"):
        start = time.perf_counter()
        gc.collect()
        seconds = time.perf_counter() - start
    collection = row(summarise(tmp_path), "switch/gc")
    assert (
        0.5 * seconds < collection["per_step_s"] <= row(summarise(tmp_path), "switch")["per_step_s"]
    )


def test_resident_memory_by_phase(tmp_path):
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # forget earlier tests' peak
    with rp.profile(tmp_path):
        with rp.phase("outer"), rp.phase("spike"):
            torch.ones(50_000_000)
        with rp.phase("keep"):
            kept = torch.ones(20_000_000)
    report = summarise(tmp_path)
    spike, keep = row(report, "outer/spike"), row(report, "keep")
    assert (report["memory"]["kind"], report["memory"]["path"]) == ("resident", ["outer", "spike"])
    assert (spike["memory_peak_exact"], keep["memory_peak_exact"]) == (True, False)
    assert spike["memory_peak_bytes"] - keep["memory_peak_bytes"] == pytest.approx(120e6, rel=0.1)
    assert keep["memory_growth_bytes"] == pytest.approx(kept.nbytes, rel=0.1)
