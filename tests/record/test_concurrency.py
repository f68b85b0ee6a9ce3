import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import rollout_prof as rp
from rollout_prof.analysis.summary import summarise
from tests.support import assert_adds_up, assert_perfetto_reads, paths, row, trace_of


def test_a_thread_counts_only_for_what_outlasts_the_work_beside_it(tmp_path, clock):
    began, may_end = threading.Event(), threading.Event()

    @rp.phase("reward")
    def judge():
        began.set()
        may_end.wait()

    with rp.profile(tmp_path), rp.step():
        thread = threading.Thread(target=judge)
        thread.start()
        began.wait()
        with rp.phase("log_probs"):
            clock.sleep(3)
        clock.sleep(2)
        may_end.set()
        thread.join()
        clock.sleep(1)
    report = summarise(tmp_path, warmup=0)
    reward = row(report, "reward")
    assert (reward["per_step_s"], reward["self_per_step_s"]) == (5, 2)
    assert (reward["overlapped_per_step_s"], report["unattributed_per_step_s"]) == (3, 1)
    assert_adds_up(report)


def test_overlapping_tasks_nest_under_what_started_them(tmp_path):
    @rp.phase("tool_call")
    async def call(seconds):
        async with rp.phase("http"):
            await asyncio.sleep(seconds)

    async def episodes():
        with rp.phase("episodes"):
            await asyncio.gather(*(call(0.05 + n / 10_000) for n in range(200)))

    with rp.profile(tmp_path / "run"), rp.step(), rp.phase("rollout"):
        asyncio.run(episodes())
    report = summarise(tmp_path / "run", warmup=0)
    http = row(report, "rollout/episodes/tool_call/http")
    assert http["calls"] == 200
    assert http["per_step_s"] >= 200 * 0.05
    assert 0.05 <= http["self_per_step_s"] <= report["steps"]["mean_s"]
    assert_adds_up(report, tolerance=1e-4)
    trace_of(tmp_path / "run", tmp_path / "trace.json")
    assert_perfetto_reads(tmp_path / "trace.json")


def test_a_training_loop_in_a_task_is_the_timeline(tmp_path, clock):
    async def judge():
        with rp.phase("reward"):
            await asyncio.sleep(0)

    async def train():
        with rp.step():
            background = asyncio.create_task(judge())
            with rp.phase("update"):
                await asyncio.sleep(0)
                clock.sleep(2)
                await background

    with rp.profile(tmp_path):
        asyncio.run(train())
    report = summarise(tmp_path, warmup=0)
    assert paths(report) == {"update", "reward"}
    assert (row(report, "update")["self_per_step_s"], row(report, "reward")["self_per_step_s"]) == (
        2,
        0,
    )


def test_a_training_loop_in_another_thread_is_the_timeline(tmp_path, clock):
    def train():
        with rp.step(), rp.phase("update"):
            clock.sleep(2)

    with rp.profile(tmp_path), ThreadPoolExecutor(1) as pool:
        pool.submit(train).result()
    update = row(summarise(tmp_path, warmup=0), "update")
    assert (update["self_per_step_s"], update["overlapped_per_step_s"]) == (2, 0)


def test_many_threads_lose_no_call_while_the_collector_runs(tmp_path):
    def spans(_):
        for _ in range(2000):
            with rp.phase("outer"), rp.phase("inner"):
                pass

    with rp.profile(tmp_path), ThreadPoolExecutor(8) as pool:
        results = pool.map(spans, range(8))
        for _ in range(20):
            spans(None)
            time.sleep(0.02)
        list(results)
    report = summarise(tmp_path)
    assert row(report, "outer")["calls"] == row(report, "outer/inner")["calls"] == 28 * 2000
    assert report["unattributed_per_step_s"] < report["steps"]["basis_mean_s"]
    assert_adds_up(report, tolerance=1e-3)
    assert row(report, "outer")["sampled_calls"] == pytest.approx(28 * 2000)
