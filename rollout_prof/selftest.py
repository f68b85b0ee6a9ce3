"""Checks the timers through the whole product: record, write, read."""

from __future__ import annotations

import importlib
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rollout_prof.analysis.run import load_run
from rollout_prof.profiler import profile, step
from rollout_prof.record.phase import phase

ROUNDS = 7
DELAY_S = 0.05
TOLERANCE = 0.03
SPIN_CYCLES = 50_000_000
SPANS = 5_000


@dataclass
class Check:
    name: str
    measured_s: float | None
    expected_s: float
    upper_bound: bool = False

    @property
    def passed(self) -> bool:
        if self.measured_s is None:
            return False
        if self.upper_bound:
            return self.measured_s <= self.expected_s
        return abs(self.measured_s - self.expected_s) <= TOLERANCE * self.expected_s


@dataclass
class Result:
    timer: str
    device: str
    checks: list[Check]
    span_cost_s: float
    warnings: list[str]

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks) and not self.warnings


def run_selftest() -> Result:
    cuda, device = _find_device()
    synchronise = cuda.synchronize if cuda else lambda: None
    work = (lambda: cuda._sleep(SPIN_CYCLES)) if cuda else (lambda: sum(range(6_000_000)))

    def synchronised(name: str, block: Callable[[], object]) -> float:
        synchronise()
        start = time.perf_counter()
        with phase(name):
            block()
        synchronise()
        return time.perf_counter() - start

    work()  # makes the device's context, as a job's first kernel does
    by_hand: dict[str, list[float]] = {"delay": [], "work": [], "step": []}
    with tempfile.TemporaryDirectory() as folder:
        with profile(folder):
            for _ in range(ROUNDS):
                synchronise()
                start = time.perf_counter()
                with step():
                    by_hand["delay"].append(synchronised("delay", lambda: time.sleep(DELAY_S)))
                    by_hand["work"].append(synchronised("work", work))
                    if cuda:
                        work()
                        with phase("behind"):
                            work()
                synchronise()
                by_hand["step"].append(time.perf_counter() - start)
            span_cost_s = min(_span_cost_s() for _ in range(5))
        try:
            run = load_run(folder, warmup=1, run_id=None)
        except ValueError as error:
            return Result("none", device, [], span_cost_s, [f"nothing was recorded: {error}"])

    phases = run.phases[run.phases["kind"] == "measured"]
    steps = run.steps[run.steps["kind"] == "measured"]
    expected = {name: statistics.median(times[1:]) for name, times in by_hand.items()}

    def ours(name: str, column: str = "time_s") -> float | None:
        times = phases.loc[phases["name"] == name, column].dropna()
        return float(times.median()) if len(times) else None

    checks = [
        Check(f"A known delay of {DELAY_S * 1000:g} ms", ours("delay"), expected["delay"]),
        Check("Work, against synchronised timing", ours("work"), expected["work"]),
        Check(
            "A step, against synchronised timing", float(steps["time_s"].median()), expected["step"]
        ),
    ]
    if cuda:
        checks += [
            Check("Work queued behind other work", ours("behind"), expected["work"]),
            Check(
                "The host does not wait for it",
                ours("behind", "host_s"),
                expected["work"] / 4,
                True,
            ),
        ]
    timer = str(steps["timer"].iloc[-1])
    unused = ["the device's events were not used"] if cuda and timer == "host" else []
    return Result(timer, device, checks, span_cost_s, run.warnings + unused)


def _find_device() -> tuple[Any, str]:
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        return None, "torch is not installed"
    if not torch.cuda.is_available():
        return None, "torch finds no CUDA or HIP device"
    return torch.cuda, torch.cuda.get_device_name()


def _span_cost_s() -> float:
    start = time.perf_counter()
    for _ in range(SPANS):
        with phase("empty"):
            pass
    return (time.perf_counter() - start) / SPANS
