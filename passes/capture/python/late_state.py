"""Python state that hooks and custom functions read in the backward pass.

A traced backward has that state built in as it was when the forward ended. Plain PyTorch reads it
when the backward runs, so the two agree only if it has not changed in between.
"""

from __future__ import annotations

import operator
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from autoremat.passes.capture.python.state import Lookup, Reads, Snapshot


@dataclass
class BackwardCode:
    """What the Python code of a backward pass was given, and what it can name."""

    reads: Reads = field(default_factory=lambda: Reads(names=set()))
    given: list[Any] = field(default_factory=list)
    cells: set[str] = field(default_factory=set)
    """The names of the variables that it takes from enclosing functions."""


class LateState:
    def __init__(self, code: BackwardCode, before: Snapshot) -> None:
        """`before` is the state that the traced call started from."""
        self._reads = code.reads
        cells = [
            cell
            for thing in (before.all_objects() if code.cells else ())
            if type(thing) is types.FunctionType
            for name, cell in zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True)
            if name in code.cells
        ]
        reached = Snapshot(code.reads.names).add(*code.given, *cells).objects
        # An instance's dictionary is reached through the instance, and then only by name.
        namespaces = {id(getattr(thing, "__dict__", None)) for thing in reached}
        numbers = (before.number(thing) for thing in reached if id(thing) not in namespaces)
        self._numbers = [number for number in numbers if number is not None]

    def guard(self, objects: Lookup) -> Callable[[], None]:
        """Call it when the forward has ended, and its result when the backward begins."""
        roots = [objects(number) for number in self._numbers]
        then = self._snapshot(roots)

        def check() -> None:
            now = self._snapshot(roots)
            if now.key != then.key or not all(map(operator.is_, now.objects, then.objects)):
                raise RuntimeError(
                    "A hook or a custom autograd function of the model reads Python state in the "
                    "backward pass, and that state has changed since the forward. The plan has the "
                    "earlier value built in. Set it before the forward or after the backward, or "
                    "call autoremat.restore(model)."
                )

        return check

    def _snapshot(self, roots: list[Any]) -> Snapshot:
        snapshot = Snapshot(self._reads.names).add(*roots)
        for (_, name), namespace in self._reads.variables.items():
            snapshot.add_variable(namespace, name)
        return snapshot
