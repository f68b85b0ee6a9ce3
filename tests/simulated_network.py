"""Joins several ranks' simulated devices, as NCCL does. The data really moves, over gloo.

A collective starts when the last rank's stream reaches it and takes `TRANSFER_S`. A blocking one
runs on the current stream and returns no Work. Another runs on the backend's own stream, and its
future is done at once.
"""

import itertools
from types import SimpleNamespace

import torch
import torch.distributed as dist

from rollout_prof.integrations import c10d

TRANSFER_S = 0.03
OPERATORS = ("allreduce_", "_allgather_base_", "_reduce_scatter_base_")


def install(device):
    """CPU tensors stand for the device's, and FSDP2's CPU streams for its streams."""
    store, backend_stream = dist.distributed_c10d._get_default_store(), torch.cuda.Stream()
    numbers, ends, library = itertools.count(), {}, torch.library.Library("c10d", "IMPL")
    real_wait, unbox = dist.Work.wait, dist.Work.unbox

    def run_on(stream):
        number, arrives = next(numbers), max(stream.free_at, device.now())
        store.set(f"{number}/{dist.get_rank()}", repr(arrives))
        arrivals = [float(store.get(f"{number}/{rank}")) for rank in range(dist.get_world_size())]
        stream.free_at = max(arrivals) + TRANSFER_S

    def simulate(operator):
        real = torch.library.get_kernel(operator, "CPU")
        position = [argument.name for argument in operator._schema.arguments].index("async_op")

        def kernel(keys, *args):
            blocking = len(args) > position and not args[position]
            stream = device.current_stream() if blocking else backend_stream
            stream.wait_stream(device.current_stream())
            run_on(stream)
            result = real.call_boxed(keys, *args)
            real_wait(work := unbox(result[-1]))
            ends[id(work)] = (work, None if blocking else stream.free_at)
            return result

        library.impl(operator, kernel, "CPU", with_keyset=True)

    def wait(work):
        if (end := ends[id(work)][1]) is not None:
            device.current_stream().wait_event(SimpleNamespace(runs_at=end))

    for name in OPERATORS:
        simulate(getattr(torch.ops.c10d, name).default)
    dist.Work.wait = wait
    dist.Work.unbox = staticmethod(
        lambda boxed: unbox(boxed) if ends[id(unbox(boxed))][1] else None
    )
    dist.Work.get_future = lambda work: SimpleNamespace(done=lambda: True, wait=lambda: wait(work))
    c10d.HOST_TYPES = ()
    for name in ("Stream", "stream", "current_stream"):
        setattr(torch.cpu, name, getattr(torch.cuda, name))
    torch.cpu.Event = device.job_event
    return library
