"""How commands print. Reports go to standard output, and progress to a terminal only."""

import dataclasses
import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

EMULATED = "The device is emulated: this says nothing of the real one's speed."


def print_json(report: object, **more: object) -> None:
    """Prints dataclasses, dicts and lists. JSON has no NaN or infinity, so they become null."""
    plain = _plain(report)
    print(json.dumps(_plain(more) | plain if more else plain, indent=2))


def _plain(x: Any) -> Any:
    if dataclasses.is_dataclass(x):
        x = vars(x)
    if isinstance(x, dict):
        return {key: _plain(value) for key, value in x.items()}
    if isinstance(x, list | tuple):
        return list(map(_plain, x))
    return None if isinstance(x, float) and not math.isfinite(x) else x


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A heading that starts with ">" has its column set to the right. Cells are never markup."""
    from rich.console import Console
    from rich.table import Table

    grid = Table(box=None, pad_edge=False)
    for heading in headings:
        right = heading.startswith(">")
        grid.add_column(heading.lstrip(">"), justify="right" if right else "left", overflow="fold")
    for row in rows:
        grid.add_row(*(text if text.isprintable() else repr(text) for text in map(str, row)))
    width = None if sys.stdout.isatty() else 1000
    console = Console(markup=False, emoji=False, highlight=False, width=width)
    with console.capture() as captured:
        console.print(grid)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def duration(amount: float, unit: str = "s") -> str:
    if unit != "s":
        return f"{amount:,.0f} {unit}"
    scale, name = (1, "s") if amount >= 1 else (1e3, "ms") if amount >= 1e-3 else (1e6, "us")
    return f"{amount * scale:.{2 if amount * scale < 100 else 0}f} {name}"


@contextmanager
def working(text: str) -> Iterator[Callable[[str], None]]:
    """Shows a spinner while the block runs. It yields a function that changes the text."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status(Text(text)) as status:
        yield lambda news: status.update(Text(news))
