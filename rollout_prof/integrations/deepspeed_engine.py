"""DeepSpeed's engine and HybridEngine."""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from rollout_prof.integrations import phases
from rollout_prof.integrations.kit import Kit, Table
from rollout_prof.record.patching import Around, Target
from rollout_prof.record.phase import Phase


def track_engine(kit: Kit, engine: Any) -> Any:
    """Returns the engine's model."""
    model = kit.models.track(engine.module)
    if model.engine() is not engine:
        model.engine = reference = weakref.ref(engine)
        model.repeats_another_rank = lambda: _tensor_parallel_rank(reference()) > 0
        kit.models.share_with_parts(engine.module)
        # With inference containers, both keep a `generate` that was bound at construction.
        kit.patcher.follow_bound_methods(engine)
        kit.patcher.follow_bound_methods(engine.module)
    return engine.module


def targets(kit: Kit) -> Table:
    models = kit.models

    def labelled(name: str) -> Callable[..., Phase]:
        return lambda engine, /, *args, **kwargs: models.phase(name, track_engine(kit, engine))

    def built(engine: Any, /, *args: Any, **kwargs: Any) -> Around:
        yield
        track_engine(kit, engine)

    def built_earlier(module: ModuleType) -> None:
        base = sys.modules["deepspeed.runtime.engine"].DeepSpeedEngine
        for found in gc.get_referrers(base, *base.__subclasses__()):
            if issubclass(type(found), base) and "module" in vars(found):
                track_engine(kit, found)

    def train(engine: Any, mode: bool = True) -> Phase | None:
        return models.switch(track_engine(kit, engine), mode)

    def evaluate(engine: Any) -> Phase | None:
        return train(engine, False)

    def forward(engine: Any, /, *args: Any, **kwargs: Any) -> Phase | None:
        return models.forward_pass(track_engine(kit, engine))

    def step(engine: Any, /, *args: Any, **kwargs: Any) -> Phase | None:
        kit.session.books.steps.engine_reports_updates = True
        return labelled("optimizer")(engine) if engine.is_gradient_accumulation_boundary() else None

    def generate(engine: Any, /, *args: Any, **kwargs: Any) -> Around:
        yield from models.generate(track_engine(kit, engine), *args, **kwargs)

    def acquire_cache(engine: Any) -> Phase | None:
        releases = engine._config.hybrid_engine.release_inference_cache
        return phases.CACHE_ACQUIRE if releases else None

    def wrap_accelerator(module: ModuleType) -> None:
        for target in (
            Target("empty_cache", phases.EMPTY_CACHE),
            Target("replay_graph", kit.generations.decode_pass, optional=True),
        ):
            kit.patcher.install(type(module.get_accelerator()), target)

    def of_both_engines(engine: str) -> list[Target]:
        return [
            Target(f"{engine}.__init__", built),
            Target(f"{engine}.train", train),
            Target(f"{engine}.eval", evaluate),
            Target(f"{engine}.step", step),
        ]

    return {
        "deepspeed.runtime.engine": [
            *of_both_engines("DeepSpeedEngine"),
            Target("DeepSpeedEngine.forward", forward),
            Target("DeepSpeedEngine.backward", labelled("backward")),
            # Where the job manages accumulation itself, only this call tells an update.
            Target("DeepSpeedEngine._take_model_step", labelled("optimizer")),
            Target("DeepSpeedEngine.save_checkpoint", labelled("checkpoint")),
            Target("DeepSpeedEngine.save_16bit_model", labelled("checkpoint")),
            Target("DeepSpeedEngine.load_checkpoint", labelled("checkpoint")),
            Target("DeepSpeedEngine.offload_states", labelled("offload"), optional=True),
            Target("DeepSpeedEngine.reload_states", labelled("offload"), optional=True),
            Target("DeepSpeedEngine._backward_epilogue", kit.stall, optional=True),
            wrap_accelerator,
            lambda module: models.never_track(module.DeepSpeedEngine),
        ],
        "deepspeed.runtime.hybrid_engine": [
            *of_both_engines("DeepSpeedHybridEngine"),
            Target("DeepSpeedHybridEngine.generate", generate),
            Target("DeepSpeedHybridEngine.fuse_lora_weight", phases.LORA_FUSE),
            Target("DeepSpeedHybridEngine._fuse_lora_layer", phases.LORA_FUSE),
            Target("DeepSpeedHybridEngine.unfuse_lora_weight", phases.LORA_UNFUSE),
            Target("DeepSpeedHybridEngine.unfuse_lora_weight_non_pinned", phases.LORA_UNFUSE),
            Target("DeepSpeedHybridEngine.retake_inference_cache", acquire_cache),
            Target("WorkspaceOp.release_workspace", phases.CACHE_RELEASE),
            built_earlier,
        ],
        "deepspeed.runtime.hybrid_engine_graph": [
            Target("DecodeGraphCache._capture", phases.GRAPH_CAPTURE),
        ],
    }


def _tensor_parallel_rank(engine: Any) -> int:
    if getattr(engine, "autotp_size", int)() > 1:
        return int(sys.modules["deepspeed.utils.groups"].get_tensor_model_parallel_rank())
    mpu = getattr(engine, "mpu", None)
    for name in ("get_tensor_model_parallel_rank", "get_model_parallel_rank"):
        if hasattr(mpu, name):
            return int(getattr(mpu, name)())
    return 0
