"""What every integration works with."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any

from rollout_prof.integrations.generation import Generations
from rollout_prof.integrations.models import Models
from rollout_prof.record.patching import Around, Patcher, Target
from rollout_prof.record.phase import Phase
from rollout_prof.record.session import Session

# By module name: functions to wrap, and functions to call with the module.
Table = dict[str, list[Target | Callable[[ModuleType], None]]]


class Kit:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.patcher = Patcher(session)
        self.generations = Generations(session)
        self.models = Models(session, self.patcher, self.generations)

    def stall(self, *args: Any, **kwargs: Any) -> Around:
        """Round a call in which the step waits for collectives that were started earlier."""
        end = self.session.collectives.begin_stall()
        try:
            yield
        finally:
            end()

    def once(self, phase: Phase) -> AbstractContextManager[None]:
        """`phase`, unless the caller is in it already."""
        return nullcontext() if self.session.timeline.already_times(phase) else phase
