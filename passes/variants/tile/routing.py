"""Lets a mixture of experts weigh and add up its rows in the order that the experts have them.

A model sorts each token's copies by expert, and undoes the sort before it sums them, which needs
all the rows at once. But undoing a sort commutes with whatever treats each row alone, and the sum
over a token's rows is then a scatter. That holds in either pass, so neither is told apart.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import fx, ops

from autoremat.ir.edit import Editor, Rewrite
from autoremat.ir.spec import named_arguments
from autoremat.ir.uses import Uses, is_call, is_cast
from autoremat.passes.variants.tile import steps
from autoremat.passes.variants.tile.spans import is_zeros

aten = ops.aten
Formula = tuple[Any, ...]
"""A `_Term` and its arguments."""


class _Term(enum.Enum):
    SORTED = enum.auto()
    """The experts' rows."""
    OF_TOKENS = enum.auto()
    """A tensor with a row for each token."""
    OF_ROWS = enum.auto()
    """A tensor with a number for each of a token's rows."""
    PRODUCT = enum.auto()
    CAST = enum.auto()
    SUM_BY_TOKEN = enum.auto()
    SUM_BY_ROW = enum.auto()


class _Chunk(NamedTuple):
    """Some tokens of a `[tokens, experts of each, width]` tensor or of its sum."""

    formula: Formula
    """For all the tokens."""
    tokens: range
    count: int  # type: ignore[assignment]
    order: fx.Node | None = None
    """The sort's positions, if the formula has the experts' rows."""
    is_summed: bool = False


def find(uses: Uses) -> Iterator[Rewrite]:
    reader, writer = _Reader(uses), functools.cache(functools.partial(_Writer, uses))

    def rewrite(node: fx.Node, chunk: _Chunk, editor: Editor) -> None:
        made, shape = writer(editor, chunk.order, chunk.count).made, uses.spec(node).shape
        if not editor.is_replaced(node):
            editor.instead(node, lambda: editor.call(aten.view.default, made(chunk.formula), shape))

    for node in uses.nodes if reader.unsorted else ():
        chunk = reader.summed(node) or reader.sorted_again(node)
        if chunk is not None and chunk.tokens == range(chunk.count):
            yield functools.partial(rewrite, node, chunk)


