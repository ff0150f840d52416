"""What is remembered from one step on the tape to the next: the guide, and when to make another."""

from __future__ import annotations

import sys
import traceback
import warnings
from collections.abc import Sequence

from torch import nn

from autoremat import compat
from autoremat.devices import Device
from autoremat.passes.capture import sources
from autoremat.passes.lowering.taped import MARGIN, TapedStep
from autoremat.planning import offload
from autoremat.planning.allowance import without_graph
from autoremat.planning.guides import Guided, make_guide
from autoremat.planning.job import Job
from autoremat.reports import PlanReport
from autoremat.runtime.tape.store import Store
from autoremat.runtime.tape.tape import Tape
from autoremat.values.budgets import BudgetError, BudgetWarning
from autoremat.values.text import format_bytes

NOTHING_TO_DROP = (
    "what Python and autograd hold left nothing more to drop. Raise the budget, or use a smaller "
    "batch."
)
_GROWTH = 1.25
"""A step that is this many times as large as the planned one is worth a plan of its own."""
_FADING = 0.95
"""At each step, of the largest step so far. Its like may never come again."""


class Taping:
    """One engine's guide, and the step that the next one is to be made from."""

    def __init__(self) -> None:
        self._guided: Guided | None = None
        self._waiting: tuple[TapedStep, Job, int] | None = None
        """A step to plan from, and its peak under the online rule."""
        self._refused_size, self._not_own = 0, list[int]()
        self._records, self._largest = True, 0.0
        self._pause = self._pauses = 0
        """Steps that differ from the plan may keep coming, so each solve waits twice as long."""
        self._had_gradients, self._trained = False, 0
        """Of the planned step: whether it began with gradients, and the bytes of all of them."""
        self._before = False, 0
        """The same of the step that is being recorded."""

    def report(self) -> PlanReport | None:
        self._solve()
        return self._guided.report if self._guided else None

    def check(self, size: int = 0) -> None:
        """Raise if a step whose inputs have `size` bytes is known not to fit."""
        self._solve()
        refusal = self._guided.refusal if self._guided else None
        if refusal is not None and size >= self._refused_size:
            raise BudgetError(str(refusal), refusal.minimum)

    def begin(self, job: Job, devices: Sequence[Device], besides: int, may_record: bool) -> Tape:
        """`besides` is memory that the tape cannot see, and that the step holds throughout."""
        self._solve()
        weights = _trained(job)
        trained = sum(w.numel() * (compat.grad_dtype(w) or w.dtype).itemsize for w in weights)
        if may_record and trained > self._trained:  # Weights were unfrozen, or gradients widened.
            self._guided, self._records = None, True
        guided, limit = self._guided if may_record else None, job.options.limit
        nbytes = without_graph(job, devices)
        share = float(limit.amount) if limit.kind == "share" and nbytes is None else 0.0
        if share and guided is not None:
            nbytes = guided.report.budget
        bound = 0 if nbytes is None else max(nbytes, 1)
        store = Store(devices, bound, share, guided.guide if guided else None, offload.pool_of(job))
        has_gradients = any(weight.grad is not None for weight in weights)
        if guided is not None:
            is_tighter = nbytes is not None and nbytes < guided.report.predicted_peak
            is_alike = has_gradients >= self._had_gradients and trained == self._trained
            store.is_exact, store.expected_not_own = is_alike and not is_tighter, self._not_own
        names = None
        if may_record and self._records:
            names = {module: name for name, module in job.model.named_modules()}
            self._before = has_gradients, trained
        return Tape(store, names, besides)

    def end(self, tape: Tape, job: Job, size: int = 0) -> None:
        store, recorder, guided = tape.store, tape.store.recorder, self._guided
        tape.close()
        has_grown = guided is None or store.plain_peak > _GROWTH * guided.report.unplanned_peak
        is_refused = guided is not None and guided.refusal is not None
        is_stale = has_grown or is_refused or (store.has_improvised and not store.is_exact)
        self._pause -= 1
        self._largest = max(_FADING * self._largest, store.plain_peak)
        # A large step's plan serves the small ones too, so one of those is worth waiting for.
        is_small = guided is not None and _GROWTH * store.plain_peak < self._largest
        if recorder is not None and recorder.turns and is_stale and (is_refused or not is_small):
            recorder.reserve(int(MARGIN * store.plain_peak), 0, None, "a margin")
            step = recorder.finish(_trained(job))
            self._waiting, self._refused_size = (step, job, store.peak), size
            self._not_own = store.not_own
            self._pause, self._pauses = self._pauses, max(2 * self._pauses, 4)
            self._records, (self._had_gradients, self._trained) = tape.began_late, self._before
        else:
            self._records = (is_stale and self._pause <= 0) or guided is None

    def _solve(self) -> None:
        if self._waiting is not None:
            self._guided, self._waiting = make_guide(*self._waiting), None


def _trained(job: Job) -> list[nn.Parameter]:
    return [weight for weight in job.model.parameters() if weight.requires_grad]


def warn_of_excess(peak: int, budget: int, cause: str) -> None:
    """The warning names the user's line, such as the one that calls `backward`."""
    frames = enumerate((frame for frame, _ in traceback.walk_stack(sys._getframe())), 1)
    theirs = ((n, f.f_code.co_filename) for n, f in frames if not sources.is_framework(f))
    level = next((n for n, file in theirs if sources.is_users_file(file)), 1)
    warnings.warn(
        f"This step peaked at {format_bytes(peak)} ({peak} bytes), above its budget of "
        f"{format_bytes(budget)}: {cause}",
        BudgetWarning,
        stacklevel=level,
    )
