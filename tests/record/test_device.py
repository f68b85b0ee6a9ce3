"""The event timer, against the simulated device. Its fixture fails a test on any violation."""

import threading

import pytest
import torch

import rollout_prof as rp
from rollout_prof.analysis.summary import summarise
from rollout_prof.record import device as timer
from tests.simulated_device import SimulatedDevice
from tests.support import assert_adds_up, row, slices_by_track, trace_of


def about(seconds):
    return pytest.approx(seconds, rel=2e-4, abs=1e-6)  # the device's clock drifts


@pytest.mark.parametrize("hip", [False, True])
def test_a_phase_takes_the_time_of_its_work_not_of_queueing_it(tmp_path, clock, device, hip):
    torch.version.hip = "7.0" if hip else None
    with rp.profile(tmp_path):
        for _ in range(3):
            with rp.step():
                with rp.phase("forward"):
                    device.launch(0.3)
                    clock.sleep(0.001)
                with rp.phase("reward"):
                    clock.sleep(0.499)
    report = summarise(tmp_path)
    forward, reward = row(report, "forward"), row(report, "reward")
    assert report["processes"][0]["timer"] == ("hip" if hip else "cuda")
    assert (forward["per_step_s"], forward["host_per_step_s"]) == (about(0.3), about(0.001))
    assert (reward["per_step_s"], reward["host_per_step_s"]) == (about(0.2), about(0.499))
    assert_adds_up(report)


def test_metrics_wait_for_nothing(tmp_path, clock, device):
    with rp.profile(tmp_path):
        for _ in range(3):
            with rp.step(), rp.phase("rollout"):
                device.launch(1)
                rp.sequences([1], device.tensor([7]))
        started = clock.now
        assert rp.metrics() == {}
        assert clock.now == started
        clock.sleep(2.5)
        metrics = rp.metrics()
    assert (metrics["rollout_prof/step"], metrics["rollout_prof/tokens/generated"]) == (1, 7)
    assert metrics["rollout_prof/phase/rollout_s"] == about(1)


def test_short_spans_stay_precise_and_aligned_after_a_day(tmp_path, clock, device):
    with rp.profile(tmp_path / "run"):
        for _ in range(24):
            clock.sleep(3600)
            with rp.step():
                for _ in range(3):
                    with rp.phase("decode"):
                        device.launch(20e-6)
            device.wait()
    decode = row(summarise(tmp_path / "run"), "decode")
    assert (decode["p50_s"], decode["p95_s"]) == (pytest.approx(20e-6, rel=0.01),) * 2
    tracks = slices_by_track(trace_of(tmp_path / "run", tmp_path / "trace.json"))
    host, on_device = (tracks["trainer rank 0", name] for name in ("host", "device"))
    # By now the clocks are 7 s apart. The first span of a step met an idle device.
    assert on_device[-3]["ts"] == pytest.approx(host[-3]["ts"], abs=5)


def test_events_are_reused_and_one_query_serves_many(tmp_path, device):
    with rp.profile(tmp_path):
        for _ in range(50):
            with rp.step(), rp.phase("rollout"):
                for _ in range(20):
                    with rp.phase("decode"):
                        device.launch(0.01)
                        device.wait()
    assert device.calls["Event"] < 50
    assert device.calls["query"] < device.calls["record"] / 10
    assert device.polling_threads == {threading.get_ident()}


def test_a_side_stream_is_shown_beside_the_step(tmp_path, clock, device):
    side = torch.cuda.Stream()
    with rp.profile(tmp_path), rp.step():
        with torch.cuda.stream(side), rp.phase("prefetch"), rp.phase("copy"):
            device.launch(5)
        with rp.phase("forward"):
            device.launch(3)
        with rp.phase("wait"):
            torch.cuda.current_stream().wait_stream(side)
    report = summarise(tmp_path, warmup=0)
    copy = row(report, "prefetch/copy")
    assert (copy["per_step_s"], copy["self_per_step_s"]) == (about(5), 0)
    assert (row(report, "wait")["per_step_s"], report["steps"]["mean_s"]) == (about(2), about(5))
    assert_adds_up(report)


def test_a_job_that_lives_on_its_own_stream(tmp_path, device):
    with rp.profile(tmp_path), torch.cuda.stream(torch.cuda.Stream()), rp.step(), rp.phase("work"):
        device.launch(2)
    assert row(summarise(tmp_path, warmup=0), "work")["self_per_step_s"] == about(2)


def test_nothing_touches_the_device_during_capture(tmp_path, clock, device):
    def from_another_thread():
        with rp.phase("reward"):
            rp.metrics()

    graph = torch.cuda.CUDAGraph()
    with rp.profile(tmp_path), rp.step():
        with rp.phase("earlier"):
            device.launch(1)
        with torch.cuda.graph(graph), rp.phase("captured"):
            device.launch(2)
            clock.sleep(0.5)
            rp.metrics()
            thread = threading.Thread(target=from_another_thread)
            thread.start()
            thread.join()
        with rp.phase("replay"):
            graph.replay()
    report = summarise(tmp_path, warmup=0)
    captured = row(report, "graph_capture/captured")
    assert (captured["per_step_s"], captured["host_per_step_s"]) == (None, 0.5)
    assert row(report, "graph_capture")["per_step_s"] == about(0.5)
    assert row(report, "replay")["per_step_s"] == about(2)
    assert "not measured on the device" in report["warnings"][0]


