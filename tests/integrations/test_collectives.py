"""Waiting and transfer, on two real ranks of which rank 1 is 200 ms late."""

import pytest

import rollout_prof as rp
from tests.support import (
    Launch,
    assert_adds_up,
    assert_perfetto_reads,
    cli,
    collective,
    row,
    slices_by_track,
    trace_of,
)


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    return Launch("collectives", tmp_path_factory.mktemp("collectives"))


def calls(launch, scenario, path=None, op=None):
    found = rp.load(launch.folder / scenario).collectives.query("not warmup")
    found = found if path is None else found[found["path"] == tuple(path.split("/"))]
    return found if op is None else found[found["op"] == op]


def by_rank(found, column):
    return found.groupby("rank")[column].median().tolist()


def test_the_delay_is_the_other_ranks_waiting_and_transfer_does_not_grow(launch):
    delayed, on_time = (calls(launch, "delayed", p, "all_gather") for p in ("blocking", "on_time"))
    assert by_rank(delayed, "wait_s") == [pytest.approx(0.2, rel=0.1), 0]
    assert set(delayed["late_rank"]) == {1}
    assert delayed["transfer_s"].median() < on_time["transfer_s"].median() + 0.005
    summed = collective(launch.report("delayed"), "blocking", "all_gather")
    assert (summed["late_rank"], summed["wait_per_step_s"]) == (1, pytest.approx(0.1, rel=0.1))


def test_an_async_call_counts_for_what_it_exposes_in_the_phase_that_waits(launch):
    report = launch.report("delayed")
    starts, waits, hidden = (
        collective(report, p, "all_reduce") for p in ("starts", "waits", "hidden")
    )
    assert (starts["calls"], starts["exposed_per_step_s"], waits["calls"]) == (10, 0, 0)
    # Rank 0 computes for 50 of the 200 ms, and these are means over both ranks.
    assert waits["wait_per_step_s"] == pytest.approx(0.15 / 2, rel=0.15)
    assert starts["overlapped_per_step_s"] == pytest.approx(0.05 / 2, rel=0.3)
    assert waits["exposed_per_step_s"] <= row(report, "waits")["per_step_s"]
    assert hidden["exposed_per_step_s"] == 0 < hidden["overlapped_per_step_s"] < 0.025


def test_bandwidth_is_as_nccl_tests_define_it(launch):
    found = calls(launch, "every_op").dropna(subset="transfer_s")
    found = found.assign(
        size=found["algorithm_bytes_per_s"] * found["transfer_s"],
        bus=found["bus_bytes_per_s"] * found["transfer_s"],
    )
    sizes = found.groupby("op")[["bytes", "size", "bus"]].median().round()
    assert {op: values.tolist() for op, values in sizes.iterrows()} == {
        "all_reduce": [4000, 4000, 4000],
        "all_to_all": [4000, 4000, 2000],
        "barrier": [0, 0, 0],
        "broadcast": [2000, 2000, 2000],
        "gather": [40, 80, 40],
        "recv": [4000, 4000, 4000],
        "reduce": [4000, 4000, 4000],
        "reduce_scatter": [4000, 4000, 2000],
        "scatter": [40, 80, 40],
        "send": [4000, 4000, 4000],
    }
    gather = calls(launch, "delayed", "blocking").iloc[0]
    assert (
        gather["algorithm_bytes_per_s"]
        == 2 * gather["bus_bytes_per_s"]
        == 8000 / gather["transfer_s"]
    )


def test_functional_dtensor_and_compiled_collectives_are_seen_without_a_graph_break(launch):
    report = launch.report("routes")
    assert {("/".join(c["path"]), c["op"], c["calls"]) for c in report["collectives"]} == {
        ("", "barrier", 2),
        ("functional", "reduce_scatter", 2),
        ("dtensor", "all_gather", 2),
        ("compiled", "all_gather", 2),
        ("compiled", "reduce_scatter", 2),
        ("under_a_mode", "all_reduce", 2),
    }
    assert collective(report, "functional", "reduce_scatter")["exposed_per_step_s"] > 0.08
    assert all(facts["on"] == facts["off"] for facts in launch.facts("routes"))


def test_ddps_wait_for_gradients_is_exposed_in_backward(launch):
    found = collective(launch.report("ddp_late"), "backward", "all_reduce")
    assert (found["late_rank"], found["wait_per_step_s"]) == (1, pytest.approx(0.1, rel=0.15))


