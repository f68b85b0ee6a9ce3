"""What recording adds to one collective, on a group of one rank, in turns within one run."""

import os
import statistics
import tempfile
from contextlib import nullcontext
from time import perf_counter_ns

import torch
import torch.distributed as dist

import rollout_prof as rp
from rollout_prof.record.sampler import FIRST_STEPS

TURNS = 15
CALLS = 2000
DATA = torch.ones(16)


def microseconds_each(detail):
    with (
        tempfile.TemporaryDirectory() as folder,
        rp.profile(folder, detail=detail) if detail else nullcontext(),
    ):
        # These steps are all collectives, so `auto` passes over the next one.
        for _ in range(FIRST_STEPS + 1):
            with rp.step():
                dist.all_reduce(DATA)
        with rp.step():
            start = perf_counter_ns()
            for _ in range(CALLS):
                dist.all_reduce(DATA)
            return (perf_counter_ns() - start) / CALLS / 1000


def main():
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    details = {"no profile": None, "in a step that is not sampled": "auto", "recorded": "full"}
    turns = [{name: microseconds_each(d) for name, d in details.items()} for _ in range(TURNS)]
    print(f"{'One all-reduce':<32}{'us':>8}{'times bare':>12}")
    for name in details:
        cost = statistics.median(turn[name] for turn in turns)
        ratio = statistics.median(turn[name] / turn["no profile"] for turn in turns)
        print(f"{name:<32}{cost:>8.1f}{ratio:>12.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
