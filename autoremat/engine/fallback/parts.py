"""Runs a model part by part: regions as graphs, opaque modules whole, and the rest as Python.

Every module starts as a region. One that cannot be traced is opened, so that its children become
the regions, unless it has none or its shapes depend on its data: then it is opaque.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import math
import threading
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from autoremat.engine.fallback import opaque
from autoremat.engine.fallback.context import Context
from autoremat.engine.fallback.splice import Visit
from autoremat.ir.seeds import Seeds
from autoremat.ir.spec import leaves
from autoremat.ir.symbols import Sizes
from autoremat.passes.capture import checkpointing
from autoremat.passes.capture.capture import Capture
from autoremat.passes.capture.captures import Match, Region
from autoremat.passes.capture.python import marks
from autoremat.passes.capture.request import Request
from autoremat.passes.emit.rewrite import Program
from autoremat.passes.lowering.lower import Lowered
from autoremat.planner.problem import Problem, Schedule
from autoremat.planner.simulator import simulate
from autoremat.planning import solves
from autoremat.planning.programs import PerCapture, Programs, lowered_at
from autoremat.planning.tracing import matched
from autoremat.runtime.program import run_program
from autoremat.values.errors import CaptureError, Origin


@dataclass(frozen=True)
class Choice:
    """What the solve chose for one visit."""

    schedule: Schedule
    """Empty for a region that no gradient reached, which keeps nothing."""
    problem: Problem | None = None
    """A region's graph as it was surveyed. The choice holds for none that is larger."""


@dataclass
class Pass:
    """One forward pass."""

    device: torch.device
    choices: Mapping[Hashable, Choice]
    mark: Callable[[str, Visit], None] | None = None
    """Given in a survey."""
    prefix: Hashable = ()
    surprised: bool = False
    """Whether a call came that `choices` does not cover, and so ran on the least memory."""


@dataclass
class _Part:
    name: str
    region: Region
    is_decided: bool = False
    profile: opaque.Profile | None = None
    """Given if it is opaque."""


