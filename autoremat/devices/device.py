"""All that planning needs to know of the hardware. A new kind of device is one subclass."""

from __future__ import annotations

import abc
import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeVar

import torch

from autoremat.compat import memory
from autoremat.devices import costs, randomness
from autoremat.devices.pool import Pool
from autoremat.devices.prices import Prices
from autoremat.ir.seeds import autocast_as, autocast_state
from autoremat.ir.spec import Call, Outcome, Probe
from autoremat.values.offload import Offload

T = TypeVar("T")
Work = Callable[[], object]

HOST = torch.device("cpu")


class Watch(NamedTuple):
    """What the allocator says of the bytes above those that were held when the watch began."""

    peak: Callable[[], int | None] = lambda: None
    """None where the device keeps no peak, and while an earlier one stands, which hides it."""
    held: Callable[[], int] = int
    """Now, without libraries' workspaces. 0 where the device does not tell."""


@dataclass(frozen=True)
class Device(abc.ABC):
    """One processor with its memory. `devices.of` makes them."""

    place: torch.device
    """Where the traced tensors are, or claim to be."""

    latency: ClassVar[float] = 2e-5
    """Assumed for a collective on no data."""
    is_estimate: ClassVar[bool] = False
    """Whether its figures are worked out rather than measured."""
    is_host: ClassVar[bool] = False
    """Whether its memory is the process's own, in which collectives work on copies."""
    replay_bytes: ClassVar[int] = 0
    """What setting its generator's state takes for a moment."""

    @property
    def name(self) -> str:
        """As reports give it."""
        return str(self.place)

    @property
    @abc.abstractmethod
    def prices(self) -> Prices:
        """For what cannot be timed, as on an absent card or in the middle of a step."""

    @abc.abstractmethod
    def identity(self) -> str:
        """The hardware and the settings of its own that its costs depend on."""

    @abc.abstractmethod
    def footprint(self, nbytes: int) -> int:
        """The most that the allocator can charge for `nbytes`."""

    def slack(self, charged: int) -> int:
        """How much more a block that was `charged` so much could be charged another time."""
        return 0

    @abc.abstractmethod
    def free_bytes(self, with_gaps: bool = False) -> int:
        """What this process could allocate now. Gaps between live tensors fit only small ones."""

    @abc.abstractmethod
    def pool(self, offload: Offload) -> Pool:
        """A new one, for this device's storages."""

    @property
    def runs_apart(self) -> bool:
        """Whether it works while the host goes on, so that an early launch saves time."""
        return not self.is_host

    def watch(self) -> Watch:
        """Reads the allocator from now on. It changes no statistics and waits for nothing."""
        return Watch()

    def stop_fragmenting(self) -> None:
        """Set up the allocator so that all of `free_bytes` can be used."""
        return

    def begin_step(self) -> None:
        """A step is about to allocate."""
        return

    def end_step(self) -> None:
        """Undo what was set up only for the step."""
        return

    def prepare(self) -> int:
        """Have libraries allocate what they keep from their first use on this thread and stream.

        Returns all such bytes that no budget has been charged for.
        """
        return 0

    def settle(self) -> int:
        """As `prepare`, for the caller that takes the charge."""
        return 0

    def scratch(self, work: Work) -> int:
        """The most bytes that `work` can need beyond those that it leaves. It waits for nothing."""
        [changes] = self._changes(work)
        steps = [max(change, 0) for change in changes]
        live: dict[int, list[int]] = collections.defaultdict(list)
        for position, change in enumerate(changes):
            if change > 0:
                live[change].append(position)
            elif live[-change]:  # Or it is older, and the garbage collector's doing.
                worst = self.slack(-change) - change
                steps[live[-change].pop()], steps[position] = worst, -worst
        return max(itertools.accumulate(steps, initial=0)) - sum(steps)

    def peak(self, work: Work, worst_case: bool = True, setup: Work = lambda: None) -> int:
        """The most bytes that `work` holds at once. It may free only what it or `setup` has made.

        The `worst_case` is true whichever cached blocks the allocator hands out next time.
        """
        _, changes = self._changes(setup, work)
        if worst_case:
            changes = [n + self.slack(n) if n > 0 else n - self.slack(-n) for n in changes]
        return max(itertools.accumulate(changes, initial=0))

    @abc.abstractmethod
    def seconds(self, call: Call | None, run: Work) -> float:
        """The time of `run`, which has been run before. It makes `call`, if that is given."""

    def mapping_seconds(self, nbytes: int) -> float:
        """The part of an operator's time that a result costs only because it is so large."""
        return 0.0

    @classmethod
    def in_use(cls) -> list[torch.device]:
        """The accelerators of this kind on which the process has tensors."""
        return []

    def probe(self, tick: Callable[[], None] = lambda: None, *, is_resized: bool = False) -> Probe:
        """Tells what each call returns and costs. It calls `tick` for each.

        For a graph that `is_resized`, a time is scaled from the same call's at other sizes.
        """
        self.prepare()
        return costs.measuring(self, tick, is_resized)

    def glance(self, call: Call) -> Outcome:
        """Only what `call` returns and its workspace, for which the host need not wait."""
        return costs.glanced(self, call)

    def running(self, call: Call) -> Device:
        """The device of this kind that `call` runs on, or else this one."""
        places = (call.kwargs.get("device"), *(operand.spec.device for operand in call.operands))
        own = (p for p in places if p and p.type == self.place.type and p.index is not None)
        place = next(own, self.place)
        return self if place == self.place else dataclasses.replace(self, place=place)

    def is_tuned(self, call: Call) -> bool:
        """Whether each thread picks its kernel for `call` by trying several at the first use."""
        return False

    def on_both_threads(self, work: Callable[[], T]) -> list[T]:
        """Run `work` here, and on the thread of its backward passes if that is another."""
        return [work()]

    def on_thread_of(self, call: Call, work: Callable[[], T]) -> T:
        """Run `work` on the thread that will make `call`, if its kernel keeps state for each."""
        return work()

    def aside(self, work: Callable[[], T]) -> T:
        """Run `work` on another thread, and wait for it."""
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(work).result()

    def generator(self) -> torch.Generator:
        return randomness.default_generator(self.place)

    def synchronize(self) -> None:
        """Wait for the work that this thread has queued."""
        return

    def tracing(self) -> contextlib.AbstractContextManager[None]:
        """Within it, a trace picks the operators that this device would."""
        return contextlib.nullcontext()

    def _changes(self, *works: Work) -> list[list[int]]:
        """As `memory.allocations`."""
        if not memory.profiler_is_running():
            return memory.allocations(self.place, works)
        grad, autocast = torch.is_grad_enabled(), autocast_state()

        def carried() -> list[list[int]]:
            # Not a disabled `torch.autocast`: leaving one takes a lock that the caller may hold.
            with torch.set_grad_enabled(grad), autocast_as(autocast):
                return memory.allocations(self.place, works)

        # A thread can have only one profiler, and this thread's belongs to the user.
        return self.aside(carried)
