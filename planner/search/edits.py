"""Adds reruns to a `Sequence` and takes them out, with each edit priced before it is made."""

from __future__ import annotations

import bisect
from collections.abc import Iterable

import numpy as np

from autoremat.planner.search.sequence import AT, Copy, Run, Sequence


def latest(copies: list[Copy], at: float) -> Copy | None:
    """The last of `copies` to be made before `at`."""
    found = None
    for copy in copies:
        if copy.maker.at < at and (found is None or copy.maker.at > found.maker.at):
            found = copy
    return found


class Edit:
    """New runs in front of one position, other copies for some readers, and the runs that go."""

    def __init__(self, sequence: Sequence, position: int = 0) -> None:
        self._sequence, self._position = sequence, position
        self._readers: dict[Copy, list[Run]] = {}
        self._added: list[Run] = []
        self._removed: list[Run] = []
        self.cost = 0.0

    def rerun(self, ops: list[int], *, absorbs: bool, defers: bool) -> bool:
        """Run `ops` again, for all later readers. False if that breaks a rule.

        With `absorbs`, they also serve the readers of their next reruns. With `defers`, the earlier
        readers of the last one's previous rerun go back to the run before that.
        """
        sequence, tables, position = self._sequence, self._sequence.tables, self._position
        fresh: dict[int, Copy] = {}
        for number, op in enumerate(ops):
            reuses = tables.reuses[op]
            at = position - 1 + (number + 1) / (len(ops) + 1)
            run = Run(op, at, sequence.scratch[op], reuses[0] if reuses else None)
            if tables.problem.windows and not sequence.may_rerun(op, position):
                return False
            for storage in tables.reads[op]:
                copy = fresh.get(storage) or latest(sequence.copies[storage], position)
                if copy is None or not self._may_read(copy, at):
                    return False
                run.inputs[storage] = copy
                self._of(copy).append(run)
                if storage in reuses and copy.last.at < position:
                    run.reuse = storage
            for storage in tables.makes[op]:
                new = fresh[storage] = Copy(storage, tables.size[storage], run)
                run.outputs.append(new)
                self._take_over(new, absorbs)
            self._added.append(run)
            self.cost += tables.cost[op]
        earlier = [run for run in sequence.runs_of[ops[-1]] if run.at < position]
        return not (defers and len(earlier) > 1) or self.undo(max(earlier, key=AT))

    def undo(self, run: Run) -> bool:
        """Have the readers of `run` read the copies from before it. False if they cannot."""
        for copy in run.outputs:
            readers = self._of(copy)
            if not readers:
                continue
            earlier = latest(self._sequence.copies[copy.storage], run.at)
            if earlier is None or not self._may_read(earlier, run.at):
                return False
            self._of(earlier).extend(readers)
            readers.clear()
        return True

    def settle(self) -> None:
        """Take out the runs that have lost all their readers."""
        sequence = self._sequence
        todo = [copy.maker for copy, readers in self._readers.items() if not readers]
        while todo:
            run = todo.pop()
            if run.stays or run in self._removed or run in self._added:
                continue
            if any(self._readers.get(copy, copy.readers) for copy in run.outputs):
                continue
            others = (*sequence.runs_of[run.op], *self._added)
            left = [r for r in others if r.op == run.op and r is not run and r not in self._removed]
            if not left or sequence.zone(run.at) < sequence.zone(min(left, key=AT).at):
                continue
            self._removed.append(run)
            self.cost -= sequence.tables.cost[run.op]
            for copy in run.inputs.values():
                self._of(copy)
            for copy, readers in self._readers.items():
                if run in readers:
                    readers.remove(run)
                    todo += [] if readers else [copy.maker]

    def growth(self) -> float:
        """How much more the runs would overflow the budget, in sum."""
        sequence, position, added = self._sequence, self._position, self._added
        levels = self._levels = sequence.levels.copy()
        inner = [0] * (2 * len(added) + 2)
        for run in self._removed:
            for copy in run.outputs:
                self._of(copy)
        for copy, readers in self._readers.items():
            maker, size = copy.maker, copy.size
            last = max(readers, key=AT) if readers else maker
            is_new, ends_inside = maker in added, last in added
            end = 2 * position if ends_inside else copy.end(last)
            if is_new:
                levels[2 * position + 1 : end + 1] += size
                inner[2 * added.index(maker) + 1] += size
                start = was = 0
            else:
                start, was = 2 * maker.at + 1, copy.end(copy.last)
                end = start - 1 if not readers and maker in self._removed else end
            if not is_new and end > was:
                levels[was + 1 : end + 1] += size
            elif not is_new and end < was:
                levels[end + 1 : was + 1] -= size
            if ends_inside:
                inner[2 * added.index(last) + 1 + (last.reuse != copy.storage)] -= size
        for run in self._removed:
            levels[2 * run.at + 1] = 0
        budget, level, over = sequence.budget, levels[2 * position], 0.0
        self._inner = []
        for index in range(1, len(inner) - 1):
            level += inner[index]
            self._inner.append(level + added[index // 2].scratch if index % 2 else level)
            over += max(self._inner[-1] - budget, 0) * (index % 2)
        change = np.maximum(levels[1::2], budget) - np.maximum(sequence.levels[1::2], budget)
        return float(change.sum() + over)

    def apply(self) -> None:
        """After `growth`."""
        sequence, position, levels = self._sequence, self._position, self._levels
        runs, added = sequence.runs, self._added
        if added:
            cut = 2 * position + 1
            levels = np.concatenate((levels[:cut], self._inner, levels[cut:]))
        runs[position:position] = added
        for run in added:
            sequence.link(run)
            sequence.runs_of[run.op].append(run)
            for copy in run.outputs:
                sequence.copies[copy.storage].append(copy)
        gone = sorted((bisect.bisect_left(runs, r.at, key=AT) for r in self._removed), reverse=True)
        for index in gone:
            self._unlink(runs.pop(index))
        if gone:
            levels = np.delete(levels, [2 * index + half for index in gone for half in (0, 1)])
        for at in range(min([*gone, position] if added else [*gone, len(runs)]), len(runs)):
            runs[at].at = at
        sequence.finish.at = len(runs)
        for copy, readers in self._readers.items():
            copy.readers, copy.last = readers, max(readers, key=AT, default=copy.maker)
            for reader in readers:
                reader.inputs[copy.storage] = copy
        sequence.set_levels(levels)
        sequence.cost += self.cost

    def _unlink(self, run: Run) -> None:
        self._sequence.runs_of[run.op].remove(run)
        for copy in run.outputs:
            self._sequence.copies[copy.storage].remove(copy)
        for other in run.after:
            other.before.remove(run)
        for other in run.before:
            other.after.remove(run)

    def _take_over(self, new: Copy, absorbs: bool) -> None:
        copies, position, taken = self._sequence.copies[new.storage], self._position, self._of(new)
        later: Iterable[Copy] = [copy for copy in copies if copy.maker.at >= position] * absorbs
        following = min(later, key=lambda copy: copy.maker.at, default=None)
        for old in copies:
            is_replaced = old is following or old.maker.at < position <= old.last.at
            if is_replaced and self._may_read(new, old.last.at):
                readers = self._of(old)
                taken += [reader for reader in readers if reader.at >= position]
                readers[:] = [reader for reader in readers if reader.at < position]

    def _may_read(self, copy: Copy, at: float) -> bool:
        is_dropped = copy.storage in self._sequence.tables.dropped
        return not (is_dropped and copy.maker.at < self._sequence.turn.at < at)

    def _of(self, copy: Copy) -> list[Run]:
        """The readers that `copy` would have."""
        if copy not in self._readers:
            self._readers[copy] = copy.readers[:]
        return self._readers[copy]
