"""Holds the table of axes to the kernels: each call is run whole and in parts along each letter."""

import collections
import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from autoremat.ir import axes, operators
from autoremat.ir.spec import Spec, leaves, substitute


class Checker(TorchDispatchMode):
    """Counts the splits that it has tried, by operator, and lists those that came out wrong."""

    def __init__(self):
        super().__init__()
        self.tried, self.wrong = collections.Counter(), []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        whole, arguments = op(*args, **kwargs or {}), op._schema.arguments
        passed = dict(zip((a.name for a in arguments), args, strict=False)) | (kwargs or {})
        results = list(whole) if isinstance(whole, tuple | list) else [whole]
        tensors = list(leaves((passed, results), torch.Tensor))
        if all(x.layout is torch.strided and not x.is_complex() for x in tensors):
            given = {a.name: passed.get(a.name, a.default_value) for a in arguments}
            table = axes.of(op, substitute(given, torch.Tensor, Spec.of))
            letters = {*"".join([*table.operands.values(), *table.results])} if table else set()
            for letter in sorted(letters - {axes.MIXED}):
                self._check(op, passed, table, letter, results)
        return whole

    def _check(self, op, passed, table, letter, results):
        named = [
            (x, table.operands.get(n, "")) for n in passed for x in leaves(passed[n], torch.Tensor)
        ]
        made = [(x, own) for x, own in zip(results, table.results, strict=False) if x is not None]
        sizes = [x.shape[d] for x, own in named + made if (d := _dim(x, own, letter)) is not None]
        if not sizes or not all(x.numel() for x, _ in named):
            return
        count = min(sizes)
        parts = [_part(op, passed, table, letter, count, *at) for at in ((0, 1), (1, count))]
        self.tried[operators.name(op)] += 1
        if operators.name(op) in axes.NLL_LOSSES and passed["reduction"] == axes.MEAN:
            parts = [[(x * n).nan_to_num() / results[1], n] for x, n in parts]
        for at, (whole, own) in enumerate(zip(results, table.results, strict=False)):
            if whole is not None and whole.numel():
                dim, each = _dim(whole, own, letter), [part[at] for part in parts]
                found = sum(each).to(whole.dtype) if dim is None else torch.cat(each, dim)
                if dim is None and operators.name(op) == "addmm":
                    found = found - passed["self"]
                if not torch.allclose(found, whole, 1e-4, 1e-4, equal_nan=True):
                    self.wrong.append(f"{op} along {letter} of {[x.shape for x, _ in named]}")


def _dim(tensor, letters, letter):
    return axes.dim_of(letter, letters, tensor.shape)


def _part(op, passed, table, letter, count, start, stop):
    def narrowed(x, letters):
        if (dim := _dim(x, letters, letter)) is None:
            return x
        each = x.shape[dim] // count
        part = x.narrow(dim, start * each, (stop - start) * each)
        return part if table.takes_gaps else part.clone()

    given = {
        name: substitute(
            value, torch.Tensor, lambda x, n=name: narrowed(x, table.operands.get(n, ""))
        )
        for name, value in passed.items()
    }
    if table.shape is not None:
        pairs = zip(given[table.shape], table.results[0], strict=True)
        given[table.shape] = [stop - start if own == letter else size for size, own in pairs]
    if table.bounds is not None:
        given[table.bounds] = (given[table.bounds] - start).clamp(0, stop - start)
    made = op(**given)
    made = list(made) if isinstance(made, tuple | list) else [made]
    return [x * (stop - start) / count for x in made] if letter in table.averaged else made


def check_samples(infos, most=None):
    """Of PyTorch's own operator samples, forward and backward."""
    checker = Checker()
    for info in (info for info in infos if torch.float64 in info.supported_dtypes("cpu")):
        torch.manual_seed(0)
        samples = info.sample_inputs("cpu", torch.float64, requires_grad=info.supports_autograd)
        for _, sample in zip(range(most or 1 << 30), samples, strict=False):
            with checker:
                made = info.op(sample.input, *sample.args, **sample.kwargs)
                trained = [x for x in leaves(made, torch.Tensor) if x.requires_grad]
                with contextlib.suppress(NotImplementedError):
                    torch.autograd.backward(trained, [torch.rand_like(x) for x in trained])
    return checker
