"""A plain PyTorch loop: finds its models, and times its optimizers."""

from __future__ import annotations

import gc
import sys
from types import ModuleType
from typing import Any

from rollout_prof.integrations.kit import Kit, Table
from rollout_prof.integrations.phases import OPTIMIZER
from rollout_prof.record import tracing
from rollout_prof.record.patching import Around, Target

# Each search walks the heap, and some jobs make an optimizer for every parameter.
MAX_SEARCHES = 8


def targets(kit: Kit) -> Table:
    searches = iter(range(MAX_SEARCHES))
    stepping: list[Any] = []

    def find_models(*args: Any, **kwargs: Any) -> None:
        if next(searches, None) is not None:
            kinds = _with_subclasses(sys.modules["torch.nn"].Module)
            found = [thing for thing in gc.get_objects() if id(type(thing)) in kinds]
            kit.models.track_outermost([module for module in found if "_modules" in vars(module)])

    def compiled(wrapper: Any, module: Any, *args: Any, **kwargs: Any) -> Around:
        yield
        if kit.models.is_tracked(module):
            kit.models.track(wrapper)

    def begin_update(optimizer: Any) -> None:
        if not kit.session.timeline.already_times(OPTIMIZER):
            stepping.append(optimizer)
            OPTIMIZER.__enter__()

    def before_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
        if tracing.being_traced():
            return None
        with kit.session.faults.contained("timing an optimizer"):
            after_step(optimizer)  # its last step raised
            closure = args[1] if len(args) > 1 else kwargs.get("closure")
            if not callable(closure):
                begin_update(optimizer)
                return None

            def then_update(*closure_args: Any, **closure_kwargs: Any) -> Any:
                """The closure runs the passes, and the update is what follows it."""
                loss = closure(*closure_args, **closure_kwargs)
                begin_update(optimizer)
                return loss

            if len(args) > 1:
                return (args[0], then_update, *args[2:]), kwargs
            return args, {**kwargs, "closure": then_update}
        return None

    def after_step(optimizer: Any, *args: Any) -> None:
        if stepping and stepping[-1] is optimizer:
            stepping.pop()
            OPTIMIZER.__exit__(None, None, None)

    def hook_optimizers(module: ModuleType) -> None:
        # Hooks, not patches: a learning-rate scheduler keeps its own reference to `step`.
        kit.patcher.at_removal(module.register_optimizer_step_pre_hook(before_step).remove)
        kit.patcher.at_removal(module.register_optimizer_step_post_hook(after_step).remove)

    return {
        "torch.optim.optimizer": [Target("Optimizer.__init__", find_models), hook_optimizers],
        "torch.nn.parallel.distributed": [
            lambda module: kit.models.track_class(module.DistributedDataParallel),
            Target("DistributedDataParallel._pre_forward", kit.stall),  # it waits in C++
        ],
        "torch._dynamo.eval_frame": [Target("OptimizedModule.__init__", compiled)],
        "torch.nn": [find_models],
    }


def _with_subclasses(kind: type) -> set[int]:
    return {id(kind)}.union(*map(_with_subclasses, type.__subclasses__(kind)))
