"""Lines and tables that show as text in a terminal and as HTML in a notebook."""

from __future__ import annotations

import functools
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass

import jinja2
import rich.console
import rich.table
import rich.text

from autoremat.values.text import UNITS, format_bytes, printable

_NEVER_WRAPS = 1 << 20


@dataclass(frozen=True)
class Table:
    """Rows of text, with a header and a total if they are given."""

    align: str
    """`<` or `>` for each column."""
    header: Sequence[str] | None
    rows: Sequence[Sequence[str]]
    total: Sequence[str] | None = None


Block = str | Table


class Listing(str):
    """Text that shows as it prints at a prompt, and as tables in a notebook."""

    _blocks: Sequence[Block]

    @classmethod
    def of(cls, blocks: Sequence[Block]) -> Listing:
        lines: list[str] = []
        for before, block in zip([None, *blocks], blocks, strict=False):
            headed = isinstance(block, Table) and block.header is not None
            lines += [""] if before is not None and (headed or isinstance(before, Table)) else []
            lines += _lines(block) if isinstance(block, Table) else [printable(block)]
        listing = cls("\n".join(lines))
        listing._blocks = blocks
        return listing

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return templates().get_template("notebook.html").render(blocks=self._blocks)


@functools.cache
def templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("autoremat"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(printable=printable, bytes=format_bytes, percent=percent)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def percent(share: float, sign: str = "") -> str:
    return f"{round(share * 1000) / 10:{sign}.1f}%"


def duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if abs(seconds) >= size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds * 1e6:.0f} us"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def byte_column(sizes: Sequence[int]) -> list[str]:
    """The sizes and then their total, in one unit, rounded so that they add up as printed."""
    total = sum(sizes)
    unit, size, decimals = next((u for u in UNITS if abs(total) >= u[1]), UNITS[-1])
    decimals = 2 if decimals and abs(total) < 10 * size else decimals
    target = round(total * 10**decimals / size)
    steps = _apportioned([count * 10**decimals / size for count in sizes], target)
    return [f"{step / 10**decimals:.{decimals}f} {unit}" for step in (*steps, target)]


def percent_column(shares: Sequence[float], total: float) -> list[str]:
    """As `byte_column`, for shares."""
    steps = _apportioned([share * 1000 for share in shares], round(total * 1000))
    return [*(percent(step / 1000) for step in steps), percent(total)]


def _apportioned(values: Sequence[float], total: int) -> list[int]:
    """Whole numbers that sum to `total`: the largest remainders round up."""
    steps = [math.floor(value) for value in values]
    by_remainder = sorted(range(len(values)), key=lambda index: steps[index] - values[index])
    for index in by_remainder[: max(total - sum(steps), 0)]:
        steps[index] += 1
    return steps


def _lines(table: Table) -> list[str]:
    grid = rich.table.Table.grid(padding=(0, 2))
    for side in table.align:
        grid.add_column(justify="left" if side == "<" else "right", no_wrap=True)
    for row in filter(None, (table.header, *table.rows, table.total)):
        # As `Text`, so that brackets and colons in a name are not taken for markup.
        grid.add_row(*(rich.text.Text(printable(cell)) for cell in row))
    out = io.StringIO()
    rich.console.Console(
        file=out, width=_NEVER_WRAPS, color_system=None, force_jupyter=False, legacy_windows=False
    ).print(grid)
    return [f"  {line}".rstrip() for line in out.getvalue().splitlines()]
