"""All that one plan is made from, besides its graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

from torch import nn

from autoremat.devices import Device
from autoremat.devices.pool import Pool
from autoremat.ir.graph import JointGraph
from autoremat.ir.seeds import Seeds
from autoremat.passes.capture.capture import Capture
from autoremat.passes.lowering.lower import Lowered
from autoremat.passes.variants.changes import Variant
from autoremat.passes.variants.stash import StashFinder
from autoremat.planner.problem import Schedule
from autoremat.planner.solver import Solution
from autoremat.planning.options import Options
from autoremat.planning.pace import Pace
from autoremat.planning.programs import PerCapture, Programs
from autoremat.progress import Progress

if TYPE_CHECKING:
    from autoremat.planning.constraints import Candidate
    from autoremat.planning.ladder import Ladder
    from autoremat.planning.levels import Levels


@dataclass(frozen=True)
class Allowance:
    step: int | None
    """Bytes for the step; None for the least possible."""
    resident: int = 0
    """What was taken off a total budget to leave `step`."""
    less: tuple[int, ...] = ()
    """By pool, how much less than `step` there is on each of several devices."""
    libraries: int = 0
    """What was taken off for the libraries' first use."""


@dataclass(eq=False)
class History:
    """What the earlier plans of one model have left for the next."""

    progress: Progress = field(default_factory=Progress)
    pace: Pace = field(default_factory=Pace)
    programs: Programs = field(default_factory=Programs)
    ladders: dict[bytes, Ladder] = field(default_factory=dict)
    """By a problem's outline."""
    levels: dict[bytes, Levels] = field(default_factory=dict)
    """By a traced problem's outline."""
    deferrals: PerCapture = field(default_factory=lambda: PerCapture(1 << 14))
    """By sizes, whether recipes would help."""
    classes: set[int] = field(default_factory=set)
    """The widths of the heads that have been measured."""
    captures: int = 0
    solves: int = 0
    declared: int | None = None
    """What a share means in bytes, if an example has settled that."""
    largest_share: int = 0
    libraries: int = 0
    """What libraries have allocated during steps, on their first use of a thread or a stream."""
    free: dict[Device, list[int]] = field(default_factory=dict)
    """What "auto" has meant on each device."""
    picked: dict[bytes, tuple[Variant, int]] = field(default_factory=dict)
    """By a traced problem's outline, the latest variant to win a contest and its unplanned peak."""
    contests: Counter[bytes] = field(default_factory=Counter)
    """By that outline, how many there have been."""
    pools: dict[Device, Pool] = field(default_factory=dict)
    seeds: WeakKeyDictionary[Capture, Seeds] = field(default_factory=WeakKeyDictionary)
    """Where a backward pass has started from other seeds than the likely ones."""

    def seeds_of(self, capture: Capture) -> Seeds:
        return self.seeds.get(capture, capture.seeds)


class Loss(NamedTuple):
    """What the step takes between a piece's forward and its backward, beyond the usual room."""

    lasting: int = 0
    passing: int = 0


class Solved(NamedTuple):
    job: Job
    """As the ranks have settled it."""
    candidate: Candidate
    solution: Solution
    levels: Levels | None = None
    """Given if the solution is one of theirs."""


@dataclass(frozen=True)
class Setting:
    """What a step is part of. This one is a process on its own, and other ranks add to it."""

    @property
    def can_offload(self) -> bool:
        return True

    def stash_finders(self) -> Sequence[StashFinder]:
        """What finds tensors that can be kept in a smaller form, besides masks."""
        return ()

    def constrain(self, lowered: Lowered) -> Lowered:
        """Add whatever else shares the budget. Operators keep their numbers."""
        return lowered

    def agree(self, solve: Callable[[Job], Solved], graph: JointGraph, job: Job) -> Solved:
        """Have `job` solved, with a schedule that every rank which shares the graph adopts."""
        return solve(job)

    def votes(self, own: Hashable) -> Hashable:
        """None if `own` is None on every rank that shares the plan, and else equal on them all."""
        return own

    def common(self, own: frozenset[int]) -> frozenset[int]:
        """The numbers that every rank which shares the plan has in its `own`."""
        return own


@dataclass(frozen=True)
class Job:
    model: nn.Module
    options: Options
    device: Device
    history: History
    setting: Setting = field(default_factory=Setting)
    compiles: bool = False
    """Whether it may call Inductor, beyond using the segments that other plans have compiled."""
    is_run: bool = False
    """Whether the plan is for a real step, and so has to fit in what is free."""
    is_waited_for: bool = False
    """Whether that step is under way, so that a quick plan may be worth more than a good one."""
    allowance: Allowance | None = None
    """In place of the one that the budget gives."""
    variant: Variant | None = None
    """In place of a contest."""
    given: Solution | None = None
    """In place of a solve."""
    start: tuple[Variant, Schedule] | None = None
    """A plan to improve on."""
    gap: float = 0.01
    kept: frozenset[str] | None = None
    """What a forward pass has left, if only its backward pass is to be planned."""
    offloaded: frozenset[str] = frozenset()
    """What it has offloaded."""
    earlier_budget: int | None = None
    """The bytes that this forward pass was given."""
    besides: int = 0
    """What the step's other calls hold meanwhile."""
    loss: Loss = Loss()  # noqa: RUF009
    is_loss_seen: bool = False
    """Whether the code after the piece is in the stream too, so that no room is guessed for it."""
    is_one_of_several: bool = False
    """Whether the step has other pieces, which leave it a different room from time to time."""
    hooked: frozenset[int] = frozenset()
    """The inputs with a hook of the user's that runs once they have their gradient."""
    hooks_free: bool = False
    """Whether those hooks are taken to update the weight and free that gradient."""
    assumed_pool: Pool | None = None
    """In place of the one that `offload=` gives."""

    @property
    def is_compiled(self) -> bool:
        """A backward pass that nothing expected runs on PyTorch's own kernels."""
        return self.compiles or (self.options.compile and self.is_run and self.kept is None)

    @property
    def runs_as_written(self) -> bool:
        """Whether there is a policy and no budget, so that nothing is left to solve."""
        return self.options.limit.kind == "policy"
