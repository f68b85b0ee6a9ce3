"""Appends frames to one process's log from a thread of its own, so nobody waits for the disk."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable
from io import FileIO

from rollout_prof.store.format import FILE_HEADER, MAGIC, VERSION, Batch

DETAIL_BACKLOG_BYTES = 8 << 20
MAX_BACKLOG_BYTES = 32 << 20
RETRY_S = 1.0


class Writer:
    """A log never has a hole: while the disk is away, detail is dropped and the rest waits."""

    def __init__(self, path: str, warn: Callable[[str, str], None]) -> None:
        self._path = path
        self._warn = warn
        self._file: FileIO | None = None
        self._backlog = deque([FILE_HEADER.pack(MAGIC, VERSION)])
        self._queued = FILE_HEADER.size
        self._written = 0
        self._gave_up = False
        self._closing = threading.Event()
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, name="rollout-prof-writer", daemon=True)
        self._thread.start()

    def put(self, essentials: Batch, detail: Batch) -> None:
        backlog = self._queued - self._written
        if self._gave_up or backlog > MAX_BACKLOG_BYTES:
            self._gave_up = True
            self._warn("disk", f"{self._path} takes no writes; the recording ends here")
            return
        frames = essentials.encode()
        if detail and backlog > DETAIL_BACKLOG_BYTES:
            self._warn("disk", f"writes to {self._path} are slow; some spans are left out")
        elif detail:
            frames += detail.encode()
        self._queued += len(frames)
        self._backlog.append(frames)
        self._wake.set()

    def close(self, deadline_s: float) -> None:
        self._closing.set()
        self._wake.set()
        self._thread.join(deadline_s)
        if self._thread.is_alive():
            self._warn("disk", f"writes to {self._path} do not return; its end is missing")

    def _run(self) -> None:
        closing = False
        while not closing:
            self._wake.wait()
            self._wake.clear()
            closing = self._closing.is_set()
            try:
                self._write_backlog()
                if closing and self._file:
                    self._file.close()
            except (OSError, ValueError) as error:
                cause = getattr(error, "strerror", None) or error
                self._warn("disk", f"cannot write {self._path}: {cause}. Training goes on.")
                self._closing.wait(RETRY_S)

    def _write_backlog(self) -> None:
        if self._file is None:
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
            self._file = FileIO(self._path, "x")
        while self._backlog:
            data = self._backlog[0]
            count = self._file.write(data)
            self._written += count
            if count < len(data):
                self._backlog[0] = data[count:]
            else:
                self._backlog.popleft()
