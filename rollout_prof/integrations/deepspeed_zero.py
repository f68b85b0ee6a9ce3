"""ZeRO-3's gathers and releases. A call that moves no parameter is not a phase."""

from __future__ import annotations

from typing import Any

from rollout_prof.integrations import phases
from rollout_prof.integrations.kit import Kit, Table
from rollout_prof.record.patching import Around, Target
from rollout_prof.record.phase import Phase

COORDINATOR = "PartitionedParameterCoordinator"


def targets(kit: Kit) -> Table:
    def view_as_bytes(tensor: Any) -> Around:
        """FP8 weights are broadcast as bytes."""
        if (yield).dtype != tensor.dtype:
            kit.session.collectives.next_holds([(tensor.dtype, tensor.nbytes)])

    return {
        "deepspeed.runtime.utils": [
            Target("view_as_uint8", view_as_bytes, optional=True, everywhere=True),
        ],
        "deepspeed.runtime.zero.partition_parameters": [
            Target("GatheredParameters.__enter__", _gather_block),
            Target("GatheredParameters.__exit__", _release_block),
        ],
        "deepspeed.runtime.zero.partitioned_param_coordinator": [
            Target(f"{COORDINATOR}.fetch_sub_module", _fetch_module),
            # A module whose own weights are at hand may still prefetch for later ones.
            Target(f"{COORDINATOR}._{COORDINATOR}__all_gather_params", _launch_gather),
            Target(f"{COORDINATOR}._{COORDINATOR}__release_param", _release_parameter),
        ],
    }


def _gather_block(block: Any) -> Phase | None:
    return phases.PARAM_GATHER if block.enabled else None


def _release_block(block: Any, *exception: Any) -> Phase | None:
    return phases.PARAM_RELEASE if block.enabled else None


def _fetch_module(coordinator: Any, module: Any, *args: Any, **kwargs: Any) -> Phase | None:
    state = vars(module)
    own = module.parameters() if state.get("_z3_leaf") else state["_parameters"].values()
    missing = _any_missing(own) or _any_missing(state.get("_external_params", {}).values())
    return phases.MODULE_GATHER if missing else None


def _launch_gather(coordinator: Any, parameters: Any, *args: Any, **kwargs: Any) -> Phase | None:
    return phases.MODULE_GATHER if _any_missing(parameters) else None


def _release_parameter(coordinator: Any, parameter: Any, *args: Any, **kwargs: Any) -> Phase | None:
    unused = parameter.ds_status.name == "AVAILABLE" and not parameter.ds_active_sub_modules
    return phases.MODULE_RELEASE if unused else None


def _any_missing(parameters: Any) -> bool:
    for parameter in parameters:
        status = getattr(parameter, "ds_status", None)
        if status is not None and status.name != "AVAILABLE":
            return True
    return False
