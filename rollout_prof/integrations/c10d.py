"""Every collective of `torch.distributed`, with its true completion."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from functools import partial
from time import perf_counter_ns
from types import ModuleType
from typing import Any

from rollout_prof.integrations import dispatcher
from rollout_prof.integrations.futures import future_of, when_done
from rollout_prof.integrations.groups import Groups
from rollout_prof.integrations.kit import Kit, Table
from rollout_prof.record.collectives import Call
from rollout_prof.record.patching import Around, Target
from rollout_prof.store.format import UNKNOWN

# Each operator's name in reports, and which argument holds this rank's share of the data.
OPERATORS = {
    "allreduce_": ("all_reduce", 0),
    "allreduce_coalesced_": ("all_reduce", 0),
    "allgather_": ("all_gather", 1),
    "_allgather_base_": ("all_gather", 1),
    "allgather_coalesced_": ("all_gather", 1),
    "allgather_into_tensor_coalesced_": ("all_gather", 1),
    "reduce_scatter_": ("reduce_scatter", 1),
    "_reduce_scatter_base_": ("reduce_scatter", 1),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", 1),
    "alltoall_": ("all_to_all", 1),
    "alltoall_base_": ("all_to_all", 1),
    "broadcast_": ("broadcast", 0),
    "reduce_": ("reduce", 0),
    "gather_": ("gather", 1),
    "scatter_": ("scatter", 0),
    "barrier": ("barrier", 0),
    "monitored_barrier_": ("barrier", 0),
    "send": ("send", 0),
    "recv_": ("recv", 0),
    "recv_any_source_": ("recv", 0),
}
HOST_TYPES = ("cpu",)
# Holding a Work holds its tensors, so only a few wait for their `wait()`.
MAX_AWAITED = 32
PROMPT_NS = 1_000_000


def targets(kit: Kit) -> Table:
    if kit.session.detail == "phases":
        return {}
    taps: list[Tap] = []

    def start(torch: ModuleType) -> None:
        if not taps and torch.distributed.is_initialized():
            taps.append(Tap(kit, torch))
            taps[0].install()

    def watch(torch: ModuleType) -> None:
        def group_formed(*args: Any, **kwargs: Any) -> Around:
            yield
            start(torch)

        if torch.distributed.is_available():
            target = Target("distributed.init_process_group", group_formed, everywhere=True)
            kit.patcher.install(torch, target)
            start(torch)

    return {"torch": [watch]}


class Tap:
    def __init__(self, kit: Kit, torch: Any) -> None:
        self._kit = kit
        self._torch = torch
        self._faults = kit.session.faults
        self._collectives = kit.session.collectives
        self._groups = Groups(torch.distributed)
        self._awaited: dict[int, tuple[Any, Call, set[int]]] = {}
        self._probe_streams: dict[str, Any] = {}
        self._backward_pass = -1
        self._used_by_other_threads = False

    def install(self) -> None:
        torch = self._torch
        self._kit.patcher.at_removal(self._remove)
        try:
            self._unbox_group = torch.distributed.ProcessGroup.unbox
            self._unbox_work = torch.distributed.Work.unbox
            for name, (op, share) in OPERATORS.items():
                operator = getattr(torch.ops.c10d, name).default
                names = [argument.name for argument in operator._schema.arguments]
                dispatcher.intercept(torch, operator, partial(self._handle, op, share, names))
            wait_tensor = torch.ops._c10d_functional.wait_tensor.default
            dispatcher.intercept(torch, wait_tensor, self._wait_for_tensor)
        except Exception as error:
            self._remove()
            cause = f"torch {torch.__version__} lacks what we need to see them ({error})"
            self._faults.warn("tap", f"collectives are not measured: {cause}")
            return
        self._kit.patcher.install(torch.distributed.Work, Target("wait", self._wait, eager=True))
        self._kit.patcher.install(torch._C.Future, Target("wait", self._kit.stall, eager=True))
        self._collectives.announce()

    def _remove(self) -> None:
        dispatcher.release(unregister=not self._used_by_other_threads)
        self._awaited.clear()

    def _handle(
        self, op: str, share: int, names: list[str], proceed: Callable[[], Any], args: Any
    ) -> Any:
        begun = None
        try:
            begun = self._begin(op, args[share], dict(zip(names, args, strict=False)))
        except Exception as error:
            self._faults.report("recording a collective", error)
        if begun is None:
            return proceed()
        try:
            result = proceed()
        except BaseException:
            self._collectives.end(begun[0], UNKNOWN)
            raise
        try:
            self._await(*begun, result[-1] if isinstance(result, tuple) else result, args[0])
        except Exception as error:
            self._collectives.end(begun[0], UNKNOWN)
            self._faults.report("recording a collective", error)
        return result

    def _begin(
        self, op: str, share: Any, arguments: dict[str, Any]
    ) -> tuple[Call, bool, bool, str] | None:
        in_backward = self._torch._C._current_graph_task_id()
        if in_backward == -1 and threading.get_ident() != self._kit.session.timeline.thread:
            self._used_by_other_threads = True
        is_pair, wanted = op in ("send", "recv"), self._collectives.wanted()
        if not wanted and not is_pair:
            return None
        tensors = _flatten(share)
        if not tensors or tensors[0].device.type == "meta":
            return None
        device, process_group = tensors[0].device, self._unbox_group(arguments["process_group"])
        if is_pair:
            peer = arguments.get("dst", arguments.get("src"))
            group, order = self._groups.pair(process_group, device, peer, op == "send")
            if not wanted:
                return None
        else:
            group, order = self._groups.collective(process_group, device)
        # The dispatcher leaves out arguments that have their default value.
        waits = not arguments.get("async_op", True) or "wait_all_ranks" in arguments
        if not waits and in_backward not in (-1, self._backward_pass):
            # DDP waits in C++, in a callback that it queues after ours.
            self._backward_pass = in_backward
            engine = self._torch.autograd.Variable._execution_engine
            engine.queue_callback(self._collectives.backward_computed)
        contents = [] if op == "barrier" else [(t.dtype, _size(t)) for t in tensors]
        on_device = device.type not in HOST_TYPES
        call = self._collectives.begin(op, group, order, contents, on_device, waits)
        return call, on_device, waits, group.name

    def _await(
        self, call: Call, on_device: bool, waits: bool, group: str, boxed: Any, outputs: Any
    ) -> None:
        work = None if boxed is None else self._unbox_work(boxed)
        if on_device:
            stream = call.stream if waits and work is None else self._follow(call, work, group)
            self._collectives.end_on_stream(call, stream)
        elif work is None:
            self._collectives.end(call, perf_counter_ns())
        elif not waits and (future := future_of(work)):
            when_done(future, partial(self._collectives.end, call))
        else:
            if len(self._awaited) >= MAX_AWAITED:
                self._collectives.end(self._awaited.pop(next(iter(self._awaited)))[1], UNKNOWN)
            storages = set() if waits else {_storage(tensor) for tensor in _flatten(outputs)}
            self._awaited[id(work)] = (work, call, storages)

    def _follow(self, call: Call, work: Any, group: str) -> Any:
        """A stream of our own that waits for the backend's, which we cannot reach.

        On NCCL a future is done once its work is queued, and waiting on it holds up only the
        current stream. `Work.wait` would also let go of the job's tensors too early.
        """
        cuda = self._kit.session.books.device.cuda
        # With one hardware queue, our stream's wait would hold up the job's kernels.
        if call.stream is None or work is None or os.getenv("CUDA_DEVICE_MAX_CONNECTIONS") == "1":
            return None
        future = future_of(work)
        if future is None or not future.done():
            return None
        if group not in self._probe_streams:
            self._probe_streams[group] = cuda.Stream(call.stream.device)
        with cuda.stream(self._probe_streams[group]):
            future.wait()
        return self._probe_streams[group]

    def _wait(self, work: Any, *args: Any, **kwargs: Any) -> Around:
        _, call, storages = self._awaited.pop(id(work), (None, None, None))
        if call and not storages:  # a blocking call, whose whole length is a stall already
            try:
                yield
                self._collectives.end(call, perf_counter_ns())
            finally:
                self._collectives.end(call, UNKNOWN)  # it raised
        else:
            yield from self._stall(call)

    def _wait_for_tensor(self, proceed: Callable[[], Any], args: Any) -> Any:
        around = None
        with self._faults.contained("recording a collective"):
            if args[0].device.type != "meta":
                storage, awaited = _storage(args[0]), list(self._awaited.items())
                key = next((key for key, entry in awaited if storage in entry[2]), None)
                around = self._stall(self._awaited.pop(key)[1] if key else None)
                next(around)
        try:
            result = proceed()
            with self._faults.contained("recording a collective"):
                next(around or iter(()), None)
            return result
        finally:
            if around:
                around.close()

    def _stall(self, call: Call | None) -> Around:
        began, end = perf_counter_ns(), UNKNOWN
        try:
            yield from self._kit.stall()
            # With no future, only a wait that is prompt, or really blocks, shows the end.
            now = perf_counter_ns()
            if call and began - call.start < max(PROMPT_NS, 0.9 * (now - call.start)):
                end = now
        finally:
            if call:
                self._collectives.end(call, end)


def _flatten(tensors: Any) -> list[Any]:
    if not isinstance(tensors, list | tuple):
        return [tensors]
    return [tensor for item in tensors for tensor in _flatten(item)]


def _size(tensor: Any) -> int:
    return int((tensor._values() if tensor.is_sparse else tensor).nbytes)


def _storage(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)
