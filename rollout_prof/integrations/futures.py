"""Hears of a collective's end from the backend's own thread."""

from __future__ import annotations

import atexit
import os
import time
from collections.abc import Callable
from typing import Any

from rollout_prof.store.format import UNKNOWN

EXIT_DEADLINE_S = 60

_outstanding: dict[object, int] = {}  # by the id of the process that waits


def future_of(work: Any) -> Any:
    try:
        return work.get_future()
    except RuntimeError:  # gloo has none for reduce-scatter, send and receive
        return None


def when_done(future: Any, tell: Callable[[int], None]) -> None:
    """`tell` gets the time, or UNKNOWN if the collective failed."""

    def done(finished: Any) -> None:
        now = time.perf_counter_ns()
        try:
            finished.value()
        except Exception:
            now = UNKNOWN
        tell(now)
        _outstanding.pop(done, None)

    _outstanding[done] = os.getpid()
    future.add_done_callback(done)


@atexit.register
def _outlive_callbacks() -> None:
    """A callback into a Python that is shutting down aborts the process.

    The backend would wait for the same work before the process could end.
    """
    deadline = time.monotonic() + EXIT_DEADLINE_S
    while os.getpid() in list(_outstanding.values()) and time.monotonic() < deadline:
        time.sleep(0.05)
