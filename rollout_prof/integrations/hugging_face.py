"""Hugging Face `generate`."""

from __future__ import annotations

from typing import Any

from rollout_prof.integrations.kit import Kit, Table
from rollout_prof.record.patching import Around, Target


def targets(kit: Kit) -> Table:
    def prefill(*args: Any, **kwargs: Any) -> Around:
        """A chunked prefill takes several passes."""
        if generation := kit.generations.current:
            generation.in_prefill = True
            try:
                yield
            finally:
                generation.in_prefill = False

    def stopping_criteria(*args: Any, **kwargs: Any) -> Around:
        """A sequence that the job's own criteria stop has no end token to find."""
        generation = kit.generations.current
        if generation and generation.stop_flags is not None:
            generation.stop_flags.append((yield))

    def compiled_call(*args: Any, **kwargs: Any) -> Around:
        """A compiled pass never reaches the model's own wrapper, so time it from outside."""
        compiled = yield
        if generation := kit.generations.current:

            def timed(*args: Any, **kwargs: Any) -> Any:
                with generation.next_pass():
                    return compiled(*args, **kwargs)

            return timed

    return {
        "transformers.modeling_utils": [
            Target("PreTrainedModel.get_compiled_call", compiled_call, optional=True),
            lambda module: kit.models.track_class(module.PreTrainedModel),
        ],
        "transformers.generation.utils": [
            Target("GenerationMixin.generate", kit.models.generate),
            Target("GenerationMixin._prefill", prefill, optional=True),
            Target("StoppingCriteriaList.__call__", stopping_criteria),
        ],
    }
