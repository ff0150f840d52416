"""What a stream hands its pieces to, and the errors by which it leaves them to the tape."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from autoremat.ir.spec import Probe
from autoremat.values.errors import CaptureError, Origin

if TYPE_CHECKING:
    from autoremat.stream.stream import Stream


class Cut(NamedTuple):
    """Why a piece ends."""

    reason: str
    """What the user's code does there. Empty at the end of the stream."""
    origin: Origin = Origin()
    roots: Collection[Tensor] | None = None
    """What a backward pass is likely to start from, if that is known."""


class Handler:
    """What a stream hands its pieces to. The stream is paused in each of these methods.

    This one only lets calls be recorded, and raises where one would have to run.
    """

    def __init__(self, probe: Callable[[], tuple[Probe, torch.device]]) -> None:
        self.new_probe = probe
        """Holds none of the step's tensors, so that a custom function's backward may keep it."""

    def probe(self, stream: Stream) -> tuple[Probe, torch.device]:
        """What measures new operators, and the device that it is for."""
        return self.new_probe()

    def run(self, stream: Stream, cut: Cut) -> None:
        """Run the open piece and fill its pending tensors, or raise `CaptureError` before that."""
        raise CaptureError(cut.reason, "", cut.origin)

    def run_ahead(self, stream: Stream) -> None:
        """The open piece has got as far as `stream.watched_input`."""

    def read(self, stream: Stream, tensors: Sequence[Tensor]) -> Sequence[Tensor] | None:
        """The values that these pending tensors have now, if the piece can go on after that."""
        return None

    def before_cut(self, stream: Stream, reason: str | None) -> None:
        """Undo what has run ahead, unless it serves a cut for this reason."""

    def reads(self, storages: Collection[torch.UntypedStorage]) -> bool:
        """Whether the backward of a piece that has run may read one of these."""
        return False

    def joins_graphs(self) -> bool:
        """Whether one loss's backward might free what PyTorch has saved for another's."""
        return False

    def start_tape(self, stream: Stream, error: CaptureError) -> None:
        """Put all further calls on the tape, or raise if they cannot go there."""
        raise error

    def prefer_tape(self, error: CaptureError) -> None:
        """This step goes on as it is, and later ones should start on the tape."""

    def counting(self) -> contextlib.AbstractContextManager[Any]:
        """Counts the memory of calls that run outside any plan."""
        return contextlib.nullcontext()

    def make_room(self, nbytes: int) -> None:
        """Calls outside any plan are about to take so much, for a moment."""

    def expect_backward(self, nbytes: int) -> None:
        """Code outside any plan will take so much in the backward pass."""

    def count_backward(self, node: Any, nbytes: int) -> None:
        """A call that has run by itself has made `node`, whose gradients take so much."""

    def counted_hook(self, hook: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
        """`hook`, with what it allocates counted in the step."""
        return hook

    def count(self, tensor: Tensor) -> None:
        """It has been made in the step, unseen by any mode."""

    def stop_counting(self, tensor: Tensor) -> None:
        """A plan will count this result of such a call."""


class Restart(BaseException):
    """Leaves a custom function's forward, whatever that catches. It carries a `CaptureError`."""


def unseen_access(origin: Origin) -> CaptureError:
    reason = "runs native code that reads a tensor's memory directly"
    return Overwrite(reason, "Register the kernel with torch.library.custom_op.", origin)


class Overwrite(CaptureError):
    """The stream may change what an earlier piece's program has yet to recompute from."""


class FailedCall(CaptureError):
    """A call has raised on tensors without data. With real ones it will probably raise too."""

    def __init__(self, reason: str, cause: Any = "", origin: Origin | None = None) -> None:
        super().__init__(reason, "", origin)
        self.cause = cause if isinstance(cause, Exception) else None
