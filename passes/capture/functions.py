"""Custom autograd functions in a graph.

A function's forward is recorded as calls without gradients, and then `attach` gives its results
their history. Its backward is Python too. That is recorded as a piece of its own when the graph is
made, and again at every step, to check that it still makes the same calls.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from autoremat import compat
from autoremat.ir.spec import Spec
from autoremat.ir.symbols import Sizes
from autoremat.passes.capture.piece import Kind, Piece, Ref, plain_kind, replay
from autoremat.passes.capture.proxy import Proxy
from autoremat.passes.capture.tracer import Tracer
from autoremat.values.errors import CaptureError

Gradient = torch.Tensor | None


class Roles(NamedTuple):
    """What each tensor given to `attach` is to the function, by its position."""

    function: type
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    saved: tuple[int, ...]
    """By `save_for_backward`."""
    attributes: tuple[int, ...]
    """Of `ctx`."""
    dirty: tuple[int, ...]
    constant: tuple[int, ...]
    """The outputs that have no gradient."""
    materializes: bool


class FunctionUse(Protocol):
    """One call of a custom function, whose forward has run."""

    roles: Roles

    def backward(self, given: Sequence[Gradient]) -> Sequence[Gradient]:
        """From what it saved, its attributes and its outputs' gradients, to its inputs'."""


class RecordedUse(FunctionUse, Protocol):
    def record(
        self, given: Sequence[Kind | None], is_rehearsal: bool
    ) -> tuple[Piece, Sequence[Ref | None]]:
        """Run `backward` on pending tensors, which are the first inputs of the piece."""


def attach(use: FunctionUse, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The function's outputs, with its backward as their history."""
    return _Attach.apply((use, tensors), *(tensors[n] for n in use.roles.inputs))  # type: ignore[no-any-return]


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, boxed: tuple[FunctionUse, Any], *_: Any) -> tuple[torch.Tensor, ...]:
        use, roles = boxed[0], boxed[0].roles
        own = set(roles.outputs) - set(roles.inputs)
        tensors = [t.detach() if n in own else t for n, t in enumerate(boxed[1])]
        ctx.use, ctx.attributes = use, [boxed[1][n] for n in roles.attributes]
        ctx.save_for_backward(*(tensors[n] for n in roles.saved))
        ctx.mark_dirty(*(tensors[n] for n in roles.dirty))
        ctx.mark_non_differentiable(*(tensors[n] for n in roles.constant))
        ctx.set_materialize_grads(roles.materializes)
        return tuple(tensors[n] for n in roles.outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Gradient) -> tuple[Gradient, ...]:
        return None, *ctx.use.backward([*ctx.saved_tensors, *ctx.attributes, *gradients])


@dataclass(frozen=True)
class Script:
    """What one function's backward did when it was traced. Sizes may be symbolic."""

    extra: int
    """The position of its use among the piece's extras."""
    given: tuple[Spec | None, ...]
    outline: object
    numbers: tuple[Any, ...]
    traced_numbers: tuple[int, ...]
    names: tuple[str, ...]
    """The placeholders for the tensors that it finds in Python state, and for its coefficients."""

    def check(self, use: RecordedUse, sizes: Sizes) -> dict[str, Any]:
        """Run this step's backward on pending tensors. Gives the values for `names`."""
        specs = sizes.of(list(self.given))
        piece, results = use.record([spec and plain_kind(spec) for spec in specs], False)
        numbers = _own_numbers(piece, specs)
        if _outline(piece, results) != self.outline or numbers != sizes.of(self.numbers):
            raise CaptureError(f"has a backward in {_name(use)} that differs from step to step")
        found = piece.inputs[sum(spec is not None for spec in specs) :]
        values = [*(tensor.detach() for tensor in found), *piece.extras]
        return dict(zip(self.names, values, strict=True))


class Backwards:
    """Traces the backward of each custom function of one capture."""

    def __init__(self, tracer: Tracer, earlier: Mapping[int, Script]) -> None:
        """`earlier` are from a trace at other sizes, and show which numbers follow the sizes."""
        self._tracer, self._earlier = tracer, earlier
        self.extras: Sequence[Any] = ()
        """Those of the step that is being traced for."""
        self.scripts: list[Script] = []

    def trace(self, extra: int, given: Sequence[Gradient]) -> list[Gradient]:
        tracer, use = self._tracer, self.extras[extra]
        proxies: list[Any] = [tensor for tensor in given if tensor is not None]
        if not all(isinstance(proxy, Proxy) for proxy in proxies):
            raise CaptureError(f"gives {_name(use)} a tensor subclass")
        specs = tuple(None if g is None else tracer.spec(g)._replace(offset=0) for g in given)
        with compat.real_tensors():
            kinds = [spec and plain_kind(tracer.symbols.traced.of(spec)) for spec in specs]
            piece, results = use.record(kinds, True)
        count = len(proxies)
        if any(ref < -count for ref in piece.written()):
            raise CaptureError(f"has a backward in {_name(use)} that writes to Python state")
        pairs = zip(piece.inputs[count:], piece.input_kinds[count:], strict=True)
        proxies += [tracer.input(kind.but(requires_grad=False), tensor) for tensor, kind in pairs]
        markers = [tracer.coefficient() for _ in piece.extras]
        names = [g.node.name for g in proxies[count:]] + [
            tracer.coefficients[m].name for m in markers
        ]
        own = _own_numbers(piece, specs)
        numbers = self._symbolic(extra, own, specs)
        self.scripts.append(
            Script(extra, specs, _outline(piece, results), numbers, own, tuple(names))
        )
        values = {-1 - n: proxy for n, proxy in enumerate(proxies)}
        skipped = sum(2 * len(kind.spec.shape) for kind in piece.input_kinds[count:])
        wanted = {ref for ref in results if ref is not None}
        found = replay(piece.calls, values, markers, wanted, iter(numbers[skipped:]))
        return [None if ref is None else found[ref] for ref in results]

    def _symbolic(
        self, extra: int, numbers: tuple[int, ...], given: Sequence[Spec | None]
    ) -> tuple[Any, ...]:
        """A number that differs from the earlier trace's is the symbolic size that it equals."""
        symbols, earlier = self._tracer.symbols, self._earlier.get(extra)
        if not symbols.specs or earlier is None or len(earlier.numbers) != len(numbers):
            return numbers
        layouts = itertools.chain(*((*s.shape, *s.stride, s.numel) for s in given if s))
        sizes = (size for size in (*symbols.all, *layouts) if type(size) is not int)
        known = {symbols.traced.of(size): size for size in sizes}
        pairs = zip(numbers, earlier.traced_numbers, strict=True)
        if any(now != then and now not in known for now, then in pairs):
            raise CaptureError("has a custom function whose backward computes sizes of its own")
        pairs = zip(numbers, earlier.traced_numbers, strict=True)
        return tuple(now if now == then else known[now] for now, then in pairs)


class TracedUse(NamedTuple):
    """Takes the place of a use in a trace, whose graph outlives that step."""

    roles: Roles
    backwards: Backwards
    extra: int

    def backward(self, given: Sequence[Gradient]) -> Sequence[Gradient]:
        return self.backwards.trace(self.extra, given)


def _name(use: FunctionUse) -> str:
    return use.roles.function.__name__


def _own_numbers(piece: Piece, given: Sequence[Spec | None]) -> tuple[int, ...]:
    return tuple(piece.numbers()[sum(2 * len(spec.shape) for spec in given if spec) :])


def _outline(piece: Piece, results: Sequence[Ref | None]) -> object:
    return [(call.signature.outline, call.operands) for call in piece.calls], [*results]