def test_detail_levels(launch):
    def steps(detail):
        found = rp.load(launch.folder / f"detail_{detail}").collectives
        return [set(found.loc[found["rank"] == rank, "step"]) for rank in (0, 1)]

    assert launch.report("detail_phases")["collectives"] is None
    assert "Collectives\nNot measured." in cli("report", launch.folder / "detail_phases").stdout
    assert steps("full") == [set(range(70))] * 2
    report, shared = launch.report("detail_auto"), set.intersection(*steps("auto"))
    assert set(range(20)) < shared < set(range(70))
    assert report["roles"][0]["collective_steps"] == sorted(shared - {0})
    assert collective(report, "", "all_reduce")["calls_per_step"] == 5


def test_ranks_in_two_roles_that_began_to_record_at_different_calls_still_match(launch):
    found = rp.load(launch.folder / "uneven_start").collectives.query("step == 0")
    assert by_rank(found, "wait_s")[0] > 0.18
    assert not any("ranks of attempt" in text for text in launch.report("uneven_start")["warnings"])


def test_without_the_other_ranks_log_the_split_is_not_measured(launch):
    (log,) = (launch.folder / "delayed").glob("trainer-0-*")
    found = collective(launch.report(log), "blocking", "all_gather")
    assert (found["wait_per_step_s"], found["transfer_per_step_s"]) == (None, None)
    assert found["exposed_per_step_s"] == pytest.approx(0.2, rel=0.1)


def test_a_group_formed_inside_the_profile_is_tapped(launch):
    assert collective(launch.report("group_formed_later"), "", "barrier")["calls"] == 2


def test_a_torch_that_lacks_the_tap_warns_and_says_not_measured(launch):
    report = launch.report("old_torch")
    assert report["collectives"] is None
    assert "collectives are not measured" in report["warnings"][0]
    assert launch.stderr.count("rollout-prof:") == 2
    assert all(facts["patched"] == [] for facts in launch.facts("on_gloo"))


def test_another_threads_collective_holds_up_no_step(launch):
    found = collective(launch.report("from_a_thread"), "", "all_reduce")
    assert (found["calls"], found["exposed_per_step_s"]) == (2, 0)


def test_on_a_device_the_rank_whose_host_is_early_is_the_late_one(launch):
    assert all(facts["violations"] == [] for facts in launch.facts("on_device"))
    for path in ("blocking", "starts"):
        found = calls(launch, "on_device", path)
        assert set(found["late_rank"]) == {1}
        assert by_rank(found, "wait_s") == [pytest.approx(0.2, rel=0.1), 0]
        assert found["transfer_s"].median() == pytest.approx(0.03, rel=0.05)
    # Each device computes for 120 ms while its call is under way.
    exposed = by_rank(calls(launch, "on_device", "starts"), "exposed_s")
    assert exposed == [pytest.approx(0.11, rel=0.2), 0]


def test_fsdps_side_stream_is_timed_on_the_device(launch):
    found = calls(launch, "fsdp_on_device", op="all_gather")
    first, second = (found[found["module"] == name] for name in ("0", "1"))
    assert set(first["late_rank"]) == {1}
    assert by_rank(first, "wait_s") == [pytest.approx(0.2, rel=0.1), 0]
    assert by_rank(first, "exposed_s") == pytest.approx([0.23, 0.03], rel=0.15)
    # The second layer's gather runs while the first layer computes.
    assert second["transfer_s"].median() == pytest.approx(0.03, rel=0.05)
    assert by_rank(second, "exposed_s") == [0, 0]
    assert_adds_up(launch.report("fsdp_on_device"))


@pytest.mark.parametrize("scenario", ["delayed", "on_device"])
def test_the_trace_has_a_track_with_arrows_from_the_late_rank(launch, tmp_path, scenario):
    events = trace_of(launch.folder / scenario, tmp_path / "trace.json")
    tracks = slices_by_track(events)
    waited = [
        s for s in tracks["trainer rank 0", "collectives"] if s["args"].get("wait_ms", 0) > 150
    ]
    assert len(waited) >= 6
    starts = {event["id"]: event for event in events if event["ph"] == "s"}
    for span in waited:
        assert span["args"]["bytes_by_dtype"] == {"float32": 4000}
        (end,) = [
            event
            for event in events
            if event["ph"] == "f"
            and event["tid"] == span["tid"]
            and 0 < event["ts"] - span["ts"] < span["dur"]
        ]
        assert starts[end["id"]]["pid"] == tracks["trainer rank 1", "collectives"][0]["pid"]
    assert_perfetto_reads(tmp_path / "trace.json")


def test_compiled_fsdp_and_ddp_break_no_more_graphs_than_without_us(launch):
    for facts in launch.facts("compiled_models"):
        on, off = facts["on"], facts["off"]
        assert on.pop("breaks") <= off.pop("breaks")
        assert on == off
        assert off["unique_graphs"] > 2
