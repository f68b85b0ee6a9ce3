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

    return {
        "transformers.generation.utils": [
            Target("GenerationMixin.generate", kit.models.generate),
            Target("GenerationMixin._prefill", prefill, optional=True),
            Target("StoppingCriteriaList.__call__", stopping_criteria),
        ]
    }
