"""Memory in use and its high-water mark. The mark is the job's own, so it is never reset."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from typing import NamedTuple

from rollout_prof.record.device import DeviceTimer

_STATUS = re.compile(rb"VmHWM:\s*(\d+) kB\nVmRSS:\s*(\d+) kB")


class Reading(NamedTuple):
    on_device: bool
    used: int
    peak: int
    reserved: int


class Memory:
    def __init__(self, device: DeviceTimer) -> None:
        self._device = device
        self._status: int | None = None
        with suppress(OSError):  # without /proc, resident size is not measured
            self._status = os.open("/proc/self/status", os.O_RDONLY)

    def read(self) -> Reading | None:
        if cuda := self._device.cuda:
            # The allocator's own counters: reading them makes no call to the device.
            stats = cuda.memory_stats_as_nested_dict(self._device.compute_stream.device)
            if not stats:
                return None
            allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
            return Reading(True, allocated["current"], allocated["peak"], reserved["current"])
        if self._status is None or not (found := _STATUS.search(os.pread(self._status, 8192, 0))):
            return None
        return Reading(False, int(found[2]) << 10, int(found[1]) << 10, -1)

    def close(self) -> None:
        if self._status is not None:
            status, self._status = self._status, None
            os.close(status)
