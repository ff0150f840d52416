"""Simulated annealing over the order of runs and what is recomputed, after FastSA (NeurIPS 2023).

The energy is the added time plus a price on the bytes over the budget, summed over the runs. The
price rises as the heat falls. Each round picks a run that overflows, or nearly does, and tries
moves around it: evict what is resident there, undo a rerun, or shift a run to its best place
nearby. It proves nothing, and on a deep chain at a roomy budget the programs do better.
"""

from __future__ import annotations

import math
import random
from dataclasses import dataclass

import numpy as np

from autoremat.planner.problem import Runs
from autoremat.planner.search.clock import Clock
from autoremat.planner.search.edits import Edit, latest
from autoremat.planner.search.sequence import Copy, Run, Sequence
from autoremat.planner.search.timeline import Tables

_LONGEST_CHAIN = 32
_REBUILD = 50
"""Rounds, after which copies of one storage that have come to overlap are merged."""


@dataclass(frozen=True)
class Cooling:
    """Times are in mean operators and bytes in typical storages. A pair is first and last."""

    heat: tuple[float, float]
    price: tuple[float, float]
    shifts: int
    edits: int
    """Tries in each round."""
    edits_from: float = 0.0
    insists_from: float = 0.0
    """Shares of the way."""
    push: float = 20.0
    """How fast the price rises while it insists and nothing fits: e to this over the whole way."""
    patience: int = 0
    """Rounds over the budget, after which it goes back to the last schedule that fitted."""
    reach: int = 30
    tidiness: float = 0.002
    """What a byte within the budget counts for, beside one over it."""


FRESH = Cooling((0.6, 0.12), (0.02, 1.5), 48, 22, edits_from=0.15, insists_from=0.55, push=12.0)
"""From a schedule that overflows. The order settles before anything is recomputed."""
ORDER_ONLY = Cooling((0.5, 0.1), (0.05, 2.0), 64, 0, insists_from=1.0)
"""Never looks at costs."""
POLISH = Cooling((3.0, 0.1), (3.0, 100.0), 12, 16, patience=25)
"""From a schedule that fits, whose outline it keeps."""


