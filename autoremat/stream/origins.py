"""Finds the module and the line of the user's code that is running."""

from __future__ import annotations

import functools
import sys
import types

from torch import nn

from autoremat.compat import streaming
from autoremat.passes.capture import sources
from autoremat.stream.request import Request
from autoremat.values.errors import Origin

Marks = tuple[tuple[str, int], ...]
"""The regions that are marked by hand, outermost first: "recompute" or "keep", and a number."""


class Origins:
    """It reads the stack, which is slow. So a stream asks only about calls that it has not seen."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    @functools.cached_property
    def _names(self) -> dict[nn.Module, str]:
        return {module: name for name, module in self._model.named_modules()}

    def here(self, marks: Marks = ()) -> Origin:
        frame: types.FrameType | None = sys._getframe(1)
        source, innermost, modules = "", "", []
        while frame is not None and frame.f_code is not Request.run.__code__:
            code = frame.f_code
            if code is streaming.MODULE_FRAME:
                modules.append(frame.f_locals["self"])
                if source and modules[-1] in self._names:
                    break
            elif not source and not sources.is_framework(frame):
                source = f"{code.co_filename}:{frame.f_lineno}"
            elif not innermost and code.co_name == "forward":
                innermost = f"{code.co_filename}:{frame.f_lineno}"
            frame = frame.f_back
        return Origin(self._name(modules), source or innermost, marks)

    def _name(self, modules: list[nn.Module]) -> str:
        """Of the innermost. Another model is named after its class when it first turns up."""
        names = self._names
        is_outside = next(self._model.children(), None) is None or self._model not in modules
        if modules and is_outside and names.keys().isdisjoint(modules):
            kind = type(modules[-1]).__name__
            kind += "'" * sum(name.rstrip("'") == kind for name in names.values())
            for name, module in modules[-1].named_modules(prefix=kind):
                names.setdefault(module, name)
        return next((names[module] for module in modules if module in names), "")
