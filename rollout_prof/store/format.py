"""The layout of a log. docs/format.md describes it in full."""

from __future__ import annotations

import json
import struct
import sys
import zlib
from array import array
from collections import defaultdict
from typing import Any

VERSION = 1
SUFFIX = ".rplog"
MAGIC = b"rollout-prof log"
FILE_HEADER = struct.Struct("<16sI")  # magic, version
FRAME_HEADER = struct.Struct("<II")  # size and CRC-32 of the compressed body
MAX_FRAME_BYTES = 256 << 20

HOST, DEVICE = 0, 1
TRAINING_TRACK = 0

# Where a phase ran: on the training thread's timeline, or beside it.
TIMELINE, CONCURRENT, SIDE_STREAM = "timeline", "concurrent", "side_stream"

# Each table is rows of little-endian int64.
TABLES = {
    "cuts": ("clock", "window", "time"),
    "totals": ("clock", "window", "node", "calls", "time"),
    "runs": ("clock", "window", "node", "track", "count"),
    "spans": ("start", "end"),
    "anchors": ("device", "host"),
    "memory": (
        *("window", "node", "on_device", "start", "end"),
        *("before", "after", "peak_before", "peak_after", "reserved"),
    ),
}


class Batch:
    """The contents of one frame: lists of JSON records, and integer tables."""

    def __init__(self) -> None:
        self.records: defaultdict[str, list[Any]] = defaultdict(list)
        self.tables: defaultdict[str, array[int]] = defaultdict(lambda: array("q"))

    def __bool__(self) -> bool:
        return bool(self.records or self.tables)

    def encode(self) -> bytes:
        sizes = {name: len(values) for name, values in self.tables.items()}
        head = json.dumps({"records": self.records, "tables": sizes}, separators=(",", ":"))
        if sys.byteorder == "big":
            for values in self.tables.values():
                values.byteswap()
        body = zlib.compress(b"".join([head.encode(), b"\n", *self.tables.values()]), 1)
        return FRAME_HEADER.pack(len(body), zlib.crc32(body)) + body
