"""Runs PyTorch's operator and module samples on the graph and on the tape, beside plain PyTorch.

    python benchmarks/operators.py                          # every entry of op_db and module_db
    python benchmarks/operators.py --only 'linalg|LSTM' --samples 9 --seed 1

An entry's samples take turns at three forms: as given, with one operand frozen, and in place (for
a module: in eval mode). The exit status is 1 if anything crashes, differs in a bit, or goes over
its budget.
"""

from __future__ import annotations

import argparse
import collections
import copy
import functools
import gc
import itertools
import random
import re
import sys
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import autoremat
from autoremat.ir.operators import chooses
from autoremat.passes.lowering.taped import MARGIN

import meter

FAULTS = ("crash", "different", "over budget")
_MOST_DRAWN = 60
"""Samples are chosen among so many of an entry's first."""
_FILLERS = 8
_LEAST_ROOM = 1 << 13
_MEASURING = 1 << 15
"""For a copy of the generator's state, and the pattern that stand-ins are filled with."""
_SCALARS = 128

Results = list[bytes | None]


class Call(nn.Module):
    """Calls `function` on copies of a sample's tensors, so that those can be dropped as well."""

    def __init__(self, function: Callable[..., Any], arguments: Any, frozen: int | None) -> None:
        super().__init__()
        self.function = copy.deepcopy(function) if isinstance(function, nn.Module) else function
        leaves, structure = tree_flatten(arguments)
        self.leaves, self.rebuild = leaves, functools.partial(tree_unflatten, treespec=structure)
        tensors = {n: leaf for n, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)}
        trained = [n for n, tensor in tensors.items() if tensor.requires_grad]
        if frozen is not None and trained:
            del trained[frozen % len(trained)]
        self.operands = nn.ParameterDict()
        for n, tensor in tensors.items():
            self.operands[str(n)] = nn.Parameter(tensor.detach().clone(), n in trained)
            leaves[n] = None

    def forward(self) -> list[torch.Tensor]:
        leaves = list(self.leaves)
        for n, operand in self.operands.items():
            leaves[int(n)] = operand.clone()
        args, kwargs = self.rebuild(leaves)
        results = tree_leaves(self.function(*args, **kwargs))
        tensors = [result for result in results if isinstance(result, torch.Tensor)]
        return [t if t.layout == torch.strided else t.to_dense() for t in tensors]


class Weighted(nn.Module):
    """A weight's gradient is a result of the call, as the backward pass finds it."""

    def __init__(self, call: Call) -> None:
        super().__init__()
        self.call = call
        torch.manual_seed(0)
        self.weights = nn.ParameterList(
            torch.randn(result.shape, dtype=torch.promote_types(result.dtype, torch.float32))
            for result in call()
        )

    def forward(self) -> torch.Tensor:
        loss = 0
        for result, weight in zip(self.call(), self.weights, strict=True):
            term = (result * weight).sum()
            loss = loss + (term.real + term.imag if term.is_complex() else term)
        return loss


