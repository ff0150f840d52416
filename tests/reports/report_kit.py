"""A hand-built step with round sizes and costs, whose report can be worked out on paper."""

import dataclasses
from pathlib import Path

from autoremat import reports
from autoremat.planner import Op, Problem, Solution, Storage
from autoremat.values.costed import CostedGraph, Label, Pick
from autoremat.values.errors import Origin

MIB = 1 << 20
FIXTURES = Path(__file__).parent / "fixtures"


class Builder:
    def __init__(self):
        self.ops, self.origins, self.storages, self.labels = [], [], [], []
        self.picks, self.gradients = {}, set()

    def op(self, name, module, ms, reads, mib, *, held=False, pick=None, line=10):
        """Returns the storage that it makes: `mib` rows of a MiB each, or a scalar."""
        made = len(self.storages)
        if pick:
            self.picks[len(self.ops)] = pick
        self.ops.append(Op(name, ms / 1000, tuple(reads), (made,), recomputable=not held))
        self.origins.append(Origin(module, f"project/net.py:{line}"))
        self.storages.append(Storage(mib * MIB or 4, held))
        self.labels.append(Label((mib, MIB // 4) if mib else (), "float32"))
        return made

    def backward(self, module, ms, gradient, saved, mib):
        """A linear layer's: the weight's gradient, then the input's."""
        self.gradients.add(self.op("mm", module, ms, (gradient, saved), 1, held=True))
        return self.op("mm", module, ms, (gradient,), mib)


def graph(layers=4, family="layers", picks=False):
    """Each operator makes one storage, which has the operator's number."""
    fused = Pick("fused", "norm with residual") if picks else None
    gather = Pick("resharded", "all_gather over tp") if picks else None
    b = Builder()
    x = b.op("embedding", "embed", 1, (), 2)
    saved = []
    for name in (f"{family}.{index}" for index in range(layers)):
        norm = b.op("norm", f"{name}.norm", 1, (x,), 2, pick=fused, line=21)
        up = b.op("mm", f"{name}.up", 6, (norm,), 8, line=22)
        act = b.op("gelu", f"{name}.act", 1, (up,), 8, line=22)
        saved.append((name, x, norm, up, act))
        x = b.op("mm", f"{name}.down", 6, (act,), 2, pick=gather, line=23)
    logits = b.op("mm", "head", 9, (x,), 12)
    loss = b.op("cross_entropy", "", 2, (logits,), 0, held=True)
    boundary = b.op("output gradients", "", 0, (), 0, held=True)
    gradient = b.op("cross_entropy_backward", "", 2, (boundary, logits), 12)
    gradient = b.backward("head", 9, gradient, x, 2)
    for name, x, norm, up, act in reversed(saved):
        gradient = b.backward(f"{name}.down", 6, gradient, act, 8)
        gradient = b.op("gelu_backward", f"{name}.act", 1, (gradient, up), 8)
        gradient = b.backward(f"{name}.up", 6, gradient, norm, 2)
        gradient = b.op("norm_backward", f"{name}.norm", 1, (gradient, x), 2)
    problem = Problem(tuple(b.ops), tuple(b.storages), boundary)
    outputs, gradients, inputs = frozenset({loss}), frozenset(b.gradients), ((),) * len(b.ops)
    return CostedGraph(
        problem, problem, tuple(b.origins), outputs, gradients, tuple(b.labels), inputs, b.picks
    )


def plan(costed, recomputed, budget=None):
    """The report when `recomputed` names what is made again just before the backward reads it."""
    problem, schedule = costed.problem, []
    waiting = {n for n in range(problem.boundary) if recomputed(costed.origins[n].module)}

    def run(number):
        for storage in problem.ops[number].reads if len(schedule) > problem.boundary else ():
            if storage in waiting:
                waiting.remove(storage)
                run(storage)
        schedule.append(number)

    for number in range(len(problem.ops)):
        run(number)
    solution = Solution.of(problem, tuple(schedule), budget)
    solution = dataclasses.replace(solution, lower_bound=0.9 * solution.added_cost)
    return reports.describe(costed, solution, "cpu")


def example():
    """Layers 0 to 2 recompute their activation function, and layer 0 its first product too."""

    def recomputed(module):
        return module == "layers.0.up" or module in {f"layers.{n}.act" for n in range(3)}

    return dataclasses.replace(
        plan(graph(picks=True), recomputed, 80 * MIB),
        measured_peak=73 * MIB,
        notes=("A note.",),
        _model="Net",
        _weights=9 * MIB,
        _optimizer=18 * MIB,
    )
