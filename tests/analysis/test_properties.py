"""Any recording, on either clock, adds up and survives the trip to disk."""

from collections import Counter

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import rollout_prof as rp
from rollout_prof.analysis.summary import summarise
from rollout_prof.analysis.tracks import StepRange, run_tracks
from tests.support import assert_adds_up

NAMES = st.sampled_from(["a", "b", "rollout", "decode", "optimizer"])
BLOCKS = st.recursive(
    st.integers(1, 1000),
    lambda inner: st.tuples(NAMES, st.lists(inner, max_size=4)),
    max_leaves=12,
)
STEPS = st.lists(st.lists(BLOCKS, min_size=1, max_size=4), min_size=1, max_size=4)


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("marked", [False, True])
def test_any_recording(request, tmp_path_factory, clock, on_device, marked):
    spend = request.getfixturevalue("device").launch if on_device else clock.sleep

    @settings(max_examples=25, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(STEPS)
    def check(steps):
        calls, seconds = Counter(), Counter()

        def play(blocks, path=()):
            for block in blocks:
                if isinstance(block, int):
                    spend(block / 1e4)
                    seconds.update({path[: n + 1]: block / 1e4 for n in range(len(path))})
                else:
                    calls[(*path, block[0])] += 1
                    with rp.phase(block[0]):
                        play(block[1], (*path, block[0]))

        folder = tmp_path_factory.mktemp("run")
        with rp.profile(folder):
            for blocks in steps:
                (rp.step()(play) if marked else play)(blocks)

        totals = rp.load(folder).phases.groupby("path")[["calls", "time_s"]].sum()
        assert totals["calls"].to_dict() == calls
        expected = {path: seconds[path] for path in calls}
        assert totals["time_s"].to_dict() == pytest.approx(expected, rel=2e-4, abs=1e-6)
        assert_adds_up(summarise(folder, warmup=0))
        (process,) = run_tracks(folder, StepRange(), None, None)[0]
        assert len(process.slices.get("host", [])) == calls.total()

    check()