class Crowded(nn.Module):
    """Fills `room` bytes before the call, with tensors that can be dropped. After the call it
    takes that many at once, which leaves no room for the call's results."""

    def __init__(self, inner: Weighted, room: int) -> None:
        super().__init__()
        self.inner, self.room, self.seed = inner, room, nn.Parameter(torch.ones(()))
        self.has_dropped = False

    def forward(self) -> torch.Tensor:
        storages = []
        loss = self._filler()
        with self.inner.call.register_forward_hook(
            lambda _, __, made: storages.extend(weakref.ref(t.untyped_storage()) for t in made)
        ):
            loss = loss + self.inner()
        torch.zeros(self.room, dtype=torch.uint8)
        self.has_dropped = all(storage() is None for storage in storages)
        return loss

    def _filler(self) -> torch.Tensor:
        filler = self.seed.expand(self.room // _FILLERS // 4)
        for _ in range(_FILLERS):
            filler = filler.tanh()
        return filler.sum()


class Choices(TorchDispatchMode):
    """Counts the results of `sort` and its like. They are never made again, and so must be kept."""

    nbytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = func(*args, **kwargs or {})
        self.nbytes += sum(t.nbytes for t in tree_leaves(made)) if chooses(func) else 0
        return made


@dataclass(frozen=True)
class Case:
    name: str
    function: Callable[..., Any]
    arguments: Any
    frozen: int | None = None

    def model(self) -> Weighted:
        return Weighted(Call(self.function, self.arguments, self.frozen))


def step(model: nn.Module, block: Any = None) -> tuple[Results, int]:
    """All that a step leaves, and its peak."""
    losses = []

    def run() -> None:
        loss = model()
        loss.backward()
        losses.append(loss.detach())

    model.zero_grad()
    torch.manual_seed(0)
    peak = meter.peak(run if block is None else block(run))
    gradients = [weight.grad for weight in model.parameters()]
    return [*map(_bits, (*losses, torch.get_rng_state(), *gradients, *model.buffers()))], peak


def _bits(tensor: torch.Tensor | None) -> bytes | None:
    """Every NaN counts as the same one."""
    if tensor is None:
        return None
    tensor = tensor.detach().to_dense().resolve_conj().resolve_neg()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.double().where(tensor == tensor, torch.nan).numpy().tobytes()


def on_graph(case: Case, expected: list[Results], plain_peak: int) -> Iterator[str]:
    """The budget is the plan's own peak, with everything recomputed. That can be less than an
    operator takes to measure, so the first step, which measures, is held to the plain peak."""
    model = case.model()
    autoremat.optimize(model, None, policy=autoremat.Policy(recompute=Weighted), exact=True)
    for number, plain in enumerate(expected, start=1):
        ours, peak = step(model)
        report = autoremat.report(model)
        if ours != plain:
            yield f"different: step {number}"
        budget = report.budget if number > 1 else max(report.budget, plain_peak) + _MEASURING
        if peak > budget and not report.opaque:
            yield f"over budget: step {number}, {peak} > {budget}"
    yield "left to the tape" if report.opaque else "captured"
    if report.overhead:
        yield "recomputed"


def on_tape(case: Case, plain_peak: int) -> Iterator[str]:
    """The first step follows the online rule, and the second a plan of the first."""
    room = max(2 * plain_peak, _LEAST_ROOM)
    model, plain = Crowded(case.model(), room), Crowded(case.model(), room)
    steps = [step(plain), step(plain)]
    budget = room + int(MARGIN * steps[0][1]) + _SCALARS
    if "sparse" in case.name:  # The tape counts sparse tensors, and does not drop them.
        budget += plain_peak
    with Choices() as choices:
        plain.inner.call()
    budget += choices.nbytes
    running: list[Callable[[], None]] = []

    @autoremat.within(budget, exact=True, time_limit=0.1)
    def limited() -> None:
        torch.zeros(1).data_ptr()  # Only the tape can give an address.
        running.pop()()

    dropped = True
    for number, (expected, _) in enumerate(steps, start=1):
        ours, peak = step(model, lambda run: running.append(run) or limited)
        dropped &= model.has_dropped
        if ours != expected:
            yield f"different: step {number}"
        if peak > budget:
            yield f"over budget: step {number}, {peak} > {budget}"
    if dropped:
        yield "recomputed"


def examine(case: Case, verbose: bool = False) -> dict[str, list[str]]:
    """What there is to say of each way to run. Empty if plain PyTorch cannot run the case."""
    try:
        plain = case.model()
        (first, peak), (second, _) = step(plain), step(plain)
    except Exception:
        return {}
    findings: dict[str, list[str]] = {"graph": [], "tape": []}
    runs = on_graph(case, [first, second], peak), on_tape(case, peak)
    for found, run in zip(findings.values(), runs, strict=True):
        try:
            found.extend(run)
        except Exception as error:
            found.append(f"crash: {type(error).__name__}: {str(error)[:200]}")
            if verbose:
                traceback.print_exc()
    return findings


def faults(findings: dict[str, list[str]]) -> list[str]:
    return [f"{way}: {f}" for way, found in findings.items() for f in found if f.startswith(FAULTS)]


@functools.cache
def entries() -> dict[str, Callable[[random.Random], Iterator[Case]]]:
    with torch.random.fork_rng(devices=()), mock.patch("torch.backends.disable_global_flags"):
        from torch.testing._internal.common_methods_invocations import op_db
        from torch.testing._internal.common_modules import module_db

    # What `empty` returns is not defined, and the jiterator needs a GPU.
    ops = (op for op in op_db if "empty" not in op.name and op.supported_dtypes("cpu"))
    found = {op.full_name: functools.partial(_operator_cases, op) for op in ops}
    return found | {info.name: functools.partial(_module_cases, info) for info in module_db}


def _shuffled(samples: Any, size: Callable[[Any], int], chooser: random.Random) -> list[Any]:
    """Samples with a few numbers come first, as rounding cannot show in the others."""
    numbered = list(enumerate(itertools.islice(samples, _MOST_DRAWN)))
    chooser.shuffle(numbered)
    return sorted(numbered, key=lambda pair: size(pair[1]) < 8)


def _numbers(tree: Any) -> int:
    return sum(leaf.numel() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))


