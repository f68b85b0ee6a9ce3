"""Collectives by every route, with one rank late: over gloo, then on the simulated device."""

import threading
import time

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import rollout_prof as rp
from tests import simulated_network
from tests.jobs import harness
from tests.simulated_device import SimulatedDevice

DELAY_S = 0.2


def steps(name, count=4, **options):
    with rp.profile(harness.FOLDER / name, **options):
        for _ in range(count):
            with rp.step():
                yield


with rp.profile(harness.FOLDER / "group_formed_later"):
    rank = harness.join()
    with rp.step():
        dist.barrier()
mesh = init_device_mesh("cpu", (2,))
data = torch.ones(1000)


def late(seconds=DELAY_S):
    time.sleep(seconds * rank)


for _ in steps("delayed", 6):
    with rp.phase("on_time"):
        dist.barrier()
        dist.all_gather_single(torch.empty(2000), data)
    with rp.phase("blocking"):
        late()
        dist.all_gather_single(torch.empty(2000), data)
    with rp.phase("starts"):
        late()
        work = dist.all_reduce(data, async_op=True)
    with rp.phase("computes"):
        time.sleep(DELAY_S / 4 * (1 - rank))
    with rp.phase("waits"):
        work.wait()
    with rp.phase("hidden"):
        work = dist.all_reduce(data, async_op=True)
        time.sleep(DELAY_S / 4)
        work.wait()

for _ in steps("every_op"):
    pair = [torch.ones(10), torch.ones(10)]
    dist.reduce_scatter_single(torch.empty(500), data)
    dist.all_to_all_single(torch.empty(1000), data)
    (dist.send if rank == 0 else dist.recv)(data, 1 - rank)
    dist.broadcast(data.half(), 0)
    dist.reduce(data, 0)
    dist.gather(torch.ones(10), pair if rank == 0 else None)
    dist.scatter(torch.ones(10), pair if rank == 0 else None)
    dist.monitored_barrier()
    dist.all_reduce(data)


def compiled_function(tensor):
    gathered = functional.all_gather_single(tensor * 2, 0, mesh)
    return functional.reduce_scatter_single(gathered + 1, "sum", 0, mesh).sin()


def every_route():
    torch.compiler.reset()
    dist.barrier()  # ranks take different times to start a profile
    with rp.phase("functional"):
        late()
        results = [functional.reduce_scatter_single(torch.ones(8), "sum", 0, mesh) + 1]
    with rp.phase("dtensor"):
        results.append(DTensor.from_local(torch.ones(4), mesh, [Shard(0)]).full_tensor() + 1)
    with rp.phase("compiled"):
        compiled = torch.compile(compiled_function, backend="aot_eager", fullgraph=True)
        results.append(compiled(torch.ones(4)) + 1)
    with rp.phase("under_a_mode"), torch.utils.flop_counter.FlopCounterMode(display=False):
        dist.all_reduce(data)
    return [result.tolist() for result in results]


without = every_route()
for _ in steps("routes", 1):
    results = every_route()
harness.keep("routes", off=without, on=results)

model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
for _ in steps("ddp_late"):
    loss = model(torch.ones(4)).sum()
    late()
    loss.backward()


class Block(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, tensor):
        return self.inner(tensor * 2).sin()


def compile_with_breaks():
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    sharded, replicated = (Block(Block(torch.nn.Linear(4, 4))) for _ in range(2))
    for module in (sharded.inner, sharded):
        fsdp.fully_shard(module, mesh=mesh)
    for wrapped in (sharded, torch.nn.parallel.DistributedDataParallel(replicated)):
        compiled = torch.compile(wrapped, backend="eager")
        update = torch.compile(torch.optim.SGD(wrapped.parameters()).step, backend="eager")
        for _ in range(2):
            compiled(torch.ones(4)).sum().backward()
            update()
    return {**counters["stats"], "breaks": sum(counters["graph_break"].values())}


without = compile_with_breaks()
for _ in steps("compiled_models", 1):
    harness.keep("compiled_models", off=without, on=compile_with_breaks())

for detail in ("phases", "auto", "full"):
    for _ in steps(f"detail_{detail}", 70, detail=detail):
        time.sleep(0.01)
        for _ in range(5):
            dist.all_reduce(data)

if rank == 1:
    dist.all_reduce(data)
with rp.profile(harness.FOLDER / "uneven_start", role=("actor", "learner")[rank]):
    if rank == 0:
        dist.all_reduce(data)
    with rp.step():
        late()
        dist.all_reduce(data)

unbox = dist.Work.__dict__["unbox"]
del dist.Work.unbox
for _ in steps("old_torch", 2):
    dist.all_reduce(data)
dist.Work.unbox = unbox
harness.keep("on_gloo", patched=harness.still_patched())

device = SimulatedDevice().install()
device.launch(0)
network = simulated_network.install(device)


def host_early_device_late():
    """Rank 1's host is 50 ms ahead of rank 0's, and its device 200 ms behind."""
    with rp.phase("level"):
        dist.all_reduce(data)
        device.wait()
    device.launch((0.05 + DELAY_S) * rank)
    time.sleep(0.05 * (1 - rank))


for _ in steps("on_device"):
    with rp.phase("blocking"):
        host_early_device_late()
        dist.all_reduce(data)
    with rp.phase("starts"):
        host_early_device_late()
        work = dist.all_reduce(data, async_op=True)
    with rp.phase("computes"):
        device.launch(0.12)
    with rp.phase("waits"):
        work.wait()

layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
for module in (*layers, layers):
    fsdp.fully_shard(module, mesh=mesh)
for layer in layers:
    layer.register_forward_hook(lambda *_: device.launch(0.1))
for _ in steps("fsdp_on_device"):
    host_early_device_late()
    with torch.no_grad():
        layers(torch.ones(8))
harness.keep("on_device", violations=device.violations)

for _ in steps("from_a_thread", 1):
    thread = threading.Thread(target=dist.all_reduce, args=(data,))
    thread.start()
    thread.join()
dist.all_reduce(data)
