"""Which thread, and which asyncio task on it, is the one that trains."""

from __future__ import annotations

import asyncio
import sys
import threading

from rollout_prof.record.beside import Caller


def current_caller() -> Caller:
    loop = asyncio._get_running_loop()
    return threading.get_ident(), asyncio.current_task(loop) if loop else None


class Owner:
    def __init__(self) -> None:
        self.claim()

    def claim(self) -> None:
        self.caller = current_caller()
        self._thread = threading.current_thread()
        self._autograd_thread: int | None = None

    @property
    def gone(self) -> bool:
        task = self.caller[1]
        return not self._thread.is_alive() or (isinstance(task, asyncio.Task) and task.done())

    def lends_to(self, thread: int) -> bool:
        """On a device, autograd runs backward hooks on its own thread while the owner waits."""
        torch = sys.modules.get("torch")
        if self._autograd_thread is None and torch and torch._C._current_graph_task_id() != -1:
            self._autograd_thread = thread
        return thread == self._autograd_thread

    def end_loan(self) -> None:
        self._autograd_thread = None
