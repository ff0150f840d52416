"""The forms that `offload=` can take."""

from __future__ import annotations

import os
from dataclasses import dataclass

from autoremat import _released
from autoremat.values.budgets import bytes_in


@_released.pickled
@dataclass(frozen=True, kw_only=True)
class Offload:
    """Where a plan may offload tensors between the forward and the backward pass."""

    host: int | float | str | None = None
    """The most bytes to offload, such as "64GiB". By default, most of what is free."""
    folder: str | os.PathLike[str] | None = None
    """Holds them when the model runs on the CPU. By default, the temporary folder."""

    def __post_init__(self) -> None:
        if self.host is not None and self.nbytes is None:
            raise ValueError(
                'offload= takes True, False, a size with its unit such as "64GiB", or '
                f"Offload(host=..., folder=...), not {self.host!r}"
            )
        if not isinstance(self.folder, str | os.PathLike | None):
            raise TypeError(f"Offload(folder=) takes a path, not {self.folder!r}")

    @property
    def nbytes(self) -> int | None:
        return bytes_in(self.host)


OffloadLike = bool | int | float | str | Offload


def offload_of(given: OffloadLike) -> Offload | None:
    if isinstance(given, bool) or given is None:
        return Offload() if given else None
    offload = given if isinstance(given, Offload) else Offload(host=given)
    if offload.folder is not None and not os.path.isdir(offload.folder):
        raise FileNotFoundError(
            f"Cannot offload to {os.fspath(offload.folder)!r}, which is not a folder. Create it, "
            "or leave folder= out to use the temporary one."
        )
    return offload
