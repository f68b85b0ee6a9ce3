"""DeepSpeed's `HybridEngineRollout`: batched, on graphs, and with continuous batching."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter_ns
from typing import Any

from rollout_prof.integrations import phases
from rollout_prof.integrations.deepspeed_engine import track_engine
from rollout_prof.integrations.kit import Kit, Table
from rollout_prof.integrations.tokens import Lengths, response_lengths
from rollout_prof.record.patching import Around, Target
from rollout_prof.record.phase import Phase


def targets(kit: Kit) -> Table:
    generations = kit.generations

    def generate(rollout: Any, request: Any, sampling: Any) -> Around:
        module = track_engine(kit, rollout.engine)
        with generations.begin(kit.models.phase("rollout", module), module) as generation:
            slots = getattr(sampling, "continuous_batch_size", None)
            generation.first_pass_is_prefill = slots is None
            batch = yield
            lengths = _lengths(rollout, request, batch)
            kit.models.count_tokens(module, generation, lengths, slots=slots)

    def batched(*args: Any, **kwargs: Any) -> Around:
        if generation := generations.current:
            generation.first_pass_is_prefill = True
            yield from stages(phases.PROMPT_EXPANSION, None)()

    def stages(during: Phase | None, after: Phase | None) -> Callable[..., Around]:
        def around(*args: Any, **kwargs: Any) -> Around:
            generations.stage(during)
            yield
            generations.stage(after)

        return around

    def begins(stage: Phase | None) -> Callable[..., None]:
        return lambda *args, **kwargs: generations.stage(stage)

    def schedule(*args: Any, **kwargs: Any) -> Around:
        generation = generations.current
        if not generation or kit.session.timeline.already_times(phases.SCHEDULE):
            return
        generation.stage(phases.SCHEDULE)
        update = yield
        if not generation.running or generation.running[-1][1] != len(update.active):
            generation.running.append((perf_counter_ns(), len(update.active)))
        # The eager loop goes on to compact its cache; the graph loop keeps rows where they are.
        compacts = update.active and not generation.on_graphs
        generation.stage(phases.CACHE_MANAGE if compacts else None)

    def on_graphs(*args: Any, **kwargs: Any) -> None:
        if generation := generations.current:
            generation.on_graphs = True

    methods: dict[str, Any] = {
        "generate": generate,
        "sync_weights": lambda rollout, *args, **kwargs: kit.models.phase(
            "weight_sync", track_engine(kit, rollout.engine)
        ),
        "_generate_batched": batched,
        "_generation_kwargs": begins(None),
        "_generate_graph": begins(None),
        "_pad_after_eos": begins(phases.POST_PROCESS),
        "_capture_static_graph": phases.GRAPH_CAPTURE,
        "_generate_continuous_graph": on_graphs,
        "_continuous_prefill": stages(phases.CACHE_MANAGE, None),
        "_continuous_prefill_cache": stages(phases.PREFILL, phases.CACHE_MANAGE),
        "_call_model": generations.decode_pass,
        "_capture_bucket": phases.GRAPH_CAPTURE,
        "_build_continuous_batch": phases.POST_PROCESS,
    }
    return {
        "deepspeed.runtime.rollout.hybrid_engine_rollout": [
            Target(f"HybridEngineRollout.{name}", action) for name, action in methods.items()
        ],
        "deepspeed.runtime.rollout.continuous_batching": [
            Target("ContinuousBatchScheduler.submit", phases.SCHEDULE),
            Target("ContinuousBatchScheduler.schedule", schedule),
            Target("ContinuousBatchScheduler.advance", schedule),
        ],
    }


def _lengths(rollout: Any, request: Any, batch: Any) -> Lengths:
    count, width = request.prompt_ids.shape
    responses = batch.input_ids[:, width:]
    # Not the response's mask, which also hides a pad token that the model really sampled.
    end_tokens = getattr(rollout, "_eos_token_ids", lambda: rollout.tokenizer.eos_token_id)()
    return Lengths(
        batch.attention_mask[:, :width].ne(0).sum(dim=1),
        response_lengths(responses, end_tokens),
        *(count, width, responses.shape[1]),
    )
