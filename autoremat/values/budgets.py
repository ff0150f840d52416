"""The forms that a memory budget can take."""

from __future__ import annotations

import contextlib
import math
import numbers
import re
import reprlib
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal, NoReturn

from autoremat import _released

_FORMS = (
    'bytes (6442450944, 6e9, "6GiB", "6 GB", "512mib"), a share of the unplanned peak '
    '(0.4, "40%"), "min", "auto", or Budget(total="24GiB")'
)
_AMOUNT = re.compile(
    r"((?:\d{1,40}(?:\.\d{0,40})?|\.\d{1,40})(?:e[+-]?\d{1,2})?) ?(%|[kmgt]i?b|b|)", re.ASCII
)
_UNITS = {"b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
LEAST_BARE_BYTES = 1024
"""A number below this with no unit is more likely GiB or a percentage than bytes."""
_MOST = {"bytes": 1 << 60, "share": 1 << 16}
"""The planner counts bytes in 64 bits."""


class BudgetError(RuntimeError):
    """No plan fits the budget. `minimum` is the least number of bytes found to work."""

    def __init__(self, message: str, minimum: int) -> None:
        super().__init__(message)
        self.minimum = minimum

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.minimum), vars(self)


class BudgetWarning(RuntimeWarning):
    """A step has gone over the budget, and has been finished all the same."""


@dataclass(frozen=True, kw_only=True)
class Budget:
    """A budget for everything on the device: weights, buffers and optimizer state count too."""

    total: int | float | str

    def __post_init__(self) -> None:
        parse(self)


BudgetLike = int | float | str | Budget


@_released.pickled
@dataclass(frozen=True)
class Limit:
    """A budget that has been understood."""

    kind: Literal["bytes", "share", "total", "min", "auto", "policy"]
    amount: Fraction = Fraction(0)


def parse(budget: object) -> Limit:
    if isinstance(budget, Budget):
        inner = parse(budget.total)
        if inner.kind != "bytes":
            raise ValueError(f'Budget(total=) takes bytes, such as "24GiB", not {budget.total!r}')
        return Limit("total", inner.amount)
    if isinstance(budget, str):
        limit = _parse_text(budget)
    elif isinstance(budget, bool) or not isinstance(budget, numbers.Real):
        _reject(budget, f"is a {type(budget).__name__}", TypeError)
    elif isinstance(budget, numbers.Integral):
        limit = _parse_number(budget, Fraction(int(budget)), True)
    elif not math.isfinite(budget):
        _reject(budget, "is not a finite number")
    else:
        limit = _parse_number(budget, Fraction(str(budget)), False)
    if limit.amount > _MOST.get(limit.kind, 0):
        raise ValueError('The memory budget is too large to count. For no limit, give "100%".')
    return limit


def _parse_text(budget: str) -> Limit:
    text = " ".join(budget.split()).lower()
    if text in ("min", "auto"):
        return Limit("min" if text == "min" else "auto")
    if not (match := _AMOUNT.fullmatch(text)):
        _reject(budget, "cannot be read")
    number, unit = Fraction(match[1]), match[2]
    if not unit or not number:
        return _parse_number(budget, number, match[1].isdigit())
    if unit == "%":
        return Limit("share", number / 100)
    if number * _UNITS[unit] < 1:
        _reject(budget, "is less than one byte")
    return Limit("bytes", number * _UNITS[unit])


def _parse_number(budget: object, number: Fraction, is_integer: bool) -> Limit:
    if number <= 0:
        _reject(budget, "is not above zero")
    if number < 1 or (number == 1 and not is_integer):
        return Limit("share", number)
    if number < LEAST_BARE_BYTES:
        _reject(budget, f'has no unit. Did you mean "{float(number):g}GiB"?')
    return Limit("bytes", number)


def bytes_in(size: object) -> int | None:
    """What a size such as "64GiB" stands for. None for anything else."""
    with contextlib.suppress(TypeError, ValueError):
        if (limit := parse(size)).kind == "bytes":
            return int(limit.amount)
    return None


def _reject(budget: object, why: str, error: type[Exception] = ValueError) -> NoReturn:
    stop = "" if why.endswith("?") else "."
    raise error(f"The memory budget {reprlib.repr(budget)} {why}{stop} A budget is {_FORMS}.")
