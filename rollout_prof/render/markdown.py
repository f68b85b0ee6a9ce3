"""The report as GitHub-flavoured Markdown."""

from __future__ import annotations

import re
from typing import TextIO

from rollout_prof.analysis.summary import Summary
from rollout_prof.render.page import sections
from rollout_prof.render.text import plain

# An underscore inside a word is not emphasis. A colon or dot is escaped where it starts a link.
_MARKUP = re.compile(r"[\\`*\[\]|~#@$!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+]")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def write_markdown(summary: Summary, out: TextIO, *, every_phase: bool = False) -> None:
    blocks = []
    for section in sections(summary, every_phase=every_phase):
        if section.title:
            blocks.append(f"## {_escape(section.title)}")
        blocks += map(_escape, section.lines)
        if section.rows:
            rows = [list(section.columns), [":--", *["--:"] * (len(section.columns) - 1)]]
            for depth, (name, *figures) in section.rows:
                rows.append(["&emsp;" * depth + _escape(name), *map(_escape, figures)])
            blocks.append("\n".join(f"| {' | '.join(cells)} |" for cells in rows))
            blocks += map(_escape, section.notes)
    out.write("\n\n".join(blocks) + "\n")


def _escape(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", plain(text)).translate(_ENTITIES)
