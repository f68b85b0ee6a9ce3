"""The report for a terminal."""

from __future__ import annotations

from typing import TextIO

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rollout_prof.analysis.summary import Summary
from rollout_prof.render.page import sections
from rollout_prof.render.section import Section
from rollout_prof.render.text import plain

RULE_UNDER_HEADER = box.Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)


def write_table(summary: Summary, out: TextIO, *, every_phase: bool = False) -> None:
    # Everything is a Text, so that a name is never read as markup.
    console = Console(file=out, width=None if out.isatty() else 80)
    for position, section in enumerate(sections(summary, every_phase=every_phase)):
        if position:
            console.print()
        if section.title:
            console.print(Text(plain(section.title), "bold"))
        for line in section.lines:
            console.print(Text(plain(line), "" if section.title else "yellow"))
        if section.rows:
            console.print(_table(section, console.width))
            for note in section.notes:
                console.print(Text(note, "dim"))


def _table(section: Section, width: int) -> Table:
    table = Table(box=RULE_UNDER_HEADER, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    rows = [["  " * depth + plain(name), *figures] for depth, (name, *figures) in section.rows]
    figures_width = sum(max(map(len, cells)) + 2 for cells in list(zip(section.columns, *rows))[1:])  # noqa: B905
    # A long name folds; a figure is never cut.
    table.add_column(section.columns[0], overflow="fold", max_width=max(12, width - figures_width))
    for title in section.columns[1:]:
        table.add_column(title, justify="right", no_wrap=True)
    for cells in rows:
        table.add_row(*map(Text, cells))
    return table
