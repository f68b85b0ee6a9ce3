"""Python's garbage collections, as the phase `gc`."""

from __future__ import annotations

import gc

from rollout_prof.record.session import Session


class GarbageCollections:
    def __init__(self, session: Session) -> None:
        self._session = session

    def start(self) -> None:
        gc.callbacks.append(self._on_collection)

    def stop(self) -> None:
        if self._on_collection in gc.callbacks:
            gc.callbacks.remove(self._on_collection)

    def _on_collection(self, event: str, info: dict[str, int]) -> None:
        # The youngest generation is collected often, in about the time that timing it takes.
        if info["generation"] > 0:
            with self._session.faults.contained("timing garbage collection"):
                if event == "start":
                    self._session.timeline.begin_collection()
                else:
                    self._session.timeline.end_collection()
