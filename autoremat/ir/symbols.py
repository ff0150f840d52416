"""Sizes that vary from call to call, traced as symbols so that one graph serves them all.

The trace stays concrete underneath: every operator is measured at the sizes of the traced call.
Beside that runs a symbolic shape for each proxy, so that whatever Python or ATen decides from a
size becomes a guard, and whatever size they pass to an operator becomes an input of the graph.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx

from autoremat.compat import shapes
from autoremat.ir.spec import Call, Layout, Operand, Result, Spec, leaves, substitute
from autoremat.values.errors import CaptureError

SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool
_NUMBER = int | float


@dataclass(frozen=True)
class Sizes:
    """A value for each symbol."""

    values: tuple[tuple[sympy.Symbol, int], ...] = ()

    def __post_init__(self) -> None:
        known = {symbol: sympy.Integer(value) for symbol, value in self.values}
        object.__setattr__(self, "_known", known)

    def of(self, tree: Any) -> Any:
        """`tree` with numbers in place of symbolic sizes, those inside a `Spec` included."""
        return substitute(tree, torch.SymInt | Spec, self._concrete)

    def evaluate(self, expression: sympy.Basic) -> sympy.Basic:
        known: dict[sympy.Basic, sympy.Basic] = vars(self)["_known"]
        if expression not in known:
            known[expression] = expression.xreplace({s: known[s] for s, _ in self.values})
        return known[expression]

    def _concrete(self, leaf: torch.SymInt | Spec) -> Any:
        if isinstance(leaf, Spec):
            shape, stride, offset = self.of((leaf.shape, leaf.stride, leaf.offset))
            return leaf._replace(shape=shape, stride=stride, offset=offset)
        return int(self.evaluate(shapes.expression(leaf)))


class Symbols:
    """One trace's symbols, and the tensors and calls that depend on them."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._env = shapes.SizeEnvironment()
        self._by_label: dict[Hashable, torch.SymInt] = {}
        self._inferred: dict[object, Any] = {}
        self.nodes: dict[sympy.Basic, fx.Node] = {}
        """The placeholder for each size that an operator is given."""
        self.specs: dict[fx.Node, Spec] = {}
        """For each tensor whose layout depends on a symbol."""
        self.calls: dict[fx.Node, Call] = {}
        self.traced = Sizes()

    @property
    def all(self) -> list[torch.SymInt]:
        return [*self._by_label.values()]

    def symbol(self, label: Hashable | None, value: int) -> Any:
        """`value` as the symbol with this label. Without one, or if it is 0 or 1, it stays."""
        if label is None or abs(value) < 2:
            return value
        if label not in self._by_label:
            size = self._env.symbol(f"size{len(self._by_label)}", abs(value))
            self._by_label[label] = size
            self.traced = Sizes((*self.traced.values, (shapes.expression(size), abs(value))))
        return self._by_label[label] if value > 0 else -self._by_label[label]

    def bind(self, given: Iterable[tuple[torch.SymInt, int]]) -> Sizes:
        """The sizes at which each result of `symbol` has the number that it is paired with."""
        found = {s: abs(n) for size, n in given for s in shapes.expression(size).free_symbols}
        return Sizes(tuple((symbol, found.get(symbol, n)) for symbol, n in self.traced.values))

    def node(self, size: SYMBOLIC) -> fx.Node | int:
        """What to pass to an operator for `size`."""
        if not isinstance(size, torch.SymInt):
            # SymPy reorders floating-point arithmetic, which would change the last bit.
            raise CaptureError("computes a fraction from a size that varies")
        expression = shapes.expression(size)
        if expression.is_number:
            return int(expression)
        if expression not in self.nodes:
            self.nodes[expression] = self._graph.placeholder(f"size_{len(self.nodes)}")
        return self.nodes[expression]

    def arguments(self, sizes: Sizes) -> dict[str, int]:
        return {node.name: int(sizes.evaluate(size)) for size, node in self.nodes.items()}

    def infer(self, call: Call, real: Any) -> Any:
        """What `call` returns, with a symbolic `Spec` in place of each tensor, and with symbols for
        the sizes that it returns as numbers, as attention does for its backward.

        `real` is the same at the traced sizes, as the real kernel gave it, and settles the strides.
        """
        key = call.op, _hashable((call.args, call.kwargs))
        if key not in self._inferred:
            with self._env.fake_tensors():
                args, kwargs = call.bind([self._env.fake(o.spec) for o in call.operands])
                returned = _FAKE_KERNELS.get(call.op, call.op)(*args, **kwargs)
            fakes = list(leaves(returned, torch.Tensor | _NUMBER | SYMBOLIC))
            pending, kind = iter(fakes), Spec | Result | _NUMBER
            if len(fakes) != len(list(leaves(real, kind))):
                raise CaptureError(f"calls {call.op}, whose fake kernel returns other results")
            self._inferred[key] = substitute(
                real, kind, lambda result: self._reconcile(call, next(pending), result)
            )
        return self._inferred[key]

    def allows(self, sizes: Sizes) -> bool:
        """Whether every decision that the trace took from a size would be the same."""
        try:
            return all(sizes.evaluate(guard) is sympy.true for guard in self._env.guards())
        except ZeroDivisionError:
            return False

    def is_pinned(self) -> bool:
        """Whether the trace has turned out to hold for one value of every symbol."""
        return all(self._env.is_constant(size) for size in self._by_label.values())

    def _reconcile(self, call: Call, fake: Any, result: Spec | Result | float) -> Any:
        if not isinstance(result, Spec | Result):
            if isinstance(fake, torch.Tensor) or self.traced.of(fake) != result:
                raise CaptureError(f"calls {call.op}, whose fake kernel gives another number")
            return fake
        real = result if isinstance(result, Spec) else result.spec
        offset: Any = fake.storage_offset()
        spec = real._replace(shape=tuple(fake.shape), stride=fake.stride(), offset=offset)
        if isinstance(result, Result) and result.operand is None:
            if real.is_dense:
                spec = spec._replace(stride=Layout.of(real).strides_for(spec.shape))
            if result.nbytes != real.extent * real.dtype.itemsize or result.sibling is not None:
                raise CaptureError(f"calls {call.op}, whose storage does not follow its shape")
        concrete = self.traced.of(spec)
        is_written = isinstance(result, Result) and result.operand is not None
        if not (is_written or (concrete.same_layout(real) and concrete.offset == real.offset)):
            raise CaptureError(f"calls {call.op}, whose fake kernel gives another layout")
        return spec


