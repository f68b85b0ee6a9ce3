"""One call of a generator, however many wrapped functions it passes through."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from rollout_prof.integrations.phases import DECODE, PREFILL
from rollout_prof.record.phase import Phase
from rollout_prof.record.session import Session


@dataclass
class Generation:
    models: list[Any] = field(default_factory=list)
    first_pass_is_prefill: bool = True
    in_prefill: bool = False
    on_graphs: bool = False
    # What the job's own stopping criteria said after each token, where it has any.
    stop_flags: list[Any] | None = None
    running: list[tuple[int, int]] = field(default_factory=list)  # host time, sequences
    _stage: Phase | None = None

    def next_pass(self) -> Phase:
        is_prefill = self.first_pass_is_prefill or self.in_prefill
        self.first_pass_is_prefill = False
        return PREFILL if is_prefill else DECODE

    def stage(self, phase: Phase | None) -> None:
        """Move on to `phase`: for work that lies between functions, not inside one."""
        if phase is not self._stage:
            if self._stage:
                self._stage.__exit__(None, None, None)
            self._stage = phase
            if phase:
                phase.__enter__()


class Generations:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._current: ContextVar[Generation | None] = ContextVar("generation", default=None)

    @property
    def current(self) -> Generation | None:
        return self._current.get()

    @contextmanager
    def begin(self, rollout: Phase, model: Any) -> Iterator[Generation]:
        generation = Generation([model])
        token = self._current.set(generation)
        try:
            with rollout:
                try:
                    yield generation
                finally:
                    generation.stage(None)
        finally:
            self._current.reset(token)

    def stage(self, phase: Phase | None) -> None:
        if generation := self.current:
            generation.stage(phase)

    def decode_pass(self, *args: Any, **kwargs: Any) -> Phase | None:
        """For a call that stands for a forward pass, as the replay of a graph does."""
        return (
            DECODE if self.current and self._session.timeline.current().name == "rollout" else None
        )
