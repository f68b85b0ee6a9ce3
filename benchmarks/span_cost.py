"""The cost of one empty span, beside the floor and torch's `record_function`, in one run.

Each contender runs in turns, and the median turn counts. A recorded turn is timed until its
profile has stopped, so folding, compressing and writing the spans are all in the figure.
"""

import statistics
import tempfile
import time
from time import perf_counter_ns

import torch

import rollout_prof as rp

TURNS = 15
SPANS = 1_000_000
SPANS_A_STEP = 10_000  # under the limit on detail, so that every span is written
TARGET_FLOORS = 2.5
TARGET_OF_RECORD_FUNCTION = 0.2


class Floor:
    """The least that any recorder does: a `with`, two clock reads and one append."""

    def __init__(self):
        self.spans = []

    def __enter__(self):
        self.start = perf_counter_ns()

    def __exit__(self, kind, error, traceback):
        self.spans.append(perf_counter_ns() - self.start)


def floor(count):
    timer = Floor()
    for _ in range(count // SPANS_A_STEP):
        for _ in range(SPANS_A_STEP):
            with timer:
                pass
        timer.spans.clear()


def phases(count):
    for _ in range(count // SPANS_A_STEP):
        with rp.step():
            for _ in range(SPANS_A_STEP):
                with rp.phase("span"):
                    pass


def record_function(count):
    for _ in range(count):
        with torch.profiler.record_function("span"):
            pass


def nanoseconds_each(run, count):
    start = perf_counter_ns()
    run(count)
    return (perf_counter_ns() - start) / count


def recorded():
    with tempfile.TemporaryDirectory() as folder:
        profile = rp.profile(folder).start()
        time.sleep(0.05)
        cost = nanoseconds_each(lambda count: (phases(count), profile.stop()), SPANS)
        table = rp.load(folder).phases
    assert table.loc[table["name"] == "span", "calls"].sum() == SPANS
    return cost


def main():
    contenders = {
        "floor": lambda: nanoseconds_each(floor, SPANS),
        "phase, recorded": recorded,
        "phase, outside a profile": lambda: nanoseconds_each(phases, SPANS),
        "record_function": lambda: nanoseconds_each(record_function, SPANS // 20),
    }
    turns = [{name: run() for name, run in contenders.items()} for _ in range(TURNS)]

    def ratio(name, peer):
        return statistics.median(turn[name] / turn[peer] for turn in turns)

    print(f"{'One empty span':<28}{'ns':>8}{'floors':>8}")
    for name in contenders:
        cost = statistics.median(turn[name] for turn in turns)
        print(f"{name:<28}{cost:>8.0f}{ratio(name, 'floor'):>8.2f}")
    print()
    for name, peer, target in (
        ("phase, recorded", "floor", TARGET_FLOORS),
        ("phase, recorded", "record_function", TARGET_OF_RECORD_FUNCTION),
        ("phase, outside a profile", "floor", 1),
    ):
        verdict = "met" if ratio(name, peer) <= target else "MISSED"
        print(f"{name} / {peer}: {ratio(name, peer):.2f}, target {target}: {verdict}")


if __name__ == "__main__":
    main()
