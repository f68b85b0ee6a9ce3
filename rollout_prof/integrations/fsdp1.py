"""FSDP1 (`FullyShardedDataParallel`). `unshard` is left alone, since Composer swaps it."""

from __future__ import annotations

from typing import Any

from rollout_prof.integrations import phases
from rollout_prof.integrations.kit import Kit, Table
from rollout_prof.record.patching import Around, Target
from rollout_prof.record.phase import Phase

PACKAGE = "torch.distributed.fsdp"


def targets(kit: Kit) -> Table:
    def name_of(handle: Any) -> str:
        return kit.models.name_of(handle._fully_sharded_module)

    def launch(state: Any, handle: Any, *args: Any, **kwargs: Any) -> Phase | None:
        needed = handle and handle.needs_unshard()
        return phases.of_module("param_gather", name_of(handle)) if needed else None

    def before_use(state: Any, handle: Any) -> Phase | None:
        """The compute stream waits here, also for a gather that was prefetched."""
        if handle and handle._prefetched and handle.uses_sharded_strategy:
            return phases.of_module("param_gather", name_of(handle))
        return launch(state, handle)

    def before_backward(state: Any, module: Any, handle: Any, *args: Any) -> Phase | None:
        ran = getattr(handle, "_ran_pre_backward_hook", False)
        return None if ran else before_use(state, handle)

    def all_gather(handle: Any, *args: Any, **kwargs: Any) -> Around:
        with kit.session.collectives.gathering(name_of(handle)):
            yield

    def release(state: Any, handle: Any, free_unsharded_flat_param: bool) -> Phase | None:
        frees = free_unsharded_flat_param and handle.uses_sharded_strategy
        return phases.of_module("param_release", name_of(handle)) if frees else None

    return {
        f"{PACKAGE}._flat_param": [Target("FlatParamHandle._all_gather_flat_param", all_gather)],
        f"{PACKAGE}._runtime_utils": [
            Target("_pre_forward_unshard", before_use, everywhere=True),
            Target("_pre_backward_hook", before_backward),
            Target("_unshard", launch, everywhere=True),
            Target("_reshard", release, everywhere=True),
            Target("_post_backward_final_callback", kit.stall),
        ],
        f"{PACKAGE}.fully_sharded_data_parallel": [
            lambda module: kit.models.track_class(module.FullyShardedDataParallel)
        ],
    }
