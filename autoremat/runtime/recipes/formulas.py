"""What a recipe computes: row-wise functions of narrow tensors, run and differentiated in tiles."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from autoremat import compat
from autoremat.ir.seeds import Autocast, autocast_as, autocast_state
from autoremat.ir.spec import leaves, substitute


@dataclass(frozen=True, eq=False)
class Leaf:
    tensor: Tensor
    has_rows: bool
    """Whether its leading dimensions are the recipe's. If not, every tile gets all of it."""
    version: int

    @classmethod
    def of(cls, tensor: Tensor, has_rows: bool) -> Leaf:
        return cls(tensor, has_rows, compat.version(tensor))

    def checked(self) -> Tensor:
        if compat.version(self.tensor) != self.version:
            raise RuntimeError(
                "This wide output is computed when it is read, and a frozen weight or a large "
                "tensor that it comes from has been changed in place since. Read it before that "
                "change, or pass exact=True, under which outputs are made at once."
            )
        return self.tensor


@dataclass(frozen=True, eq=False)
class Formula:
    """A call on one tile, whose arguments may be formulas and leaves."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    autocast: Autocast = field(default_factory=autocast_state)

    def parts(self) -> Iterator[Formula | Leaf]:
        return leaves((self.args, self.kwargs), Formula | Leaf)

    def order(self) -> list[Formula | Leaf]:
        """All that it is made of, each once and after its own parts."""
        found: dict[Formula | Leaf, None] = {}

        def visit(part: Formula | Leaf) -> None:
            if part not in found:
                for inner in part.parts() if isinstance(part, Formula) else ():
                    visit(inner)
                found[part] = None

        visit(self)
        return list(found)

    def leaves(self) -> list[Leaf]:
        return [part for part in self.order() if isinstance(part, Leaf)]

    def mapped(self, change: Callable[[Leaf], Leaf]) -> Formula:
        new: dict[Formula | Leaf, Any] = {}
        for part in self.order():
            if isinstance(part, Leaf):
                new[part] = change(part)
            else:
                args, kwargs = substitute((part.args, part.kwargs), Formula | Leaf, new.__getitem__)
                new[part] = replace(part, args=args, kwargs=kwargs)
        return new[self]

    def on_rows(self, select: Callable[[Tensor], Tensor]) -> Formula:
        return self.mapped(lambda x: Leaf.of(select(x.checked()), True) if x.has_rows else x)

    def detached(self) -> Formula:
        return self.mapped(lambda leaf: replace(leaf, tensor=leaf.tensor.detach()))


class Tiling:
    """Runs a formula for leaves that are given as tensors, `size` rows at a time."""

    def __init__(self, formula: Formula, size: int) -> None:
        order = formula.order()
        self._leaves = [part for part in order if isinstance(part, Leaf)]
        self._calls = [part for part in order if isinstance(part, Formula)]
        self._last = {part: call for call in self._calls for part in call.parts()}
        self._size, first = size, next(leaf for leaf in self._leaves if leaf.has_rows)
        self._rows = math.prod(first.tensor.shape[:-1])

    def tensors(self) -> list[Tensor]:
        return [leaf.checked() for leaf in self._leaves]

    def sample(self) -> Tensor:
        """The result for no rows, which has its type and whether it needs a gradient."""
        pairs = zip(self._leaves, self.tensors(), strict=True)
        return self._run([x[:0].flatten(0, -2) if leaf.has_rows else x for leaf, x in pairs])

    def values(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        with torch.no_grad():
            matrices = self._matrices()
            result = matrices[0].new_empty(shape, dtype=dtype)
            for rows in self._tiles():
                part = result.view(self._rows, -1)[rows]
                part.copy_(self._run(self._cut(matrices, rows)).reshape(part.shape))
        return result

    def gradients(self, seed: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        """For each leaf. Those without rows are added up in fp32."""
        if torch.is_grad_enabled():
            return self._differentiable_gradients(seed, wanted)
        matrices, seed = self._matrices(), seed.reshape(self._rows, -1)
        totals: dict[int, Tensor] = {}
        for rows in self._tiles():
            pairs = zip(self._cut(matrices, rows), wanted, strict=True)
            given = [x.detach().requires_grad_(is_wanted) for x, is_wanted in pairs]
            for index, part in self._pull_back(given, seed[rows], wanted).items():
                if self._leaves[index].has_rows:
                    if index not in totals:
                        totals[index] = part.new_zeros(self._leaves[index].tensor.shape)
                    totals[index].view(self._rows, -1)[rows].copy_(part)
                elif index in totals:
                    totals[index].add_(part)
                else:
                    # Never the part itself, which may be a view of the seed.
                    wide = torch.promote_types(part.dtype, torch.float32)
                    totals[index] = part.to(wide, copy=True)
                del part
        return [totals.get(index) for index in range(len(wanted))]

    def _differentiable_gradients(
        self, seed: Tensor, wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        """A graph of the backward pass keeps every tile anyway, so this is one."""
        given = [x.view_as(x) for x in self._matrices()]
        found = self._pull_back(given, seed, wanted)
        shapes = (leaf.tensor.shape for leaf in self._leaves)
        return [found[n].reshape(shape) if n in found else None for n, shape in enumerate(shapes)]

    def _pull_back(
        self, given: Sequence[Tensor], seed: Tensor, wanted: Sequence[bool]
    ) -> dict[int, Tensor]:
        nests, indices = torch.is_grad_enabled(), [n for n, is_so in enumerate(wanted) if is_so]
        with torch.enable_grad():
            result = self._run(given)
        inputs, seed = [given[index] for index in indices], seed.reshape(result.shape)
        found = torch.autograd.grad(result, inputs, seed, create_graph=nests, allow_unused=True)
        return {n: part for n, part in zip(indices, found, strict=True) if part is not None}

    def _matrices(self) -> list[Tensor]:
        pairs = zip(self._leaves, self.tensors(), strict=True)
        return [x.reshape(self._rows, -1) if leaf.has_rows else x for leaf, x in pairs]

    def _tiles(self) -> Iterator[slice]:
        return (slice(start, start + self._size) for start in range(0, self._rows, self._size))

    def _cut(self, matrices: Sequence[Tensor], rows: slice) -> list[Tensor]:
        pairs = zip(self._leaves, matrices, strict=True)
        return [x[rows] if leaf.has_rows else x for leaf, x in pairs]

    def _run(self, given: Sequence[Tensor]) -> Tensor:
        known: dict[Formula | Leaf, Tensor] = dict(zip(self._leaves, given, strict=True))
        for call in self._calls:
            args, kwargs = substitute((call.args, call.kwargs), Formula | Leaf, known.__getitem__)
            with autocast_as(call.autocast):
                known[call] = call.function(*args, **kwargs)
            known = {k: x for k, x in known.items() if self._last.get(k) is not call}
        return known[self._calls[-1]]
