"""What the command prints. Names from files and drivers stay text: Rich reads no markup in them."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text


def note(message: str) -> None:
    print(message, file=sys.stderr)


def show_table(rows: Iterable[Sequence[str]], headings: Sequence[str] = ()) -> None:
    table = Table(*headings, box=None, show_header=bool(headings), pad_edge=False)
    for row in rows:
        table.add_row(*map(Text, row))
    # A pipe has no width, and whatever reads it expects a row on each line.
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)