def _grouped_mm(
    left: torch.Tensor, right: torch.Tensor, offs: Any = None, *_: Any, **__: Any
) -> torch.Tensor:
    """torch's own fake kernel refuses fp32, which mixtures of experts run in on the CPU."""
    groups = [] if left.dim() != right.dim() else [(left if offs is None else offs).shape[0]]
    return left.new_empty((*groups, left.shape[-2], right.shape[-1]))


def _batch_norm_backward(*args: Any) -> list[torch.Tensor | None]:
    """torch's own fake kernel returns the input's gradient even when it is not asked for."""
    gradients = torch.ops.aten.native_batch_norm_backward.default(*args)
    return [
        gradient if wanted else None for gradient, wanted in zip(gradients, args[-1], strict=True)
    ]


_FAKE_KERNELS: dict[Any, Any] = {
    torch.ops.aten._grouped_mm.default: _grouped_mm,
    torch.ops.aten.native_batch_norm_backward.default: _batch_norm_backward,
}


def is_symbolic(tree: Any) -> bool:
    return any(True for _ in leaves(tree, SYMBOLIC))


def _hashable(tree: Any) -> Any:
    if isinstance(tree, Operand):
        return _hashable(tree.spec)
    if isinstance(tree, dict):
        return _hashable(list(tree.items()))
    if isinstance(tree, list | tuple):
        return tuple(map(_hashable, tree))
    return shapes.expression(tree) if isinstance(tree, SYMBOLIC) else (type(tree), tree)
