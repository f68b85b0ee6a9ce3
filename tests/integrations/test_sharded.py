"""FSDP1, FSDP2, torchao's FP8, DDP and fairscale, on two real ranks with no DeepSpeed."""

from collections import Counter

import pytest

import rollout_prof as rp
from tests.support import Launch, assert_adds_up, calls_by_op, cli, collective, paths, row

FSDP2 = ["fsdp2_bf16", "fsdp2_fp8", "fsdp2_precomputed"]
EVERY_JOB = [*FSDP2, "fsdp1", "ddp", "fairscale"]
LAYERS = ["model.layers.0", "model.layers.1"]

# Parameters in one layer's seven matrices, in its two norms, and outside the layers.
MATRICES, NORMS, REST = 4 * 64 * 64 + 3 * 64 * 128, 2 * 64, 2 * 128 * 64 + 64
RANK_STEPS = 2 * 2
# Four passes to generate, one forward and one backward.
LAYER_GATHERS = 2 * 6


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    return Launch("sharded", tmp_path_factory.mktemp("sharded"))


def test_nothing_warned(launch):
    assert "rollout-prof:" not in launch.stderr


@pytest.mark.parametrize("job", EVERY_JOB)
def test_losses_are_bit_identical_and_no_collective_is_added(launch, job):
    for facts in launch.facts(job):
        assert facts["on"] == facts["off"]
        assert facts["patched"] == []


@pytest.mark.parametrize("job", EVERY_JOB)
def test_counts_equal_torch_profilers(launch, job):
    theirs = sum((Counter(facts["on"][1]) for facts in launch.facts(job)), Counter())
    assert Counter(rp.load(launch.folder / job).collectives["op"]) == theirs
    if job != "fsdp2_precomputed":  # whose first all-reduce comes before the first step
        assert calls_by_op(launch.report(job, warmup=0)) == theirs


@pytest.mark.parametrize("job", EVERY_JOB)
def test_a_plain_loop_gets_its_phases_and_steps(launch, job):
    report = launch.report(job)
    assert report["steps"]["measured"] == 2
    for path in ("forward", "backward", "optimizer", *(["rollout"] if job in FSDP2 else [])):
        assert row(report, path)["calls"] == RANK_STEPS
    assert_adds_up(report)


