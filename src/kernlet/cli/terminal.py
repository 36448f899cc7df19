"""What the command prints. Names from files and drivers stay text: no markup or escape in them has effect."""

from __future__ import annotations

import contextlib
import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

_CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def _printable(text: str) -> str:
    return _CONTROLS.sub(lambda found: repr(found[0])[1:-1], text)


def say(message: str = "") -> None:
    print(_printable(message))


def note(message: str) -> None:
    print(_printable(message), file=sys.stderr)


def _column(heading: str) -> Column:
    """A heading that starts with > is that of numbers. One with ~ is cut short on a narrow terminal."""
    if heading[0] == "~" and sys.stdout.isatty():
        return Column(heading[1:], ratio=1, no_wrap=True)
    return Column(heading.lstrip(">~"), justify="right" if heading[0] == ">" else "left", overflow="fold")


def show_table(rows: Iterable[Sequence[str]], headings: Sequence[str] = ()) -> None:
    columns = list(map(_column, headings))
    is_wide = any(column.flexible for column in columns)
    table = Table(*columns, box=None, show_header=bool(headings), pad_edge=False, expand=is_wide)
    for row in rows:
        table.add_row(*(Text(_printable(cell).replace("\n", " ")) for cell in row))
    # A pipe has no width, and whatever reads it expects a row on each line.
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def show_json(document: Any) -> None:
    """JSON has no infinity or NaN, so they become null."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(value) for key, value in item.items()}
        if isinstance(item, list | tuple):
            return list(map(finite, item))
        return None if isinstance(item, float) and not math.isfinite(item) else item

    print(json.dumps(finite(document), indent=2))


@contextlib.contextmanager
def progress(
    activity: str, total: int | None = None, is_timing: bool = False
) -> Iterator[Callable[[], None]]:
    """A bar on a terminal, and a function that advances it. While timing, only that function draws it."""
    if not sys.stderr.isatty():
        yield lambda: None
        return
    from rich import progress

    columns = [progress.TextColumn("{task.description}", markup=False), progress.BarColumn()]
    counts = [] if total is None else [progress.MofNCompleteColumn()]
    with progress.Progress(
        *columns,
        *counts,
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        auto_refresh=not is_timing,
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        task = bar.add_task(_printable(activity), total=total)
        yield lambda: bar.update(task, advance=1, refresh=is_timing)


def _scaled(number: float, units: Sequence[str], base: int) -> str:
    for unit in units:
        if number < 999.5 or unit == units[-1]:
            break
        number /= base
    return f"{number:.3g} {unit}" if number < 999.5 else f"{number:.0f} {unit}"


def as_seconds(seconds: float) -> str:
    return _scaled(seconds * 1e6, ["us", "ms", "s"], 1000)


def as_bytes(count: float) -> str:
    return _scaled(count, ["B", "KiB", "MiB", "GiB"], 1024)


def as_count(count: float) -> str:
    return _scaled(count, ["", "k", "M", "G", "T"], 1000).rstrip()


def as_nodes(nodes: Sequence[str]) -> str:
    """The first, which is enough to find them in the model."""
    first = "".join(node if len(node) <= 48 else f"{node[:45]}..." for node in nodes[:1])
    return first + f" and {len(nodes) - 1} more" * (len(nodes) > 1)


def as_shape(shape: Iterable[Any]) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"
