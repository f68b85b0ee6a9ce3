"""FSDP2 (`fully_shard`)."""

from __future__ import annotations

from typing import Any

from rollout_prof.integrations import phases
from rollout_prof.integrations.kit import Kit, Table
from rollout_prof.integrations.models import ROOT_MODULE
from rollout_prof.record.patching import Around, Target
from rollout_prof.record.phase import Phase

PACKAGE = "torch.distributed.fsdp._fully_shard"


def targets(kit: Kit) -> Table:
    collectives = kit.session.collectives

    def unshard(group: Any, *args: Any, **kwargs: Any) -> Around:
        if group.is_unsharded or group._all_gather_result is not None:
            return
        gather = _phase("param_gather", group)
        with kit.once(gather), collectives.gathering(_name(group)):
            yield

    def describe_inputs(inputs: list[list[Any]]) -> None:
        """A group of mixed types travels as bytes."""
        collectives.next_holds([(part.dtype, part.nbytes) for parts in inputs for part in parts])

    return {
        f"{PACKAGE}._fsdp_collectives": [
            Target("_get_all_gather_input_metadatas", describe_inputs)
        ],
        f"{PACKAGE}._fsdp_param_group": [
            Target("FSDPParamGroup.pre_forward", _gather),
            Target("FSDPParamGroup.pre_backward", _gather),
            Target("FSDPParamGroup.unshard", unshard),
            Target("FSDPParamGroup.wait_for_unshard", _finish_gather),
            Target("foreach_all_gather_copy_out", phases.COPY_OUT),
            Target("FSDPParamGroup._to_sharded", _release),
            Target("FSDPParamGroup._to_sharded_post_forward", _release),
        ],
        f"{PACKAGE}._fsdp_state": [
            Target("FSDPState._root_post_backward_final_callback", kit.stall),
        ],
    }


def _name(group: Any) -> str:
    return group._module_fqn or ROOT_MODULE


def _phase(name: str, group: Any) -> Phase:
    return phases.of_module(name, _name(group))


def _gather(group: Any, *args: Any, **kwargs: Any) -> Phase | None:
    return None if group.is_unsharded else _phase("param_gather", group)


def _finish_gather(group: Any) -> Phase | None:
    return _phase("param_gather", group) if group._all_gather_result else None


def _release(group: Any) -> Phase | None:
    return _phase("param_release", group) if group.is_unsharded else None