def test_edges_wait_for_a_capture_on_another_stream_to_end(tmp_path, device):
    graph = torch.cuda.CUDAGraph()
    with rp.profile(tmp_path):
        with rp.step(), rp.phase("work"):
            device.launch(1)
            with torch.cuda.stream(torch.cuda.Stream()):
                graph.capture_begin()
        graph.capture_end()
    assert row(summarise(tmp_path, warmup=0), "work")["per_step_s"] == about(1)


def test_the_device_is_found_once_the_job_has_made_its_context(tmp_path, clock, monkeypatch):
    device = SimulatedDevice(clock=clock).install(lambda *a: monkeypatch.setattr(*a, raising=False))
    with rp.profile(tmp_path):
        device.initialized = True  # as after asking for the device's name
        for _ in range(10):
            with rp.phase("work"):
                clock.sleep(0.1)
        assert not device.calls
        device.index = 1
        device.launch(0)
        for _ in range(2):
            with rp.step(), rp.phase("work"):
                device.launch(2)
    assert device.violations == []
    assert row(summarise(tmp_path), "work")["per_step_s"] == about(2)


def test_a_job_that_changes_device_after_the_profile_began(tmp_path, device):
    with rp.profile(tmp_path):
        device.index = 1
        for _ in range(2):
            with rp.step(), rp.phase("work"):
                device.launch(2)
    assert row(summarise(tmp_path), "work")["per_step_s"] == about(2)


def test_pending_events_are_capped(tmp_path, device, monkeypatch, caplog):
    monkeypatch.setattr(timer, "MAX_PENDING", 100)
    with rp.profile(tmp_path), rp.step(), rp.phase("rollout"):
        for _ in range(1000):
            with rp.phase("decode"):
                device.launch(0.001)
    report = summarise(tmp_path, warmup=0)
    assert device.calls["Event"] <= 110
    assert len(caplog.records) == 1
    assert row(report, "rollout")["per_step_s"] == about(1)
    decode = row(report, "rollout/decode")
    assert (decode["calls"], decode["mean_s"]) == (1000, about(0.001))
    assert any("calls are not measured on the device" in text for text in report["warnings"])


def test_a_long_backward_on_autograds_thread_keeps_its_times(tmp_path, device, monkeypatch):
    def gather_many_times(gradient):
        for _ in range(200):
            with rp.phase("param_gather"):
                device.launch(0.01)
                device.wait()

    monkeypatch.setattr(timer, "MAX_PENDING", 200)
    device.run_autograd_on_its_own_thread(monkeypatch.setattr)
    weight = torch.ones(1, requires_grad=True)
    weight.register_hook(gather_many_times)
    with rp.profile(tmp_path), rp.step():
        weight.sum().backward()
    report = summarise(tmp_path, warmup=0)
    assert (report["warnings"], row(report, "backward/param_gather")["per_step_s"]) == (
        [],
        about(2),
    )


def test_stop_gives_up_on_a_hung_device(tmp_path, clock, device):
    with rp.profile(tmp_path):
        with rp.step(), rp.phase("forward"):
            device.launch(1e6)
        started = clock.now
    assert clock.now - started < 11e9
    assert any("host's clock" in text for text in summarise(tmp_path, warmup=0)["warnings"])


def test_a_failing_device_warns_once_and_the_host_clock_goes_on(
    tmp_path, clock, device, monkeypatch, caplog
):
    with rp.profile(tmp_path):
        monkeypatch.setattr(torch.cuda.Event, "query", lambda event: 1 / 0)
        for _ in range(3):
            with rp.step(), rp.phase("work"):
                clock.sleep(1)
    report = summarise(tmp_path)
    assert len(caplog.records) == 1
    assert row(report, "work")["host_per_step_s"] == 1
    assert any("host's clock" in text for text in report["warnings"])


def test_allocator_peaks_are_exact_only_where_the_mark_rose(tmp_path, device):
    with rp.profile(tmp_path), rp.step():
        for name, spike, kept in (("param_gather", 900, 500), ("forward", 100, 50)):
            with rp.phase(name):
                device.allocate(spike)
                device.allocate(kept - spike)
    report = summarise(tmp_path, warmup=0)
    figures = ("memory_peak_bytes", "memory_peak_exact", "memory_growth_bytes")
    assert [row(report, "param_gather")[name] for name in figures] == [900, True, 500]
    assert [row(report, "forward")[name] for name in figures] == [550, False, 50]
    assert (report["memory"]["path"], report["memory"]["reserved_bytes"]) == (
        ["param_gather"],
        1800,
    )


def test_the_simulated_device_is_strict(clock):
    device = SimulatedDevice(clock=clock)
    with pytest.MonkeyPatch.context() as patch:
        device.install(lambda *what: patch.setattr(*what, raising=False))
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        device.launch(1)
        start.record()
        end.record()
        for misuse in (
            torch.cuda.synchronize,
            end.synchronize,
            lambda: start.elapsed_time(end),
            device.tensor([1]).tolist,
            device.tensor([1]).to("cpu", non_blocking=True).tolist,
            lambda: (torch.cuda.CUDAGraph().capture_begin(), end.query()),
        ):
            with pytest.raises(RuntimeError):
                misuse()
    assert len(device.violations) == 6
