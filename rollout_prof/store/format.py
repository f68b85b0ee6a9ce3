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
OVERLAY = "overlay"  # named after the fact, over time that other phases already hold
UNKNOWN = -1  # in place of a time

# Each table is rows of int64.
TABLES = {
    "cuts": ("clock", "window", "time"),
    "totals": ("clock", "window", "node", "calls", "time"),
    "runs": ("clock", "window", "node", "track", "count"),
    "spans": ("start", "end"),
    "anchors": ("device", "host"),
    "collectives": (
        "window",
        "node",
        "kind",
        "order",
        "clock",
        "blocking",
        "queued",
        "start",
        "end",
    ),
    "stalls": ("clock", "node", "start", "end"),
    "memory": (
        *("window", "node", "on_device", "start", "end"),
        *("before", "after", "peak_before", "peak_after", "reserved"),
    ),
}

# CPython fills an array of unsigned longs four times as fast as one of long longs.
_QUICKEST_TYPE = "L" if array("L").itemsize == 8 else "q"


class Batch:
    """The contents of one frame: lists of JSON records, and integer tables."""

    def __init__(self) -> None:
        self.records: defaultdict[str, list[Any]] = defaultdict(list)
        self.tables: defaultdict[str, array[int]] = defaultdict(lambda: array("q"))

    def add_spans(self, edges: list[int]) -> None:
        self.tables["spans"].frombytes(array(_QUICKEST_TYPE, edges).tobytes())

    def __bool__(self) -> bool:
        return bool(self.records or self.tables)

    def encode(self) -> bytes:
        sizes = {name: len(values) for name, values in self.tables.items()}
        head = json.dumps({"records": self.records, "tables": sizes}, separators=(",", ":"))
        # Like bytes together: it halves both the size and the time to compress.
        numbers = b"".join(self.tables.values())
        planes = [numbers[byte::8] for byte in range(8)][:: 1 if sys.byteorder == "little" else -1]
        body = zlib.compress(b"".join([head.encode(), b"\n", *planes]), 1)
        return FRAME_HEADER.pack(len(body), zlib.crc32(body)) + body
