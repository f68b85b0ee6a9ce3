"""fairscale's FSDP, and its FP8 all-gather branch (fairscale pull request 1136)."""

from __future__ import annotations

from typing import Any

from rollout_prof.integrations import phases
from rollout_prof.integrations.kit import Kit, Table
from rollout_prof.record.patching import Around, Target
from rollout_prof.record.phase import Phase

FSDP = "FullyShardedDataParallel"


def targets(kit: Kit) -> Table:
    def gather(fsdp: Any, *args: Any, **kwargs: Any) -> Around:
        name = kit.models.name_of(fsdp)
        byte_type = "float8_e4m3fn" if _gathers_fp8(fsdp) else None
        with (
            kit.once(phases.of_module("param_gather", name)),
            kit.session.collectives.gathering(name, byte_type),
        ):
            yield

    def rebuild(fsdp: Any, force_full_precision: bool = False, *args: Any, **kwargs: Any) -> Around:
        if force_full_precision or not fsdp.has_full_params or fsdp._has_shared_params:
            yield from gather(fsdp)

    def cast(fsdp: Any, *args: Any, **kwargs: Any) -> Phase:
        return phases.FP8_CAST if _gathers_fp8(fsdp) else phases.PARAM_CAST

    def release(fsdp: Any, *args: Any, **kwargs: Any) -> Phase:
        return phases.of_module("param_release", kit.models.name_of(fsdp))

    return {
        "fairscale.nn.data_parallel.fully_sharded_data_parallel": [
            Target(f"{FSDP}._rebuild_full_params", rebuild),
            Target(f"{FSDP}._cast_fp32_param_shards_to_fp16", cast),
            Target(f"{FSDP}._free_full_params", release),
            Target(f"{FSDP}._wait_for_post_backward", kit.stall),
            Target(f"{FSDP}._zero2_rebuild_full_params", gather, optional=True),
            Target("amax_and_scale_update", phases.FP8_AMAX, optional=True),
            lambda module: kit.models.track_class(module.FullyShardedDataParallel),
        ]
    }


def _gathers_fp8(fsdp: Any) -> bool:
    """The branch began before torch had FP8 types, and also takes int8 to mean FP8."""
    return bool(fsdp.mixed_precision and fsdp.compute_dtype.itemsize == 1)