def annealed(
    tables: Tables,
    budget: int,
    start: Runs,
    cooling: Cooling,
    rounds: int,
    clock: Clock,
    *,
    reorders: bool = True,
) -> list[Runs]:
    """The cheapest schedule seen that fits, if any, and the last, which may overflow a little."""
    annealer = _Annealer(Sequence(tables, start, budget, reorders), cooling)
    for share in clock.share(0.9).paced(rounds):
        annealer.round(share)
        if annealer.is_free:
            return [annealer.best]
    for number in range(rounds // 3 if cooling.edits else 0):
        if annealer.best or clock.expired():
            break
        annealer.round(1 + number / rounds)
    return [*dict.fromkeys(filter(None, (annealer.best, annealer.sequence.schedule)))]


class _Annealer:
    def __init__(self, sequence: Sequence, cooling: Cooling) -> None:
        self.sequence, self._cooling = sequence, cooling
        self._tables = tables = sequence.tables
        self._random = random.Random(0).random
        self._unit = (tables.problem.step_cost / len(tables.cost) if cooling.edits else 0) or 1.0
        sizes = tables.sizes[[s for makes in tables.makes for s in makes]].astype(float)
        self._size = float((sizes**2).sum() / max(sizes.sum(), 1)) or 1.0
        self._heat, self._price, self._push, self._share = 0.0, 0.0, 0.0, 0.0
        self._rounds, self._rounds_over = 0, 0
        self._fitting: Runs = ()
        self.best: Runs = ()
        self._cost = math.inf

    @property
    def is_free(self) -> bool:
        return self._cost <= 1e-9 * self._unit

    def round(self, share: float) -> None:
        self._cool(share)
        sequence, cooling, rand = self.sequence, self._cooling, self._random
        during = sequence.levels[1::2]
        peak = during.max()
        hot = np.flatnonzero(during >= min(sequence.budget - self._size * rand() ** 2, peak))
        at = int(hot[int(rand() * len(hot))])
        live = [c for run in sequence.runs[:at] for c in run.outputs if c.last.at > at]
        live = [copy for copy in live if copy.storage >= 0]
        reruns = [run for own in sequence.runs_of if len(own) > 1 for run in own if not run.stays]
        if share >= cooling.edits_from:
            self._edit(at, [c for c in live if self._tables.evictable[c.storage]], reruns)
        self._shift(at, live, reruns)
        self._note()

    def _cool(self, share: float) -> None:
        sequence, cooling = self.sequence, self._cooling
        fits = sequence.levels.max() <= sequence.budget
        self._rounds, self._rounds_over = self._rounds + 1, 0 if fits else self._rounds_over + 1
        if fits and cooling.patience:
            self._fitting = sequence.schedule
        is_lost = bool(self._fitting) and self._rounds_over % cooling.patience == 0 and not fits
        if is_lost or self._rounds % _REBUILD == 0:
            schedule = self._fitting if is_lost else sequence.schedule
            self.sequence = Sequence(self._tables, schedule, sequence.budget, sequence.reorders)
        if share > cooling.insists_from:
            self._push += cooling.push * (share - self._share) * (-2 if fits else 1)
        self._share, self._heat = share, self._unit * _between(cooling.heat, share)
        self._price = (
            self._unit / self._size * _between(cooling.price, share) * math.exp(self._push)
        )

    def _note(self) -> None:
        sequence = self.sequence
        is_cheaper = sequence.cost < self._cost - 1e-9 * self._unit
        if is_cheaper and sequence.levels.max() <= sequence.budget:
            self.best, self._cost = sequence.schedule, sequence.cost

    def _edit(self, at: int, evictable: list[Copy], reruns: list[Run]) -> None:
        sequence, rand = self.sequence, self._random
        for _ in range(self._cooling.edits):
            if evictable and rand() < 0.6:
                self._evict(evictable[int(rand() * len(evictable))], at)
            elif reruns:
                run, edit = reruns[int(rand() * len(reruns))], Edit(sequence)
                if run in sequence.runs_of[run.op] and edit.undo(run):
                    self._try(edit)

    def _shift(self, at: int, live: list[Copy], reruns: list[Run]) -> None:
        sequence, rand, cooling = self.sequence, self._random, self._cooling
        runs, heat = sequence.runs, self._heat / self._price
        for _ in range(cooling.shifts):
            kind = rand() if sequence.reorders else 0.0
            if kind < 0.1:
                if not reruns:
                    continue
                run = reruns[int(rand() * len(reruns))]
            elif kind < 0.3:
                run = runs[int(rand() * len(runs))]
            elif kind < 0.7 or not live:
                run = runs[(at + int((rand() - rand()) * 2 * cooling.reach)) % len(runs)]
            else:
                copy = live[int(rand() * len(live))]
                run = copy.maker if kind < 0.85 else copy.last
            if run.at < len(runs) and runs[run.at] is run:
                shift = sequence.shift_later if rand() < 0.5 else sequence.shift_earlier
                reach = 1 + int(rand() * 2 * cooling.reach)
                shift(run, reach, -heat * math.log(1 - rand()), cooling.tidiness)

    def _evict(self, copy: Copy, at: int) -> None:
        """Make `copy` again for its readers after `at`, with some of the inputs that are gone."""
        sequence, tables, rand = self.sequence, self._tables, self._random
        position = min([reader.at for reader in copy.readers if reader.at >= at], default=at)
        if not copy.maker.at < at < position or copy not in sequence.copies[copy.storage]:
            return
        if rand() < 0.2:
            position -= int(rand() * (position - at))
        odds = (0.0, 0.5, 0.9, 1.0)[int(rand() * 4)]
        longest = _LONGEST_CHAIN * rand() ** 2 + 1
        ops = [copy.maker.op]
        for op in ops if odds else ():
            for storage in tables.reads[op]:
                source = tables.producer[storage]
                if len(ops) < longest and tables.evictable[storage] and source not in ops:
                    found = latest(sequence.copies[storage], position)
                    last = found.last.at if found else position
                    if last < position and rand() < odds * (1 if last <= at else 0.3):
                        ops.append(source)
        edit = Edit(sequence, position)
        if edit.rerun(sorted(ops), absorbs=rand() < 0.5, defers=rand() < 0.3):
            self._try(edit)

    def _try(self, edit: Edit) -> None:
        edit.settle()
        allowed = -self._heat * math.log(1 - self._random())
        if edit.cost + self._price * edit.growth() <= allowed:
            edit.apply()
            self._note()


def _between(ends: tuple[float, float], share: float) -> float:
    return float(ends[0] * (ends[1] / ends[0]) ** share)
