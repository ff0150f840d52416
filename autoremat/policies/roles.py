"""Finds attention, MLPs and their linears by how data flows between operators, not by name."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from autoremat.policies.forward import Edges, Forward, Ops, nearest, union, walk
from autoremat.values.costed import CostedGraph
from autoremat.values.layers import lineage, parent

ADDS = frozenset({"add", "add_"})
_COPIES = frozenset({"clone", "_to_copy"})
_SCALINGS = frozenset({"mul", "mul_", "div", "div_"})
_ELEMENTWISE = ADDS | _COPIES | _SCALINGS
_ROOTS = frozenset({"rsqrt", "rsqrt_", "sqrt"})
_REDUCTIONS = frozenset({"mean", "var", "var_mean", "sum"})
_COLLECTIVES = ("all_reduce", "reduce_scatter", "wait_tensor")
_SOFTMAX_OF_SDPA = "_safe_softmax"
"""Only `scaled_dot_product_attention` uses it, when it has no fused kernel for a call."""


@dataclass(frozen=True)
class Attention:
    """The operators of one attention."""

    call: Ops
    """The fused operator, or the two products and what lies between them."""
    core: Ops
    """The call, with the copies and scalings that prepare its arguments."""
    is_one_call: bool
    """Whether the model makes one call for it, and does not spell it out."""


class Roles(Forward):
    """A forward pass with a method for each role that a policy can name. Such a method takes the
    operators of one layer, and returns those that have the role."""

    def __init__(self, graph: CostedGraph) -> None:
        super().__init__(graph)
        self.attentions = list(filter(None, map(self._attention_at, range(self.count))))
        self.linears = self.products - union(a.call for a in self.attentions)
        self._by_start = {min(attention.call): attention for attention in self.attentions}

    def attentions_in(self, layer: Ops) -> list[Attention]:
        return [self._by_start[op] for op in sorted(layer) if op in self._by_start]

    def projections(self, attention: Attention, layer: Collection[int]) -> tuple[Ops, Ops]:
        """The products of the q, k and v projections, and those of the output projection."""
        # A decoder's keys come from its encoder, but the walk has met their projection by then.
        call, before = attention.call, self._upstream(attention.call, layer)
        after = nearest(call, self.readers, self.linears, lambda op: self.names[op] not in ADDS)
        return self._chained(before, self.sources, layer), self._chained(after, self.readers, layer)

    def full(self, layer: Ops) -> Ops:
        return layer

    def core_attn(self, layer: Ops) -> Ops:
        return union(a.core for a in self.attentions_in(layer))

    def flash_attn(self, layer: Ops) -> Ops:
        return union(a.call for a in self.attentions_in(layer) if a.is_one_call)

    def full_attn(self, layer: Ops) -> Ops:
        ops: set[int] = set()
        for attention in self.attentions_in(layer):
            columns, rows = self.projections(attention, layer)
            ends = self._whole(rows) or attention.call
            ops |= attention.core | self._span(columns or attention.call, ends, layer)
        return frozenset(ops)

    def attention_column_ln(self, layer: Ops) -> Ops:
        return self._whole(self._attention_linears(layer)[0])

    def attention_row_ln(self, layer: Ops) -> Ops:
        return self._whole(self._attention_linears(layer)[1])

    def mlp_column_ln(self, layer: Ops) -> Ops:
        return self._whole(self._mlp_linears(layer)[0])

    def mlp_row_ln(self, layer: Ops) -> Ops:
        return self._whole(self._mlp_linears(layer)[1])

    def mlp(self, layer: Ops) -> Ops:
        """A dense MLP. A mixture of experts is not one."""
        if self._routers(layer):
            return frozenset()
        columns, rows = self._mlp_linears(layer)
        ops: set[int] = set()
        for row in rows:
            own = self._chained(self._upstream([row], layer) & columns, self.sources, layer)
            ops.update(self._span(own, [row], layer) if own else ())
        return self.between(rows, self._whole(rows)).union(ops)

    def moe(self, layer: Ops) -> Ops:
        if not (routers := self._routers(layer)):
            return frozenset()
        attention, rows = self.core_attn(layer), self._mlp_linears(layer)[1]
        # The largest module around the router that leaves out the attention.
        around = [self.inside[name] for name in lineage(self.modules[min(routers)])]
        own = [ops for ops in around if attention.isdisjoint(ops) and layer.issuperset(ops)]
        if own and rows.issubset(own[-1]):
            return frozenset(own[-1])
        return layer.intersection(range(min(routers), max(rows | routers) + 1))

    def moe_act(self, layer: Ops) -> Ops:
        if not self._routers(layer):
            return frozenset()
        columns, rows = self._mlp_linears(layer)
        return self.between(columns, rows) - self._whole(columns) - self._whole(rows)

    def layernorm(self, layer: Ops) -> Ops:
        """The norms around the attention and the MLP, and not those within them."""
        within = self.full_attn(layer) | self.mlp(layer) | self.moe(layer)
        return union(map(self._norm_at, layer - within)) & layer

    def _attention_at(self, op: int) -> Attention | None:
        name, module = self.names[op], self.modules[op]
        if "attention" in name or "attn" in name:
            return Attention(frozenset({op}), self._prepared(frozenset({op})), True)
        if "softmax" not in name or "log" in name:
            return None

        def is_near(other: int) -> bool:
            return self.modules[other] in (module, parent(module)) and self.is_floating(other)

        # The latest product above it, as a mask or a bias may have come from an earlier one.
        scores = max(nearest([op], self.sources, self.products, is_near), default=None)
        values = min(nearest([op], self.readers, self.products, is_near), default=None)
        if scores is None or values is None:
            return None
        # A router's softmax also lies between two products, but those read weights.
        if self.graph.inputs[scores] or self.graph.inputs[values]:
            return None
        if "bmm" not in self.names[scores] and self.modules[scores] != self.modules[values]:
            return None
        call = self.between([scores], [values])
        if any(self.names[other] == "topk" for other in call):
            return None
        return Attention(call, self._prepared(call), name == _SOFTMAX_OF_SDPA)

    def _prepared(self, call: Ops) -> Ops:
        core, module = set(call), self.modules[max(call)]

        def passes_on(op: int) -> bool:
            is_simple = self.names[op] in _COPIES | _SCALINGS and len(self.sources[op]) == 1
            return is_simple and self.modules[op] == module and not self.graph.inputs[op]

        for op in sorted(walk(call, self.sources, passes_on), reverse=True):
            if core.issuperset(self.readers[op]):
                core.add(op)
        return self.with_masks(core)

    def _attention_linears(self, layer: Ops) -> tuple[Ops, Ops]:
        pairs = [self.projections(attention, layer) for attention in self.attentions_in(layer)]
        return union(columns for columns, _ in pairs), union(rows for _, rows in pairs)

    def _mlp_linears(self, layer: Ops) -> tuple[Ops, Ops]:
        """A row linear reads what a column linear made, through a nonlinearity."""
        others = self.linears & layer - union(self._attention_linears(layer)) - self._routers(layer)
        columns, rows = set[int](), set[int]()
        for op in sorted(others):
            first = self._chained(frozenset({op}), self.sources, others)
            (rows if self._upstream(first, layer) & (columns - first) else columns).add(op)
        feeding = self._upstream(rows, layer) & columns
        return self._chained(feeding, self.sources, others), frozenset(rows)

    def _upstream(self, ops: Collection[int], layer: Collection[int]) -> Ops:
        """The nearest linears that `ops` read from."""
        return nearest(
            ops, self.sources, self.linears, lambda o: o in layer and self.is_floating(o)
        )

    def _routers(self, layer: Ops) -> Ops:
        choices = [op for op in layer if self.names[op] == "topk"]
        found = self._upstream(choices, layer) & layer - union(self._attention_linears(layer))
        return self._chained(found, self.sources, layer)

    def _chained(self, linears: Ops, edges: Edges, layer: Collection[int]) -> Ops:
        """With the linears joined straight to them, as the halves of a low-rank adapter are."""

        def is_link(op: int) -> bool:
            return op in layer and (op in self.linears or self.names[op] in _COPIES)

        reached = linears | walk(linears, edges, is_link)
        return frozenset(op for op in reached if op in self.linears and op in layer)

    def _whole(self, linears: Ops) -> Ops:
        """With what finishes them: a bias, an adapter's scale and sum, or an all-reduce."""
        reached, ends = set(linears), set(linears)
        for op in sorted(walk(linears, self.readers, lambda op: op <= max(linears) + 8)):
            name, sources = self.names[op], self.sources[op]
            is_sum, is_collective = name in ADDS, name.startswith(_COLLECTIVES)
            may_finish = is_sum or (len(sources) == 1 and (is_collective or name in _ELEMENTWISE))
            if may_finish and reached.issuperset(sources):
                reached.add(op)
                if is_collective or (is_sum and (len(sources) > 1 or self.graph.inputs[op])):
                    ends.add(op)
        return walk(ends, self.sources, reached.__contains__).union(ends)

    def _span(self, first: Collection[int], last: Collection[int], layer: Ops) -> Ops:
        """From `first` to `last`, with the casts and dropout in the linears' own modules."""
        ops = self.between(first, last)
        shared = set(lineage(self.modules[min(layer)])) & set(lineage(self.modules[max(layer)]))
        own = {name for op in ops for name in lineage(self.modules[op])} - shared

        def is_own(op: int) -> bool:
            is_light = self.names[op] in _COPIES or self._is_dropout(op)
            return op in layer and is_light and not own.isdisjoint(lineage(self.modules[op]))

        return self.with_masks(ops | walk(ops, self.sources, is_own))

    def _is_dropout(self, op: int) -> bool:
        draws = (self.names[s] for mask in self.sources[op] for s in self.sources[mask])
        name = self.names[op]
        return name == "native_dropout" or (name == "mul" and "bernoulli_" in draws)

    def _norm_at(self, op: int) -> Ops:
        if "layer_norm" in self.names[op] or "rms_norm" in self.names[op]:
            return frozenset({op})
        if self.names[op] not in _ROOTS:
            return frozenset()
        small = _REDUCTIONS | ADDS
        above = walk([op], self.sources, lambda o: op - o < 4 and self.names[o] in small)
        if not any(self.names[other] in _REDUCTIONS for other in above):
            return frozenset()
        if self.products.isdisjoint(ops := self.inside[self.modules[op]]):
            return frozenset(ops)
        # Written out among other code: from the statistics to the last scale or shift.
        squares = walk(above, self.sources, lambda other: self.names[other] == "pow")

        def scales(other: int) -> bool:
            is_alone = len(self.sources[other]) == 1 or op in self.sources[other]
            return is_alone and self.names[other] in _ELEMENTWISE

        return above | squares | walk([op], self.readers, scales) | {op}
