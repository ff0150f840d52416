"""CUDA streams: selecting one safely, and ordering the work of several."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import torch

from autoremat.compat import streaming


@contextlib.contextmanager
def on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """`torch.cuda.stream` alone selects a stream of the thread's own device as it ends, which
    makes a context on that device. For a new thread it is GPU 0."""
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


class StreamOrder:
    """Makes the streams that a step on the tape uses run as if they were one.

    The user's own waits cover what plain PyTorch does. They do not cover a tensor that is freed
    early, or one that is recomputed on another stream than its readers'.
    """

    def __init__(self, places: Iterable[torch.device]) -> None:
        self._seen: dict[int, dict[int, torch.cuda.Stream]]
        self._seen = {place.index or 0: {} for place in places if place.type == "cuda"}
        self.has_several = False

    def enter(self) -> None:
        """Before work on the step's tensors. A new stream waits for all earlier work."""
        for index, seen in self._seen.items():
            if (raw := streaming.current_cuda_stream(index)) not in seen:
                stream = torch.cuda.current_stream(index)
                for other in seen.values():
                    stream.wait_stream(other)
                    self.has_several = True
                seen[raw] = stream  # type: ignore[index]

    def leave(self) -> None:
        """After any work. If that was on one of the step's streams, the others wait for it."""
        for index, seen in self._seen.items() if self.has_several else ():
            own = seen.get(streaming.current_cuda_stream(index))  # type: ignore[arg-type]
            for other in seen.values() if own is not None else ():
                if other is not own:
                    other.wait_stream(own)  # type: ignore[arg-type]
