"""A backward pass with `create_graph=True` through a forward that has run as a program.

A program's backward is no graph that autograd could differentiate. So the forward runs once more,
as Python on the tape, and every later backward pass goes through that graph. It takes each pass in
one piece, and so adds gradients up in the order of plain PyTorch.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from autoremat import compat
from autoremat.compat import live
from autoremat.devices import randomness
from autoremat.ir.seeds import autocast_as, autocast_state
from autoremat.ir.spec import leaves
from autoremat.passes.capture import template
from autoremat.passes.capture.python.state import Snapshot
from autoremat.passes.capture.request import Request, exchanged, new_branch
from autoremat.passes.emit.rewrite import Program

Gradient = torch.Tensor | None
OnTape = Callable[[Callable[[], Any]], Any]

_TOO_LATE = (
    "This step has run as a captured graph, which cannot be differentiated twice because {}. Run "
    "the step again: from now on steps run on the tape, which can."
)


def too_late(reason: str) -> RuntimeError:
    return RuntimeError(_TOO_LATE.format(reason))


class Encore:
    """What it takes to run a call again. Make it just before the call."""

    def __init__(
        self,
        request: Request,
        inputs: Sequence[torch.Tensor],
        program: Program,
        begin: Callable[[], tuple[Snapshot, OnTape]],
    ) -> None:
        """`begin` gives the Python state to leave as it is, and a way to run on the tape."""
        self._request, self._inputs, self._begin = request, list(inputs), begin
        self._autocast = autocast_state()
        self._draws = [(g, randomness.save(g)) for g in set(program.generators.values())]
        written = [
            t for name, t in zip(program.inputs, inputs, strict=True) if name in program.written
        ]
        # Only a leaf among the arguments makes a second order likely enough to pay for copies.
        given = leaves((request.args, request.kwargs), torch.Tensor) if written else ()
        is_likely = any(tensor.is_leaf and tensor.requires_grad for tensor in given)
        self._written = [(t, t.detach().clone() if is_likely else None) for t in written]
        self._outputs: list[Gradient] = []
        self._waiting: list[tuple[torch.Tensor, torch.Tensor]] = []
        """The gradients that have come for the results of earlier passes."""

    @property
    def has_run(self) -> bool:
        return bool(self._outputs)

    def run(self, outputs: Sequence[Gradient]) -> None:
        """`outputs` are the program's, with None for those that need no gradient."""
        request, (state, on_tape) = self._request, self._begin()
        given = request.args, request.kwargs
        branches = {id(t): new_branch(t) for t in leaves(given, torch.Tensor) if t.grad_fn}
        if any(t.grad_fn and id(t) not in branches for t in self._inputs):
            raise too_late("it reads a computed tensor that is not an argument")
        self._inputs = [branches.get(id(tensor), tensor) for tensor in self._inputs]
        args, kwargs = exchanged(given, branches)

        def forward() -> list[torch.Tensor]:
            with state.undone(), self._as_then():
                returned = request.forward(*args, **kwargs)
                if request.outputs is not None:
                    returned = template.select(returned, request.outputs)
                stored = [(change.new, change.removed) for change in state.changes()]
                found = Snapshot(None, state).add((returned, stored)).objects
            ours = (t for t in found if isinstance(t, torch.Tensor) and t.grad_fn)
            return [tensor for tensor in ours if not any(tensor is old for old in self._inputs)]

        again, wanted = on_tape(forward), [output for output in outputs if output is not None]
        if len(again) != len(wanted) or not all(map(_agree, again, wanted)):
            raise too_late("its forward gives other results when it is run again")
        self._outputs = [None if output is None else again.pop(0) for output in outputs]

    def differentiate(
        self, seeds: Sequence[Gradient], anchor: Callable[[], torch.Tensor]
    ) -> list[Gradient]:
        """The gradient of each input. `anchor` gives an output of the node that is asking."""
        pairs = [
            (o, s)
            for o, s in zip(self._outputs, seeds, strict=True)
            if o is not None and s is not None
        ]
        pairs += self._waiting
        self._waiting.clear()
        outer, nests = [seed for _, seed in pairs], torch.is_grad_enabled()
        inner = [s.detach().requires_grad_(s.requires_grad) for s in outer] if nests else outer
        wanted = [t for t in self._inputs if t.requires_grad and live.is_wanted(t)]
        if not pairs or not wanted:
            return [None] * len(self._inputs)
        with compat.without_tensor_hooks(wanted):  # They run when the outer pass goes on.
            found = torch.autograd.grad(
                [root for root, _ in pairs],
                wanted,
                inner,
                retain_graph=compat.backward_retains_graph(),
                create_graph=nests,
                allow_unused=True,
            )
        results = {id(t): gradient for t, gradient in zip(wanted, found, strict=True)}
        nested = {key: g for key, g in results.items() if g is not None and g.requires_grad}
        if nested:
            handed = _Handed.apply((self._waiting, [*nested.values()], inner), anchor(), *outer)
            results |= dict(zip(nested, handed, strict=True))
        return [results.get(id(tensor)) for tensor in self._inputs]

    @contextlib.contextmanager
    def _as_then(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for generator, state in self._draws:
                stack.enter_context(randomness.kept(generator))
                generator.set_state(state.get_state())
            for tensor, earlier in self._written:
                data = compat.unversioned(tensor)
                stack.callback(data.copy_, data.clone())
                data.copy_(data if earlier is None else earlier)
            stack.enter_context(autocast_as(self._autocast))
            yield


class _Handed(torch.autograd.Function):
    """Keeps the gradients of its results for the program's node, which comes later in a pass."""

    @staticmethod
    def forward(ctx: Any, inner: Any, *_: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.waiting, ctx.results, ctx.seeds = inner
        ctx.set_materialize_grads(False)
        return tuple(result.detach() for result in ctx.results)

    @staticmethod
    def backward(ctx: Any, *gradients: Gradient) -> tuple[Gradient, ...]:
        pairs = [(r, g) for r, g in zip(ctx.results, gradients, strict=True) if g is not None]
        ctx.waiting += pairs
        seeds = [seed for seed in ctx.seeds if seed.requires_grad] if pairs else []
        if seeds and torch.is_grad_enabled():
            raise too_late("a third derivative passes through its loss")
        roots, given = zip(*pairs, strict=True) if seeds else ((), ())
        found = torch.autograd.grad(roots, seeds, given, True, allow_unused=True) if seeds else ()
        by_seed = dict(zip(map(id, seeds), found, strict=True))
        return None, None, *(by_seed.get(id(seed)) for seed in ctx.seeds)


def _agree(again: torch.Tensor, first: torch.Tensor) -> bool:
    """To rounding, as the program may have had fused operators."""
    if again.shape != first.shape:
        return False
    with torch.no_grad():
        difference = (again - first).nan_to_num(0, 0, 0).norm()
        return bool(
            difference
            <= 16 * torch.finfo(first.dtype).eps ** 0.8 * first.nan_to_num(0, 0, 0).norm()
        )
