"""All that planning needs to know of the hardware. A new kind of device is one subclass."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch

from autoremat.devices import costs, randomness
from autoremat.ir.spec import Call, Probe

HOST = torch.device("cpu")


@dataclass(frozen=True)
class Reading:
    held: int
    peak: int
    """The most that was held since the previous reading."""
    seconds: float


@dataclass(frozen=True)
class Speeds:
    """Assumed for a group of ranks that has not been measured."""

    latency: float
    bandwidth: float
    """Bytes per second that each rank sends."""
    copying: float
    """Bytes per second within one device."""


Work = Callable[[Callable[[], None]], object]
"""Takes a function that it calls wherever it wants a reading."""


@dataclass(frozen=True)
class Device(abc.ABC):
    place: torch.device
    """Where the traced tensors are, or claim to be."""

    speeds: ClassVar[Speeds]
    is_estimate: ClassVar[bool] = False
    """Whether its figures are worked out rather than measured."""
    is_host: ClassVar[bool] = False
    """Whether its memory is the process's own, in which collectives work on copies."""
    runs_kernels: ClassVar[bool] = False
    """Whether the fused operators have kernels for it, and not only their references."""
    replay_bytes: ClassVar[int] = 0
    """What setting its generator's state takes for a moment."""

    @property
    def name(self) -> str:
        """As reports give it."""
        return str(self.place)

    @abc.abstractmethod
    def identity(self) -> str:
        """The hardware and the settings of its own that its costs depend on."""

    @abc.abstractmethod
    def footprint(self, nbytes: int) -> int:
        """The most that the allocator can charge for `nbytes`."""

    @abc.abstractmethod
    def free_bytes(self) -> int:
        """What this process could allocate now."""

    @abc.abstractmethod
    def readings(self, work: Work, worst_case: bool = True) -> list[Reading]:
        """Bytes above those held when `work` began. It must free nothing older than itself.

        The `worst_case` is true whichever cached blocks the allocator hands out next time.
        """

    def peak(self, work: Callable[[], object], worst_case: bool = True) -> int:
        """The most bytes that `work` holds at once."""

        def read_after(read: Callable[[], None]) -> None:
            work()
            read()

        return self.readings(read_after, worst_case)[0].peak

    @abc.abstractmethod
    def seconds(self, call: Call | None, run: Callable[[], object]) -> float:
        """The time of `run`, which has been run before. It makes `call`, if that is given."""

    def probe(self, tick: Callable[[], None] = lambda: None) -> Probe:
        """Tells what each call returns and costs. It calls `tick` for each."""
        return costs.measuring(self, tick)

    def workspace(self, call: Call) -> int:
        """As `probe`, for when nothing else is wanted."""
        return costs.workspace(self, call)

    def generator(self) -> torch.Generator:
        return randomness.default_generator(self.place)

    def synchronize(self) -> None:
        """Wait for the work that this thread has queued."""
        return

    def tracing(self) -> contextlib.AbstractContextManager[None]:
        """Within it, a trace picks the operators that this device would."""
        return contextlib.nullcontext()