@pytest.mark.parametrize(
    ("job", "a_gather"),
    [
        ("fsdp2_bf16", {"bfloat16": MATRICES + NORMS}),
        ("fsdp2_fp8", {"float8_e4m3fn": MATRICES // 2, "bfloat16": NORMS}),
        ("fsdp2_precomputed", {"float8_e4m3fn": MATRICES // 2, "bfloat16": NORMS}),
        ("fsdp1", {"float32": (MATRICES + NORMS) * 2}),
    ],
)
def test_bytes_equal_arithmetic_by_the_type_that_they_hold(launch, job, a_gather):
    gathers = rp.load(launch.folder / job).collectives.query("op == 'all_gather' and not warmup")
    layers = gathers[gathers["module"].isin(LAYERS)]
    assert len(layers) == RANK_STEPS * (4 if job == "fsdp1" else LAYER_GATHERS)
    assert all(held == a_gather for held in layers["bytes_by_dtype"])
    root = gathers[gathers["module"] == "(root)"]
    assert root["bytes"].tolist() == [REST * (2 if job == "fsdp1" else 1)] * RANK_STEPS


@pytest.mark.parametrize("job", ["fsdp2_bf16", "fsdp1"])
def test_modules_are_listed_dearest_first(launch, job):
    report = launch.report(job)
    modules = report["modules"]
    assert {module["module"] for module in modules} == {*LAYERS, "(root)"}
    costs = [module["gather_per_step_s"] + module["release_per_step_s"] for module in modules]
    assert costs == sorted(costs, reverse=True)
    assert all(module["release_per_step_s"] > 0 for module in modules)
    gathering = sum(p["per_step_s"] for p in report["phases"] if p["path"][-1] == "param_gather")
    assert sum(module["gather_per_step_s"] for module in modules) == pytest.approx(gathering)


def test_amax_cast_and_copy_out_are_timed_in_generation_and_training(launch):
    report = launch.report("fsdp2_fp8")
    for parent, passes in (
        ("rollout/prefill", 1),
        ("rollout/decode", 3),
        ("forward", 1),
        ("backward", 1),
    ):
        gather = f"{parent}/param_gather"
        for name in ("fp8_amax", "fp8_cast"):
            assert row(report, f"{gather}/{name}")["calls_per_step"] == 14 * passes
        assert (
            collective(report, f"{gather}/fp8_amax", "all_reduce")["calls_per_step"] == 14 * passes
        )
        assert row(report, f"{gather}/copy_out")["per_step_s"] > 0


def test_precomputed_scales_take_one_all_reduce(launch):
    report = launch.report("fsdp2_precomputed")
    assert {path for path in paths(report) if path.endswith("fp8_amax")} == {"fp8_amax"}
    assert collective(report, "fp8_amax", "all_reduce")["calls"] == row(report, "fp8_amax")["calls"]


def test_the_fp8_section(launch):
    fp8, twin = launch.report("fsdp2_fp8")["fp8"], launch.report("fsdp2_bf16")["fp8"]
    gathered, in_bf16 = (
        sum(figures["gathered_bytes_by_dtype"].values()) for figures in (fp8, twin)
    )
    assert fp8["saved_bytes"] == in_bf16 - gathered == RANK_STEPS * LAYER_GATHERS * MATRICES // 2
    assert (fp8["fp8_share"], twin["fp8_share"]) == (fp8["saved_bytes"] / gathered, 0)
    assert fp8["amax_collectives_per_step"] == 7 * LAYER_GATHERS
    cost = fp8["amax_per_step_s"] + fp8["cast_per_step_s"]
    saved = fp8["saved_bytes_per_step"]
    assert fp8["net_gain_per_step_s"] == pytest.approx(saved / fp8["bus_bytes_per_s"] - cost)
    assert saved / fp8["break_even_bus_bytes_per_s"] == pytest.approx(cost)
    assert (twin["net_gain_per_step_s"], twin["cast_per_step_s"]) == (None, None)


def test_the_table_says_whether_fp8_is_in_effect(launch):
    with_fp8, without = (
        cli("report", launch.folder / job).stdout for job in ("fsdp2_fp8", "fsdp2_bf16")
    )
    assert "In effect for 93.2% of gathered bytes" in with_fp8
    assert "Not in effect" in without
    assert max(map(len, with_fp8.splitlines())) <= 80


@pytest.mark.parametrize("dtype", ["float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"])
def test_the_other_fp8_types(launch, dtype):
    fp8 = launch.report(dtype)["fp8"]
    assert fp8["gathered_bytes_by_dtype"][dtype] == fp8["saved_bytes"] == 2 * MATRICES


def test_fairscale_gathers_casts_and_releases(launch):
    report = launch.report("fairscale")
    assert {"forward/param_gather/param_cast", "forward/param_release"} <= paths(report)
    gathers = collective(report, "forward/param_gather", "all_gather")
    assert gathers["bytes_by_dtype"] == {"bfloat16": RANK_STEPS * (16 * 17 + 4 * 17)}
    assert {module["module"] for module in report["modules"]} == {"(root)", "0"}


def test_the_calls_of_fairscales_fp8_branch(launch):
    report = launch.report("fairscale_fp8")
    assert paths(report) == {"param_gather", "param_gather/fp8_amax", "param_gather/fp8_cast"}
    assert report["fp8"]["gathered_bytes_by_dtype"] == {"float8_e4m3fn": 4 * 17, "bfloat16": 32}
    assert report["fp8"]["amax_collectives_per_step"] == 1
