"""What the commands share: messages, errors and output files."""

from __future__ import annotations

import gzip
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, NoReturn, TextIO

import typer

from rollout_prof.render.text import plain
from rollout_prof.store.format import SUFFIX

RunArgument = Annotated[Path, typer.Argument(metavar="RUN", help="A run directory, or one log.")]
RunIdOption = Annotated[
    str | None, typer.Option(help="Which run, where RUN holds several. Default: the latest.")
]


def tell(message: str) -> None:
    print(f"rollout-prof: {plain(message)}", file=sys.stderr)


def fail(message: str) -> NoReturn:
    tell(f"error: {message}")
    raise typer.Exit(2)


@contextmanager
def output(path: Path | None) -> Iterator[TextIO]:
    """Standard output, or a file that replaces what was at `path` only once it is whole."""
    if path is None or str(path) == "-":
        yield sys.stdout
        return
    if path.suffix == SUFFIX:
        fail(f"will not write {path}: {SUFFIX} files are recordings")
    draft = None
    try:
        if path.is_file() or not path.exists():  # not /dev/stdout or a pipe
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.resolve().with_name(f".rollout-prof-{os.getpid()}.part")
        opener = gzip.open if path.suffix == ".gz" else open
        with opener(draft or path, "wt", encoding="utf-8", newline="") as file:
            yield file
        if draft:
            draft.replace(path.resolve())
    except OSError as error:
        fail(f"cannot write {path}: {error.strerror}")
    finally:
        if draft and draft.exists():
            draft.unlink()