class _Reader:
    """Finds the formulas in a graph."""

    def __init__(self, uses: Uses) -> None:
        self._uses, self._made = uses, functools.cache(self._made_by)
        self._orders: set[fx.Node] = set()
        self._inverses: dict[fx.Node, fx.Node] = {}
        """For the positions that undo a sort, those of the sort."""
        self.unsorted: dict[fx.Node, tuple[fx.Node, fx.Node]] = {}
        """For a tensor with rows in the tokens' order, the sorted rows and their positions."""
        for node in filter(uses.joint.computations.__contains__, uses.joint.forward):
            self._note(node, node.args)

    def summed(self, node: fx.Node) -> _Chunk | None:
        chunk = self._made(node) if is_call(node, aten.cat.default, aten.sum.dim_IntList) else None
        return chunk if chunk and chunk.is_summed else None

    def sorted_again(self, node: fx.Node) -> _Chunk | None:
        uses, args = self._uses, list[Any](node.args)
        if is_call(node, aten.index_select.default) and args[1] == 0 and args[2] in self._orders:
            rows, order = args[0], args[2]
        elif is_call(node, aten.index_put.default) and is_zeros(uses, args[0]):
            rows, order = args[2], self._inverses.get(args[1][0]) if len(args[1]) == 1 else None
        else:
            return None
        spec, root = uses.spec(rows), uses.spec(uses.root(rows))
        chunk = order and self._whole(rows)
        if not chunk or chunk.is_summed or chunk.order not in (None, order):
            return None
        is_alike = uses.spec(node) == spec and spec.shape[1:] == root.shape[2:]
        return chunk._replace(order=order) if is_alike else None

    def _note(self, node: fx.Node, args: Any) -> None:
        uses, computation = self._uses, self._uses.joint.computations[node]
        is_fresh = is_call(args and args[0], aten.empty_like.default)
        is_filled = is_fresh and uses.writers[args[0]] == [node]
        if is_call(node, aten.sort.default, aten.sort.stable):
            positions = computation.results[-1]
            if len(uses.spec(positions).shape) == 1 and not uses.writers[positions]:
                given = named_arguments(node.target, args, node.kwargs)  # type: ignore[arg-type]
                undoes = args[0] in self._orders and not given.get("descending")
                self._inverses |= {positions: args[0]} if undoes else {}
                self._orders.add(positions)
        elif is_call(node, aten.index_put_.default) and is_filled and not any(args[3:]):
            counts = is_call(args[2], aten.arange.default) and not uses.writers[args[2]]
            is_alike = uses.kind(args[0]) == uses.kind(args[2])
            if counts and is_alike and args[1][0] in self._orders:
                self._inverses[args[0]] = args[1][0]
        elif is_call(node, aten.index_copy_.default) and is_filled and args[1] == 0:
            self._note_unsorted(args[0], args[3], args[2], node)
        elif is_call(node, aten.index.Tensor) and (order := self._inverses.get(args[1][0])):
            is_steady = not uses.writers[node] and uses.is_steady(args[1][0], node)
            self._note_unsorted(
                node, args[0], order if is_steady and not args[1][1:] else None, node
            )

    def _note_unsorted(self, root: fx.Node, rows: fx.Node, order: Any, since: fx.Node) -> None:
        uses, spec = self._uses, self._uses.spec(root)
        is_plain = spec == uses.spec(rows) == spec.contiguous() and uses.is_steady(rows, since)
        if is_plain and order in self._orders and spec.shape[:-1] == uses.spec(order).shape:
            self.unsorted[root] = rows, order

    def _made_by(self, root: fx.Node) -> _Chunk | None:
        uses, args = self._uses, list[Any](root.args)
        kinds = aten.mul.Tensor, aten.clone.default, aten.sum.dim_IntList, aten.cat.default
        if not (is_call(root, *kinds) or is_cast(uses, root)) or uses.writers[root]:
            return None
        spec, is_cat = uses.spec(root), is_call(root, aten.cat.default)
        operands = args[0] if is_cat else args[: 1 + is_call(root, aten.mul.Tensor)]
        if not spec.is_contiguous or not all(map(uses.is_tensor, operands)):
            return None
        chunks = []
        for operand in operands:
            if not uses.is_steady(operand, root) or (chunk := self._operand(operand)) is None:
                return None
            chunks.append(chunk)
        first, last = chunks[0], chunks[-1]
        if is_cat:
            is_by_tokens = not any(args[1:]) and {uses.spec(x).dtype for x in operands} == {
                spec.dtype
            }
            return _joined(chunks) if is_by_tokens else None
        if is_cast(uses, root):
            return first._replace(formula=(_Term.CAST, first.formula, spec.dtype))
        if first.is_summed or last.is_summed or first[1:3] != last[1:3]:
            return None
        if is_call(root, aten.sum.dim_IntList):
            dims = [dim % 3 for dim in args[1] or ()]
            if first.order is None or dims not in ([1], [2]) or not spec.dtype.is_floating_point:
                return None
            if first.count * uses.spec(operands[0]).shape[1] != uses.spec(first.order).numel:
                return None  # A token's only row has been broadcast.
            term = _Term.SUM_BY_TOKEN if dims == [1] else _Term.SUM_BY_ROW
            return first._replace(
                formula=(term, (_Term.CAST, first.formula, spec.dtype)), is_summed=True
            )
        if len(chunks) == 1:
            return first
        order, formula = first.order or last.order, (_Term.PRODUCT, first.formula, last.formula)
        return first._replace(formula=formula, order=order) if last.order in (None, order) else None

    def _whole(self, node: fx.Node) -> _Chunk | None:
        """Of a view that has all of its storage, in order."""
        spec, root = self._uses.spec(node), self._uses.root(node)
        is_all = spec.is_contiguous and spec.nbytes == self._uses.spec(root).nbytes
        return self._made(root) if is_all and spec.dtype == self._uses.spec(root).dtype else None

    def _operand(self, node: fx.Node) -> _Chunk | None:
        spec, root = self._uses.spec(node), self._uses.root(node)
        if not (spec.numel and spec.shape) or spec.conj or spec.neg:
            return None
        is_same = spec.shape == self._uses.spec(root).shape
        chunk = self._whole(node)
        if chunk and len(chunk.tokens) == spec.shape[0] and (chunk.is_summed or is_same):
            return chunk
        if len(spec.shape) != 3 or spec.dtype != self._uses.spec(root).dtype:
            return None
        tokens, each, width = spec.shape
        if root in self.unsorted:
            rows, order = self.unsorted[root]
            chunk = self._leaf(_Term.SORTED, root, spec.offset, tokens, each * width)
            is_plain = spec.is_contiguous and width == self._uses.spec(rows).shape[1]
            return (
                chunk._replace(formula=(_Term.SORTED, rows), order=order)
                if chunk and is_plain
                else None
            )
        one = spec._replace(shape=(tokens, 1, width))
        if (each == 1 or not spec.stride[1]) and one.is_contiguous:
            return self._leaf(_Term.OF_TOKENS, root, spec.offset, tokens, width)
        is_numbers = width == 1 and spec.is_contiguous
        return self._leaf(_Term.OF_ROWS, root, spec.offset, tokens, each) if is_numbers else None

    def _leaf(self, term: _Term, root: fx.Node, at: int, tokens: int, each: int) -> _Chunk | None:
        """So many tokens from the element `at` of a storage that has `each` for a token."""
        uses, spec = self._uses, self._uses.spec(root)
        if not spec.is_contiguous or at % each or spec.numel % each:
            return None
        if is_cast(uses, root) and not uses.writers[root]:
            [source] = root.all_input_nodes
            given, whole = uses.spec(source), uses.root(source)
            is_plain = given.is_contiguous and given.dtype == uses.spec(whole).dtype
            if is_plain and uses.is_steady(source, root):
                chunk = self._leaf(term, whole, given.offset + at, tokens, each)
                return chunk and chunk._replace(formula=(_Term.CAST, chunk.formula, spec.dtype))
        return _Chunk((term, root), range(at // each, at // each + tokens), spec.numel // each)


def _joined(chunks: Sequence[_Chunk]) -> _Chunk | None:
    """If each has the tokens that follow the last one's, by the same formula."""
    joined = chunks[0]
    for chunk in chunks[1:]:
        is_next = chunk.tokens.start == joined.tokens.stop
        if not is_next or chunk._replace(tokens=joined.tokens) != joined:
            return None
        joined = joined._replace(tokens=range(joined.tokens.start, chunk.tokens.stop))
    return joined


class _Writer:
    """Makes the formulas of one sort, with a row for each of the experts' own."""

    def __init__(self, uses: Uses, editor: Editor, order: fx.Node, tokens: int) -> None:
        self._editor, self._order, self._tokens = editor, order, tokens
        self._rows, self.made = uses.spec(order).numel, functools.cache(self._make)

    @functools.cached_property
    def _owners(self) -> fx.Node:
        """Each row's token."""
        each = self._rows // self._tokens
        return self._editor.call(aten.floor_divide.default, self._order, each)  # type: ignore[no-any-return]

    def _make(self, formula: Formula) -> Any:
        (term, first, *rest), call = formula, self._editor.call
        if term is _Term.SORTED:
            return first
        if term in (_Term.OF_TOKENS, _Term.OF_ROWS):
            is_rows = term is _Term.OF_ROWS
            source = call(aten.view.default, first, [self._rows if is_rows else self._tokens, -1])
            return call(
                aten.index_select.default, source, 0, self._order if is_rows else self._owners
            )
        if term is _Term.PRODUCT:
            return call(aten.mul.Tensor, self.made(first), self.made(*rest))
        if term is _Term.CAST:
            spec = self._editor.spec(made := self.made(first))
            return self._editor.like(made, spec._replace(dtype=rest[0]))
        spec = self._editor.spec(rows := self.made(first))
        if term is _Term.SUM_BY_ROW:
            sums = call(aten.sum.dim_IntList, rows, [1])
            return call(aten.index_copy.default, sums, 0, self._order, sums)
        whole, dtype = spec.contiguous((self._tokens, spec.shape[1])), steps.total_type(spec.dtype)
        rows = self._editor.like(rows, spec._replace(dtype=dtype))
        zeros = call(aten.full.default, whole.shape, 0, dtype=dtype, device=spec.device)
        total = call(aten.index_put.default, zeros, [self._owners], rows, True)
        return self._editor.like(total, whole)
