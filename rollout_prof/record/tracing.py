"""Whether torch.compile is tracing the caller. We then stand aside, and add no graph break."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType

# Our functions that call the job's own code, which must still be compiled.
CALL_THE_JOB = frozenset(
    {"timed", "surrounded", "next_in_line", "then_update"}
    | {"plain", "coroutine", "generator", "async_generator"}
)

being_traced: Callable[[], bool] = bool  # always False, until torch is imported


def notice_compiler(compiler: ModuleType) -> None:
    global being_traced
    being_traced = getattr(compiler, "is_dynamo_compiling", being_traced)


def keep_out_of_graphs(eval_frame: ModuleType) -> None:
    """After a graph break, torch.compile would take each of our frames for code to compile."""
    if not hasattr(eval_frame, "FrameExecStrategy"):
        return  # an older torch traces them, and they pass the call on
    strategy, action = eval_frame.FrameExecStrategy, eval_frame.FrameAction
    ours = ("rollout_prof.record.", "rollout_prof.integrations.", "rollout_prof.profiler")
    for name in [name for name in list(sys.modules) if name.startswith(ours)]:
        for code in _code_in(sys.modules[name], name):
            callees = action.DEFAULT if code.co_name in CALL_THE_JOB else action.SKIP
            eval_frame.set_code_exec_strategy(code, strategy(action.SKIP, callees))


def _code_in(holder: object, module: str) -> Iterator[CodeType]:
    inner: list[object]
    if isinstance(holder, CodeType):
        yield holder
        inner = [constant for constant in holder.co_consts if isinstance(constant, CodeType)]
    elif isinstance(holder, property):
        inner = [holder.fget]
    elif getattr(holder, "__module__", module) != module:
        inner = []
    elif isinstance(holder, FunctionType):
        inner = [getattr(holder, "__wrapped__", holder).__code__]
    else:
        is_ours = isinstance(holder, type) or holder is sys.modules[module]
        inner = list(vars(holder).values()) if is_ours else []
    for each in inner:
        yield from _code_in(each, module)
