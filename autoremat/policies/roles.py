"""Finds attention, MLPs and their linears by how data flows between operators, not by name."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from autoremat.policies.forward import Edges, Forward, Ops, lineage, nearest, walk

_COPIES = frozenset({"clone", "_to_copy"})
_ADDS = frozenset({"add", "add_"})
_SCALINGS = frozenset({"mul", "mul_", "div", "div_"})
_ROOTS = frozenset({"rsqrt", "rsqrt_", "sqrt"})
_REDUCTIONS = frozenset({"mean", "var", "var_mean", "sum"})
_SOFTMAX_OF_SDPA = "_safe_softmax"
"""Only `scaled_dot_product_attention` uses it, when it has no fused kernel for a call."""


@dataclass(frozen=True)
class Attention:
    call: Ops
    """The fused operator, or the two products and what lies between them."""
    core: Ops
    """The call, with the copies and scalings that prepare its arguments."""
    is_one_call: bool
    """Whether the model makes one call for it, and does not spell it out."""


class Roles:
    """Each method takes the operators of one layer, and returns those that have the role."""

    def __init__(self, forward: Forward) -> None:
        self._forward = forward

    @cached_property
    def attentions(self) -> list[Attention]:
        found = (self._attention_at(op) for op in range(self._forward.count))
        return [attention for attention in found if attention is not None]

    @cached_property
    def linears(self) -> Ops:
        return self._forward.products.difference(*(a.call for a in self.attentions))

    def attentions_in(self, layer: Ops) -> list[Attention]:
        return [self._by_start[op] for op in sorted(layer) if op in self._by_start]

    def projections(self, attention: Attention, layer: Collection[int]) -> tuple[Ops, Ops]:
        """The products of the q, k and v projections, and those of the output projection."""
        forward, call = self._forward, attention.call
        # A decoder's keys come from its encoder, but the walk has met their projection by then.
        before = nearest(
            call, forward.sources, self.linears, lambda op: op in layer and forward.is_floating(op)
        )
        after = nearest(
            call, forward.readers, self.linears, lambda op: forward.names[op] not in _ADDS
        )
        return (
            self._chained(before, forward.sources, layer),
            self._chained(after, forward.readers, layer),
        )

    def core_attn(self, layer: Ops) -> Ops:
        return frozenset().union(*(a.core for a in self.attentions_in(layer)))

    def flash_attn(self, layer: Ops) -> Ops:
        return frozenset().union(*(a.call for a in self.attentions_in(layer) if a.is_one_call))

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
        if self.moe(layer):
            return frozenset()
        columns, rows = self._mlp_linears(layer)
        ops: set[int] = set()
        for row in rows:
            own = self._upstream([row], columns, layer)
            own = self._chained(own, self._forward.sources, layer)
            ops.update(self._span(own, [row], layer) if own else ())
        return self._forward.between(rows, self._whole(rows)).union(ops)

    def moe(self, layer: Ops) -> Ops:
        forward = self._forward
        routers = self._routers(layer)
        if not routers:
            return frozenset()
        attention = self.core_attn(layer)
        # The largest module around the router that leaves out the attention.
        around = [forward.inside[name] for name in lineage(forward.modules[min(routers)])]
        own = [ops for ops in around if attention.isdisjoint(ops) and layer.issuperset(ops)]
        rows = self._mlp_linears(layer)[1]
        if own and rows.issubset(own[-1]):
            return frozenset(own[-1])
        return frozenset(op for op in layer if min(routers) <= op <= max(rows | routers))

    def moe_act(self, layer: Ops) -> Ops:
        if not self._routers(layer):
            return frozenset()
        columns, rows = self._mlp_linears(layer)
        return self._forward.between(columns, rows) - self._whole(columns) - self._whole(rows)

    def layernorm(self, layer: Ops) -> Ops:
        """The norms around the attention and the MLP, and not those within them."""
        within = self.full_attn(layer) | self.mlp(layer) | self.moe(layer)
        return frozenset().union(*(self._norm_at(op) for op in layer - within)) & layer

    @cached_property
    def _by_start(self) -> dict[int, Attention]:
        return {min(attention.call): attention for attention in self.attentions}

    def _attention_at(self, op: int) -> Attention | None:
        forward = self._forward
        name = forward.names[op]
        if "attention" in name or "attn" in name:
            return Attention(frozenset({op}), self._prepared(frozenset({op})), True)
        if "softmax" not in name or "log" in name:
            return None
        module = forward.modules[op]
        home = {module, module.rpartition(".")[0]}

        def is_near(other: int) -> bool:
            return forward.modules[other] in home and forward.is_floating(other)

        # The latest product above it, as a mask or a bias may have come from an earlier one.
        scores = max(nearest([op], forward.sources, forward.products, is_near), default=None)
        values = min(nearest([op], forward.readers, forward.products, is_near), default=None)
        if scores is None or values is None:
            return None
        # A router's softmax also lies between two products, but those read weights.
        if forward.graph.inputs[scores] or forward.graph.inputs[values]:
            return None
        if (
            "bmm" not in forward.names[scores]
            and forward.modules[scores] != forward.modules[values]
        ):
            return None
        call = forward.between([scores], [values])
        if any(forward.names[other] == "topk" for other in call):
            return None
        return Attention(call, self._prepared(call), name == _SOFTMAX_OF_SDPA)

    def _prepared(self, call: Ops) -> Ops:
        forward, core = self._forward, set(call)
        module = forward.modules[max(call)]
        for op in sorted(walk(call, forward.sources, lambda op: self._passes_on(op, module)))[::-1]:
            if core.issuperset(forward.readers[op]):
                core.add(op)
        return forward.with_masks(core)

    def _passes_on(self, op: int, module: str) -> bool:
        forward = self._forward
        is_simple = forward.names[op] in _COPIES | _SCALINGS and len(forward.sources[op]) == 1
        return is_simple and forward.modules[op] == module and not forward.graph.inputs[op]

    def _attention_linears(self, layer: Ops) -> tuple[Ops, Ops]:
        pairs = [self.projections(attention, layer) for attention in self.attentions_in(layer)]
        empty = frozenset[int]()
        return empty.union(*(pair[0] for pair in pairs)), empty.union(*(pair[1] for pair in pairs))

    def _mlp_linears(self, layer: Ops) -> tuple[Ops, Ops]:
        """A row linear reads what a column linear made, through a nonlinearity."""
        forward = self._forward
        others = (self.linears & layer).difference(*self._attention_linears(layer))
        others -= self._routers(layer)
        columns: set[int] = set()
        rows: set[int] = set()
        for op in sorted(others):
            first = self._chained(frozenset({op}), forward.sources, others)
            (rows if self._upstream(first, columns - first, layer) else columns).add(op)
        return self._chained(self._upstream(rows, columns, layer), forward.sources, others), (
            frozenset(rows)
        )

    def _upstream(self, ops: Collection[int], among: Collection[int], layer: Ops) -> Ops:
        forward = self._forward
        found = nearest(
            ops, forward.sources, self.linears, lambda op: op in layer and forward.is_floating(op)
        )
        return found.intersection(among)

    def _routers(self, layer: Ops) -> Ops:
        forward = self._forward
        choices = [op for op in layer if forward.names[op] == "topk"]
        found = self._upstream(choices, layer, layer).difference(*self._attention_linears(layer))
        return self._chained(found, forward.sources, layer)

    def _chained(self, linears: Ops, edges: Edges, layer: Collection[int]) -> Ops:
        """With the linears joined straight to them, as the halves of a low-rank adapter are."""
        names = self._forward.names
        reached = walk(
            linears, edges, lambda op: op in layer and (op in self.linears or names[op] in _COPIES)
        )
        return frozenset(op for op in linears | reached if op in self.linears and op in layer)

    def _whole(self, linears: Ops) -> Ops:
        """With what finishes them: a bias, an adapter's scale and sum, or an all-reduce."""
        forward = self._forward

        def may_finish(op: int) -> bool:
            return forward.names[op] in _ADDS | _SCALINGS | _COPIES or self._is_collective(op)

        reached, ends = set(linears), set(linears)
        for op in sorted(walk(linears, forward.readers, lambda op: op <= max(linears) + 8)):
            sources, is_sum = forward.sources[op], forward.names[op] in _ADDS
            if may_finish(op) and reached.issuperset(sources) and (is_sum or len(sources) == 1):
                reached.add(op)
                joins = is_sum and (len(sources) > 1 or bool(forward.graph.inputs[op]))
                ends.update([op] if joins or self._is_collective(op) else [])
        return walk(ends, forward.sources, reached.__contains__).union(ends)

    def _is_collective(self, op: int) -> bool:
        return self._forward.names[op].startswith(("all_reduce", "reduce_scatter", "wait_tensor"))

    def _span(self, first: Collection[int], last: Collection[int], layer: Ops) -> Ops:
        """From `first` to `last`, with the casts and dropout in the linears' own modules."""
        forward = self._forward
        ops = forward.between(first, last)
        outer = forward.modules[min(layer)], forward.modules[max(layer)]
        shared = set(lineage(outer[0])) & set(lineage(outer[1]))
        own = {name for op in ops for name in lineage(forward.modules[op])} - shared

        def is_own(op: int) -> bool:
            is_light = forward.names[op] in _COPIES or self._is_dropout(op)
            return op in layer and is_light and not own.isdisjoint(lineage(forward.modules[op]))

        return forward.with_masks(ops | walk(ops, forward.sources, is_own))

    def _is_dropout(self, op: int) -> bool:
        forward = self._forward
        names = forward.names
        masks = (s for mask in forward.sources[op] for s in forward.sources[mask])
        is_masked = names[op] == "mul" and any(names[mask] == "bernoulli_" for mask in masks)
        return is_masked or names[op] == "native_dropout"

    def _norm_at(self, op: int) -> Ops:
        forward = self._forward
        name = forward.names[op]
        if "layer_norm" in name or "rms_norm" in name:
            return frozenset({op})
        if name not in _ROOTS:
            return frozenset()
        small = _REDUCTIONS | _ADDS
        above = walk([op], forward.sources, lambda o: op - o < 4 and forward.names[o] in small)
        if not any(forward.names[other] in _REDUCTIONS for other in above):
            return frozenset()
        ops = forward.inside[forward.modules[op]]
        if forward.products.isdisjoint(ops):
            return frozenset(ops)
        # Written out among other code: from the statistics to the last scale or shift.
        squares = walk(above, forward.sources, lambda o: forward.names[o] == "pow")

        def scales(other: int) -> bool:
            is_alone = len(forward.sources[other]) == 1 or op in forward.sources[other]
            return is_alone and forward.names[other] in _SCALINGS | _ADDS | _COPIES

        return above | squares | walk([op], forward.readers, scales) | {op}
