"""What only shows among three ranks, of which the last is 100 ms late."""

import sys
import time
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

import rollout_prof as rp

dist.init_process_group("gloo")
rank, data, out = dist.get_rank(), torch.ones(100), sys.argv[1]
pair, impatient = dist.new_group([0, 2]), dist.new_group(timeout=timedelta(seconds=1))
if rank < 2:
    (dist.send, dist.recv)[rank](data, 1 - rank)

CALLS = {
    "all_reduce": lambda: dist.all_reduce(data),
    "gather": lambda: dist.gather(data, [data.clone() for _ in range(3)] if rank == 0 else None),
    "subgroup": lambda: rank == 1 or dist.all_reduce(data, group=pair),
    "future": lambda: dist.all_reduce(data, async_op=True).get_future().wait(),
}
with rp.profile(f"{out}/late"):
    for _ in range(4):
        with rp.step():
            for name, call in CALLS.items():
                dist.all_reduce(data)
                with rp.phase(name):
                    time.sleep(0.1 * (rank == 2))
                    call()

with rp.profile(f"{out}/failed"), suppress(RuntimeError):
    time.sleep(2 * (rank == 2))
    dist.all_reduce(data, group=impatient)

dist.barrier()
with rp.profile(f"{out}/left_pending"):
    time.sleep(1.5 * (rank == 2))
    work = dist.all_reduce(data, async_op=True)
    if rank == 2:
        work.wait()