def _operator_cases(op: Any, chooser: random.Random) -> Iterator[Case]:
    supported = op.supported_dtypes("cpu")
    preferred = (torch.float32, torch.complex64, torch.int64, *sorted(supported, key=str))
    dtype = next(dtype for dtype in preferred if dtype in supported)
    trains = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    samples = op.sample_inputs("cpu", dtype, requires_grad=trains)
    forms = [("", op.op)] + [(" frozen", op.op)] * trains
    forms += [(" in place", op.inplace_variant)] if op.inplace_variant else []
    shuffled = _shuffled(samples, lambda sample: _numbers(sample.input), chooser)
    for (number, sample), (form, function) in zip(shuffled, itertools.cycle(forms)):
        frozen = chooser.randrange(12) if form == " frozen" else None
        arguments = (sample.input, *sample.args), dict(sample.kwargs)
        yield Case(f"{op.full_name}[{number}]{form}", function, arguments, frozen)


def _module_cases(info: Any, chooser: random.Random) -> Iterator[Case]:
    samples = info.module_inputs_func(
        info, device="cpu", dtype=torch.float32, requires_grad=True, training=True
    )
    shuffled = _shuffled(samples, lambda sample: _numbers(sample.forward_input.args), chooser)
    for (number, sample), form in zip(shuffled, itertools.cycle(("", " frozen", " eval"))):
        made, given = sample.constructor_input, sample.forward_input
        module = info.module_cls(*made.args, **made.kwargs).train(form != " eval")
        if any(map(nn.parameter.is_lazy, module.state_dict(keep_vars=True).values())):
            module(*given.args, **given.kwargs)
        frozen = chooser.randrange(12) if form == " frozen" else None
        yield Case(f"{info.name}[{number}]{form}", module, (given.args, given.kwargs), frozen)


def check(name: str, samples: int, seed: int, verbose: bool = False) -> dict[str, Any]:
    """The findings for each of an entry's chosen samples."""
    cases = entries()[name](random.Random(f"{name} {seed}"))
    torch.manual_seed(seed)
    # PyTorch's tests seed the generator in each random operator, which would hide a wrong replay.
    seeding = "torch.testing._internal.common_methods_invocations.wrapper_set_seed"
    with mock.patch(seeding, _called), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {case.name: examine(case, verbose) for case in [*itertools.islice(cases, samples)]}


def _called(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", default="", help="a regular expression for the entries to run")
    parser.add_argument("--samples", type=int, default=3, help="for each entry")
    parser.add_argument("--seed", type=int, default=0, help="chooses the samples")
    parser.add_argument("--verbose", action="store_true", help="show tracebacks and all findings")
    arguments = parser.parse_args()
    names = [name for name in entries() if re.search(arguments.only, name)]
    if not names:
        parser.error(f"nothing to run for --only {arguments.only!r}")
    gc.freeze()  # The databases would make every collection slow.
    counts: collections.Counter[Any] = collections.Counter()
    for name in names:
        checked = check(name, arguments.samples, arguments.seed, arguments.verbose)
        counts["entries"] += any(checked.values())
        for case, findings in checked.items():
            counts["run" if findings else "unfit"] += 1
            for way, found in findings.items():
                counts.update({(way, finding.partition(":")[0]) for finding in found})
            if faults(findings) or arguments.verbose:
                print(case, findings if arguments.verbose else faults(findings), flush=True)
    print(
        f"\n{counts['run']} samples of {counts['entries']} entries ran, out of {len(names)}. "
        f"{counts['unfit']} more fail in plain PyTorch in their form, or return no tensor."
    )
    columns = ("captured", "recomputed", *FAULTS)
    print(f"\n| | {' | '.join(map(str.capitalize, columns))} |\n|---{'|--:' * len(columns)}|")
    for way in ("graph", "tape"):
        print(f"| {way} | {' | '.join(str(counts[way, column]) for column in columns)} |")
    return int(any(counts[way, fault] for way in ("graph", "tape") for fault in FAULTS))


if __name__ == "__main__":
    sys.exit(main())
