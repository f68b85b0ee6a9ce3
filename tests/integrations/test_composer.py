"""Real Composer, whose microbatch size walks 16, 8, 4, holds, and then falls to 2 in step 5."""

import pytest

import rollout_prof as rp
from tests.support import Launch, assert_adds_up, assert_perfetto_reads, cli, row, trace_of

built = pytest.mark.parametrize("built", ["before", "after"])


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    return Launch("microbatching", tmp_path_factory.mktemp("composer"))


@built
def test_the_search_is_told_step_by_step(launch, built):
    report = launch.report(built)
    events = report["microbatching"]["events"]
    assert [(event["step"], event["event"], event["size"]) for event in events] == [
        *((0, "size", 16), (0, "retry", 8), (0, "retry", 4)),
        *((2, "hooks_removed", None), (5, "hooks_added", None), (5, "retry", 2)),
    ]
    assert all(event["lost_s"] >= 0.1 for event in events if event["event"] == "retry")
    assert row(report, "oom_retry")["calls"] == 2
    assert report["warnings"] == []
    assert_adds_up(report)


@built
def test_every_sync_is_counted_and_none_runs_while_the_hooks_are_off(launch, built):
    run = rp.load(launch.folder / built)
    syncs = run.phases.query("name == 'oom_sync' and rank == 0")
    reduces = run.collectives[run.collectives["path"].map(lambda path: "oom_sync" in path)]
    assert set(syncs["step"]) == {0, 1, 2, 5}
    assert len(reduces) == 2 * 2 * syncs["calls"].sum()
    assert launch.report(built)["microbatching"]["sync_calls"] == syncs["calls"].sum()
    # With the hooks off, a step of the same size makes only the other all-reduces.
    counts = run.collectives.query("op == 'all_reduce' and rank == 0").groupby("step").size()
    assert counts[2] - counts[4] == 2 * syncs.query("step == 2")["calls"].sum()


@built
def test_our_hooks_and_composers_survive_each_others_removal(launch, built):
    for facts in launch.facts("composer"):
        assert facts[built] == facts["off"]
        assert facts[f"{built}_left"] == facts["off_left"] == [7, "unshard_with_sync"]
        assert facts[f"{built}_then"] == facts["off_then"]
        assert facts["patched"] == []
    phases = rp.load(launch.folder / built).phases
    assert set(phases.query("name == 'param_gather'")["step"]) == set(range(6))


def test_the_table_and_the_trace_show_the_retries(launch, tmp_path):
    assert cli("report", launch.folder / "before").stdout.count("out of memory: retry") == 3
    events = trace_of(launch.folder / "before", tmp_path / "trace.json")
    assert [event["name"] for event in events].count("oom_retry") == 2 * 3
    assert_perfetto_reads(tmp_path / "trace.json")
