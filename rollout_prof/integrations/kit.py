"""What every integration works with."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType

from rollout_prof.integrations.generation import Generations
from rollout_prof.integrations.models import Models
from rollout_prof.record.patching import Patcher, Target
from rollout_prof.record.session import Session

# By module name: functions to wrap, and functions to call with the module.
Table = dict[str, list[Target | Callable[[ModuleType], None]]]


class Kit:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.patcher = Patcher(session)
        self.generations = Generations(session)
        self.models = Models(session, self.patcher, self.generations)
