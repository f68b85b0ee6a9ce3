"""torchao's FP8 all-gather. Activations pass through the same functions, outside any gather."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rollout_prof.integrations import phases
from rollout_prof.integrations.kit import Kit, Table
from rollout_prof.record.patching import Target
from rollout_prof.record.phase import Phase

PRECOMPUTE = "precompute_float8_dynamic_scale_for_fsdp"


def targets(kit: Kit) -> Table:
    def in_a_gather(phase: Phase) -> Callable[..., Phase | None]:
        def pick(*args: Any, **kwargs: Any) -> Phase | None:
            return phase if kit.session.timeline.current().name == "param_gather" else None

        return pick

    cast = Target("hp_tensor_and_scale_to_float8", in_a_gather(phases.FP8_CAST))
    return {
        "torchao.float8.float8_scaling_utils": [
            Target("tensor_to_scale", in_a_gather(phases.FP8_AMAX)),
            cast,
        ],
        "torchao.float8.fsdp_utils": [
            Target(PRECOMPUTE, phases.FP8_PRECOMPUTE, everywhere=True),
            cast,
        ],
    }
