"""The error for what cannot be traced, and the place in a model that it points to."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Origin:
    """Where in the model a call was made."""

    module: str = ""
    """The qualified name of the innermost module; empty for the model itself."""
    source: str = ""
    """`file:line` of the innermost frame outside torch."""
    marks: tuple[tuple[str, int], ...] = ()
    """The hand-marked regions around it, outermost first: "recompute" or "keep", and a number."""

    def blame(self, error: BaseException) -> None:
        """Add to an error's text where the call was made, as it has run later and elsewhere."""
        if error.args and isinstance(error.args[0], str):
            error.args = (f"{error.args[0]}\nThe call was made in {self}.", *error.args[1:])

    def __str__(self) -> str:
        module = f"module {self.module!r}" if self.module else "the model's own forward"
        return f"{module} ({self.source})" if self.source else module


class CaptureError(RuntimeError):
    """A graph would not do what the model's Python does."""

    def __init__(self, reason: str, fix: str = "", origin: Origin | None = None) -> None:
        super().__init__(reason, fix, origin)
        self.reason, self.fix, self.origin = reason, fix, origin

    def __str__(self) -> str:
        place = self.origin or "the model"
        return f"autoremat cannot trace {place}: it {self.reason}. {self.fix}".strip()


class LeakError(CaptureError):
    """The model does what libraries do once, to set themselves up. The next step may get past."""
