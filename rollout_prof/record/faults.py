"""A fault in the profiler warns once, and training goes on."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager

# Not `warnings`: a job run with -W error would raise ours.
logger = logging.getLogger("rollout_prof")


class Faults:
    def __init__(self) -> None:
        self._topics: set[str] = set()
        self.messages: list[str] = []

    def warn(self, topic: str, message: str) -> None:
        """Log the first message on each topic, and keep it for the report."""
        if topic not in self._topics:
            self._topics.add(topic)
            self.messages.append(message)
            logger.warning("rollout-prof: %s", message)

    def report(self, doing: str, error: Exception) -> None:
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
        self.warn(doing, f"{doing} failed ({cause}). Training goes on.")

    @contextmanager
    def contained(self, doing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.report(doing, error)
