"""PyTorch itself: graph capture, the allocator's cache, and backward passes."""

from __future__ import annotations

from typing import Any

from rollout_prof.integrations.kit import Kit, Table
from rollout_prof.integrations.phases import BACKWARD, EMPTY_CACHE, GRAPH_CAPTURE
from rollout_prof.record.patching import Around, Target
from rollout_prof.record.tracing import keep_out_of_graphs, notice_compiler


def targets(kit: Kit) -> Table:
    timeline, device = kit.session.timeline, kit.session.books.device
    opened_phase: list[bool] = []

    def capture_begin(*args: Any, **kwargs: Any) -> Around:
        device.begin_capture()
        try:
            yield
        except GeneratorExit:  # it raised, so no capture is under way
            device.end_capture()

    def capture_end(*args: Any, **kwargs: Any) -> Around:
        try:
            yield
        finally:
            device.end_capture()

    def enter_graph(*args: Any) -> Around:
        opened_phase.append(not timeline.already_times(GRAPH_CAPTURE))
        if opened_phase[-1]:
            GRAPH_CAPTURE.__enter__()
        try:
            yield
        except GeneratorExit:
            close_phase()

    def exit_graph(*args: Any) -> Around:
        try:
            yield
        finally:
            close_phase()

    def close_phase() -> None:
        if opened_phase and opened_phase.pop():
            GRAPH_CAPTURE.__exit__(None, None, None)

    def backward(*args: Any, **kwargs: Any) -> Around:
        with kit.once(BACKWARD):
            try:
                yield
            finally:
                kit.session.collectives.end_backward()

    return {
        "torch.compiler": [notice_compiler],
        "torch._dynamo.eval_frame": [keep_out_of_graphs],
        "torch": [
            Target("cuda.CUDAGraph.capture_begin", capture_begin),
            Target("cuda.CUDAGraph.capture_end", capture_end),
            Target("cuda.CUDAGraph.replay", kit.generations.decode_pass),
            Target("cuda.graph.__enter__", enter_graph),
            Target("cuda.graph.__exit__", exit_graph),
            Target("cuda.empty_cache", EMPTY_CACHE, everywhere=True),
            Target("accelerator.empty_cache", EMPTY_CACHE, optional=True),
            Target("autograd.backward", backward),
        ],
    }
