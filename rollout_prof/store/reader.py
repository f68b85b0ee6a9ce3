"""Reads one process's log. Whatever follows a torn or damaged frame is left out, and said so."""

from __future__ import annotations

import json
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from rollout_prof.store import format
from rollout_prof.store.names import NodeInfo

Ints = NDArray[np.int64]
Table = dict[str, Ints]


class RunError(ValueError):
    """A run that cannot be read. The message names the file and the cause."""


class NewerFormatError(RunError):
    pass


class _BadFrame(Exception):
    def __init__(self, *, torn: bool) -> None:
        self.torn = torn


@dataclass
class Log:
    path: Path
    records: defaultdict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    tables: dict[str, Table] = field(default_factory=dict)
    nodes: list[NodeInfo] = field(default_factory=list)
    damage: str | None = None
    torn: bool = False

    @property
    def process(self) -> dict[str, Any]:
        described: dict[str, Any] = self.records["process"][-1]
        return described


def read_log(path: Path) -> Log:
    log = Log(path)
    chunks: dict[str, list[memoryview]] = {name: [] for name in format.TABLES}
    try:
        with path.open("rb") as file:
            _check_header(path, file.read(format.FILE_HEADER.size))
            good_until = file.tell()
            try:
                for body in _frames(file):
                    _add_frame(log, chunks, body)
                    good_until = file.tell()
            except _BadFrame as bad:
                cause = "cut off" if bad.torn else "damaged"
                log.torn, log.damage = bad.torn, f"{path} is {cause} at byte {good_until:,}"
    except OSError as error:
        raise RunError(f"cannot read {path}: {error.strerror}") from None
    if not log.records["process"]:
        raise RunError(log.damage or f"{path} is empty: its process recorded nothing")
    for name, columns in format.TABLES.items():
        rows = np.frombuffer(b"".join(chunks.pop(name)), "<i8").reshape(-1, len(columns))
        log.tables[name] = dict(zip(columns, rows.T, strict=True))
    return log


def _check_header(path: Path, header: bytes) -> None:
    if not header:
        raise RunError(f"{path} is empty: its process recorded nothing")
    if not header.startswith(format.MAGIC[: len(header)]):
        raise RunError(f"{path} is not a rollout-prof log, or its first bytes are damaged")
    if len(header) < format.FILE_HEADER.size:
        raise RunError(f"{path} is cut off inside its header")
    _, version = format.FILE_HEADER.unpack(header)
    if version > format.VERSION:
        raise NewerFormatError(
            f"{path} has format version {version}, newer than this rollout-prof reads "
            f"(up to {format.VERSION}). Upgrade rollout-prof."
        )
    if version < 1:
        raise RunError(f"{path} is damaged: there is no format version {version}")


def _frames(file: BinaryIO) -> Iterator[bytes]:
    while header := file.read(format.FRAME_HEADER.size):
        if len(header) < format.FRAME_HEADER.size:
            raise _BadFrame(torn=True)
        size, checksum = format.FRAME_HEADER.unpack(header)
        if size > format.MAX_FRAME_BYTES:
            raise _BadFrame(torn=False)
        compressed = file.read(size)
        if len(compressed) < size or zlib.crc32(compressed) != checksum:
            raise _BadFrame(torn=len(compressed) < size)
        inflater = zlib.decompressobj()
        try:
            body = inflater.decompress(compressed, format.MAX_FRAME_BYTES)
        except zlib.error:
            raise _BadFrame(torn=False) from None
        if not inflater.eof:
            raise _BadFrame(torn=False)
        yield body


def _add_frame(log: Log, chunks: dict[str, list[memoryview]], body: bytes) -> None:
    """Adds all of the frame or none of it. Unknown records and tables are passed over."""
    try:
        at = body.index(b"\n") + 1
        head = json.loads(body[:at])
        records = {kind: list(items) for kind, items in head["records"].items()}
        nodes = [
            NodeInfo(*(node[name] for name in NodeInfo._fields))
            for node in records.pop("nodes", ())
        ]
        numbers = memoryview(np.frombuffer(body, np.uint8, offset=at).reshape(8, -1).T.tobytes())
        tables, at = {}, 0
        for name, count in head["tables"].items():
            if name in chunks:
                if count % len(format.TABLES[name]):
                    raise ValueError(name)
                tables[name] = numbers[at : at + 8 * count]
            at += 8 * count
        if at != len(numbers):
            raise ValueError(at)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise _BadFrame(torn=False) from None
    log.nodes += nodes
    if "heartbeat" in records:
        log.records["heartbeat"].clear()  # only the latest matters
    for kind, items in records.items():
        log.records[kind] += items
    for name, values in tables.items():
        chunks[name].append(values)
