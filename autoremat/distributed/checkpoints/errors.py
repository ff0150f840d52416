"""The error for a checkpoint that cannot be written, read or used."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator

RECOVERY = "Copy it again, or use an earlier checkpoint."


class CheckpointError(RuntimeError):
    """The message names the file or key, the cause and the fix."""


def quoted(path: str | os.PathLike[str]) -> str:
    """With control characters escaped, so that a terminal shows them and does not obey them."""
    return repr(os.fspath(path))


def listed(names: Iterable[str], most: int = 4) -> str:
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + rest


@contextlib.contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turns a library's failure in the block into an error that names the file."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(
            f"{quoted(path)} is truncated, damaged or not a checkpoint file ({cause(error)}). "
            f"{RECOVERY}"
        ) from None


def cause(error: BaseException) -> str:
    """One line on why a library failed. torch.save hides a full disk behind an error of its own."""
    inner: BaseException | None = error
    while inner is not None:
        if isinstance(inner, OSError) and inner.strerror:
            return inner.strerror
        inner = inner.__cause__ or inner.__context__
    line = str(error).strip().partition("\n")[0][:200]
    return f"{type(error).__name__}: {line!r}"