class Parts:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._parts: dict[nn.Module, _Part] = {}
        self._names: dict[nn.Module, str] = {}
        self._failures: dict[str, CaptureError] = {}
        self._outdated: set[str] = set()
        self._seeds: dict[Hashable, Seeds] = {}
        self._graphs, self._schedules, self._programs = PerCapture(32), PerCapture(32), Programs()
        self._counts: collections.Counter[nn.Module] = collections.Counter()
        self._local = threading.local()

    @property
    def current(self) -> Pass | None:
        return getattr(self._local, "current", None)

    @property
    def is_busy(self) -> bool:
        """Whether this thread is inside a part that runs as plain Python."""
        return getattr(self._local, "depth", 0) > 0

    @property
    def revision(self) -> object:
        """Changes whenever a step has taught something about the model."""
        return self._context.history.captures, len(self._failures), dict(self._seeds)

    def note_failure(self, failure: CaptureError) -> None:
        """The module that failed cannot be a region, and nor can any that contains it."""
        self._failures.setdefault((failure.origin or Origin()).module, failure)

    def note_outdated(self, modules: Collection[nn.Module]) -> None:
        """A rerun of these modules would read other weights than their first run did."""
        for name, module in self._context.model.named_modules():
            if module in modules:
                reason = "has a weight or buffer that is overwritten later in the forward"
                self.note_failure(CaptureError(reason, "", Origin(name)))
                self._outdated.add(name)

    def untraced(self) -> tuple[tuple[str, str], ...]:
        """Each module that is itself the reason why there is no single graph."""
        return tuple(
            (
                name,
                f"it {f.reason}"
                + (f" ({f.origin.source})" if f.origin and f.origin.source else ""),
            )
            for name, f in self._failures.items()
        )

    @contextlib.contextmanager
    def running(self, current: Pass) -> Iterator[None]:
        self._names = {module: name for name, module in self._context.model.named_modules()}
        self._counts.clear()
        with (
            self._context.redirected(),
            self._switched(current),
            checkpointing.taken_over(lambda: self.current is not None),
            marks.in_untraced_code(self.plainly),
        ):
            yield

    def plainly(self) -> contextlib.AbstractContextManager[None]:
        return self._switched(None)

    def call(
        self,
        module: nn.Module,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        current = self.current
        assert current is not None
        if module not in self._names:
            return forward(*args, **kwargs)
        if module not in self._parts:
            name = self._names[module]
            self._parts[module] = _Part(name, Region(module, forward, name=name))
        part = self._parts[module]
        key = current.prefix, part.name, self._counts[module]
        self._counts[module] += 1
        with self.plainly():
            match = self._match(part, args, kwargs, current.device)
            if match is not None and any(match.capture.differentiable_outputs):
                return self._run_region(part, match, key, current)
            if match is not None:
                return forward(*args, **kwargs)
            request = Request(module, forward, args, kwargs, name=part.name)
            if self._is_opaque(part, request, current):
                return self._run_opaque(part, request, key, current)
        return forward(*args, **kwargs)

    def _match(
        self, part: _Part, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device
    ) -> Match | None:
        if any(f"{name}.".startswith(f"{part.name}.") for name in self._failures):
            return None
        try:
            match = matched(
                part.region, args, kwargs, self._context.options, self._context.history, device
            )
        except CaptureError as failure:
            self.note_failure(failure)
            # The failure may lie in a module that this one calls but does not contain.
            if not f"{(failure.origin or Origin()).module}.".startswith(f"{part.name}."):
                self._failures.setdefault(part.name, failure)
            return None
        if match.capture.placements.has_collectives:
            raise NotImplementedError(
                f"{Origin(part.name)} runs a collective, which needs the model to be traced whole "
                "and called through its own forward."
            )
        return match

    def _is_opaque(self, part: _Part, request: Request, current: Pass) -> bool:
        is_leaf = next(request.model.children(), None) is None
        undecided = part.name in self._failures and not part.is_decided
        if undecided or (part.profile is not None and current.mark is None and not current.choices):
            profile = opaque.profile(request, current.device)
            if any(f"{name}.".startswith(f"{part.name}.") for name in self._outdated):
                profile = dataclasses.replace(profile, is_repeatable=False)
            part.is_decided = True
            part.profile = profile if is_leaf or profile.is_dynamic or part.profile else None
        return part.profile is not None

    def _run_opaque(self, part: _Part, request: Request, key: Hashable, current: Pass) -> Any:
        profile, choice = part.profile, current.choices.get(key)
        assert profile is not None
        current.surprised |= choice is None
        visit = Visit(key, part.name, profile=profile)
        if current.mark is not None:
            current.mark("forward", visit)
        if profile.is_repeatable and (choice is None or len(choice.schedule) > 1):
            returned = opaque.run_twice(request, profile.reads, self.plainly)
        else:
            returned = request.run()
        mark = current.mark
        for output in leaves(returned, torch.Tensor) if mark else ():
            if mark is not None and output.grad_fn is not None:
                output.register_hook(lambda _: mark("backward", visit))
        return returned

    def _run_region(self, part: _Part, match: Match, key: Hashable, current: Pass) -> Any:
        capture, sizes = match.capture, match.binding.sizes
        seeds = self._seeds.get((key, len(capture.differentiable_outputs)), capture.seeds)
        lowered, choice = self._lowered(capture, sizes, seeds), current.choices.get(key)
        if choice is not None and choice.problem and lowered.problem.fits_within(choice.problem):
            schedule = choice.schedule or self._lean(capture, sizes, seeds, frozenset())
        else:
            current.surprised = True
            schedule = self._lean(capture, sizes, seeds, frozenset())
        program = self._programs.get(capture, lowered, schedule)

        def replan(seeds: Seeds, kept: frozenset[str]) -> Program:
            is_expected = (seeds, kept) == (program.seeds, program.kept)
            return (
                program if is_expected else self._replan(capture, sizes, key, current, seeds, kept)
            )

        mark = current.mark
        if mark is None:
            return run_program(capture, match.binding, program, replan)
        kept = sum(
            lowered.problem.storages[s].size for s in simulate(lowered.problem, schedule).kept
        )
        visit = Visit(key, part.name, lowered, kept)
        mark("forward", visit)
        returned = run_program(capture, match.binding, program, replan, lambda e: mark(e, visit))
        mark("returned", visit)
        return returned

    def _replan(
        self,
        capture: Capture,
        sizes: Sizes,
        key: Hashable,
        current: Pass,
        seeds: Seeds,
        kept: frozenset[str],
    ) -> Program:
        slot = key, len(seeds.layouts)
        if self._seeds.get(slot, capture.seeds) != seeds:
            self._seeds[slot], current.surprised = seeds, True
        schedule = self._lean(capture, sizes, seeds, kept)
        return self._programs.get(capture, self._lowered(capture, sizes, seeds), schedule)

    def _lowered(self, capture: Capture, sizes: Sizes, seeds: Seeds) -> Lowered:
        return self._graphs.get(capture, (seeds, sizes), lambda: lowered_at(capture, seeds, sizes))

    def _lean(self, capture: Capture, sizes: Sizes, seeds: Seeds, kept: frozenset[str]) -> Schedule:
        """The lowest schedule that keeps no more than `kept`."""
        lowered = self._lowered(capture, sizes, seeds)

        def solve() -> Schedule:
            problem, limit = lowered.resuming_from(kept).problem, self._context.options.time_limit
            return solves.cached_solve(
                problem, None, lambda: None, (), gap=math.inf, time_limit=limit
            ).schedule

        return self._schedules.get(capture, (seeds, kept, lowered.problem.outline), solve)

    @contextlib.contextmanager
    def _switched(self, current: Pass | None) -> Iterator[None]:
        outer = self.current, getattr(self._local, "depth", 0)
        self._local.current, self._local.depth = current, outer[1] + 1
        try:
            yield
        finally:
            self._local.current, self._local.depth = outer
