"""Where spans start, and how far each kind of axis is worth following.

| Axis | Starts at | Takes in |
|---|---|---|
| Rows | A product that widens them | The tensors that are about as wide |
| Rows | A cast between 16 and 32 bits | The tensors in 32 bits |
| Rows | A gradient that is the sum of several products | Those products |
| Rows | A grouped product | The experts' rows, from their gathering to their sum |
| Rows | An attention's mask | The tensors with a number for each query and key |
| Heads | Attention | All from the projections to the sum in the output's |
| Samples | The largest product | All but the smallest tensors |
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import fx

from autoremat.ir import axes, operators
from autoremat.ir.spec import Spec
from autoremat.ir.uses import is_sum
from autoremat.passes.variants.tile import layout, steps
from autoremat.passes.variants.tile.layout import Axis
from autoremat.passes.variants.tile.rules import Rule
from autoremat.passes.variants.tile.spans import Finder, Span
from autoremat.values.layers import pattern

aten = torch.ops.aten
PRODUCTS = aten.mm.default, aten.addmm.default
HEAVY = *PRODUCTS, aten.convolution.default
CASTS, MASKS, SAMPLES, SUMS = "casts", "masks", "samples", "sums"
EXPERTS, HEADS = "[experts]", "[heads]"
_ON_THE_WAY = aten.add.Tensor, aten.mul.Tensor, aten._to_copy.default
_MANY_TERMS = 2
"""A sum of no more products than this is written over one of them."""
_WIDENING = 1.5
"""A span's tensors are at least this many times as wide as its ends."""
_MOST_CASTS = 64
"""More calls in 32 bits than this are a residual stream."""
_SMALL = 32
"""Along heads and samples, a tensor with one part in so many of the usual bytes stays whole."""
_LEAST_SHARE = 0.1
"""Of the forward's bytes, that a span along samples has to take in."""
_MOST_MISSES = 2

Taken = set[fx.Node]
"""The calls that other spans have. Each search adds its own."""


def named(finder: Finder, names: Collection[str]) -> list[Span]:
    """The spans with these names. Where two would overlap, the earlier search wins."""
    taken, found = Taken(), list[Span]()
    widths = [int(_kind(name)) for name in names if is_after_a_product(name)]
    searches: tuple[tuple[Callable[[Finder, Taken], Iterable[Span]], bool], ...] = (
        (along_samples, SAMPLES in names),
        (along_queries, MASKS in names),
        (along_heads, any(name.endswith(HEADS) for name in names)),
        (along_experts, any(name.endswith(EXPERTS) for name in names)),
        (functools.partial(after_products, narrowest=min(widths, default=0)), bool(widths)),
        (around_sums, SUMS in names),
        (around_casts, CASTS in names),
    )
    for search in (search for search, is_wanted in searches if is_wanted):
        found += (span for span in search(finder, {*taken}) if span.name in names)
        taken.update(node for span in found for node in span.nodes)
    return found


def is_after_a_product(name: str) -> bool:
    return _kind(name).isdecimal()


def _kind(name: str) -> str:
    """What a span's name has in brackets at its end."""
    return name[:-1].rpartition("[")[2]


def after_products(finder: Finder, taken: Taken, narrowest: int = 0) -> Iterator[Span]:
    """The widest first."""
    uses, seen, others = finder.uses, set[fx.Node](), {*taken}
    widths = {
        node: (uses.spec(node).shape[1], uses.spec(node.args[-1]).shape[0])  # type: ignore[arg-type]
        for node in uses.calls(*PRODUCTS)
        if node in finder.live
    }
    for node in sorted(widths, key=widths.__getitem__, reverse=True):
        width, inner = widths[node]
        if node in seen or width < max(_WIDENING * inner, narrowest):
            continue
        least = max(width / 2, _WIDENING * inner)
        # Its gradient may be made from narrow tensors alone, as that of `gather` is.
        received: Any = getattr(uses.joint.derivatives.get(node), "received", None)
        roots = [uses.root(received), node] if received in uses.joint.values else [node]
        seeds = [(root, layout.rows_of(uses.spec(node))) for root in roots]
        rules = finder.flood(seeds, lambda spec, axis: spec.numel >= least * axis.count, others)  # noqa: B023
        seen.update(rules)
        # Where a product leads from one wide tensor to another, as in the residual stream, no
        # narrow tensor would be left to start from.
        read = (rule.parts[-1] for n, rule in rules.items() if n.target in PRODUCTS)
        if all(part.spec.numel < least * part.run.count for part in read):
            name = f"{pattern(uses.joint.origins[node].module)}[{width}]"
            span = finder.span(name, True, rules)
            ends = [end for end in (span.ends if span else ()) if not uses.in_forward(end)]
            more = {n: rule for end in ends for n, rule in _summands(finder, end, taken).items()}
            span = finder.span(name, True, more | rules) if more else span
            yield from _claimed(span, taken)


def along_experts(finder: Finder, taken: Taken) -> Iterator[Span]:
    uses, seen = finder.uses, set[fx.Node]()
    for node in uses.calls(aten._grouped_mm.default):
        spec = uses.spec(node)
        if node in seen or node not in finder.live or len(spec.shape) != 2:
            continue
        is_wide = _at_least(spec.nbytes // (_SMALL * spec.shape[0]))
        seen.update(rules := finder.flood([(node, layout.rows_of(spec))], is_wide, taken))
        name = pattern(uses.joint.origins[node].module) + EXPERTS
        yield from _claimed(finder.span(name, True, rules), taken)


def around_casts(finder: Finder, taken: Taken) -> Iterator[Span]:
    uses, seen = finder.uses, set[fx.Node]()
    for cast in (n for n in uses.nodes if n.target is aten._to_copy.default and n in finder.live):
        short, long = sorted((cast, *cast.all_input_nodes), key=lambda n: uses.spec(n).nbytes)
        root, size = uses.root(long), uses.spec(long).dtype.itemsize
        spec = uses.spec(root)
        is_cast = uses.spec(short).dtype.is_floating_point and uses.spec(short).nbytes < spec.nbytes
        if not is_cast or len(spec.shape) < 2 or root in seen or _is_a_weight(finder, short):
            continue

        def is_wide(each: Spec, axis: Axis, size: int = size, width: int = spec.shape[-1]) -> bool:
            return each.dtype.itemsize >= size and each.numel >= width * axis.count

        rules = finder.flood([(root, layout.rows_of(spec))], is_wide, taken)
        seen.update(rules)
        if len(rules) <= _MOST_CASTS:
            yield from _claimed(finder.span(CASTS, True, rules), taken)


def around_sums(finder: Finder, taken: Taken) -> Iterator[Span]:
    uses, seen = finder.uses, set[fx.Node]()
    for node in uses.joint.backward:
        if (
            node.target in PRODUCTS
            and node in finder.live
            and node not in taken
            and node not in seen
        ):
            seen.update(rules := _summands(finder, node, taken))
            if sum(each.target in PRODUCTS for each in rules) > _MANY_TERMS:
                yield from _claimed(finder.span(SUMS, True, rules), taken)


def _summands(finder: Finder, term: fx.Node, taken: Taken) -> dict[fx.Node, Rule]:
    """The calls by which `term` and other products go to one sum, and nowhere else."""
    uses, top, node = finder.uses, None, term
    if term.target not in PRODUCTS or _is_a_weight(finder, term):
        return {}
    rows, numel = layout.rows_of(uses.spec(term)), uses.spec(term).numel

    def only_reader(root: fx.Node) -> fx.Node | None:
        [reader, *more] = finder.readers(root) or [root]
        is_next = reader is not root and reader.target in _ON_THE_WAY and reader not in taken
        return reader if is_next and not more and uses.spec(reader).numel == numel else None

    while (reader := only_reader(node)) is not None:
        top, node = reader if is_sum(reader) else top, reader
    rules, todo = {}, [top] if top and not _is_a_weight(finder, top) else []
    while todo:
        node = todo.pop()
        is_own = node.target in (*PRODUCTS, *_ON_THE_WAY) and not uses.in_forward(node)
        if is_own and node not in taken and (rule := finder.making(node, rows)):
            rules[node] = rule
            roots: list[Any] = [part.ref.storage for part in rule.parts]
            todo += (r for r in roots if uses.spec(r).numel == numel and only_reader(r) is node)
    return rules


def along_queries(finder: Finder, taken: Taken) -> Iterator[Span]:
    """One for each mask that is larger than the queries, with all the layers that use it."""
    uses = finder.uses
    for node in _attentions(finder, taken):
        query, key = (uses.spec(operand) for operand in node.args[:2])  # type: ignore[arg-type]
        shape = query.shape[2], key.shape[2]
        masks = (
            x for x in node.all_input_nodes[1:] if uses.is_tensor(x) and x not in node.args[:3]
        )
        for mask in (uses.root(x) for x in masks if uses.spec(x).shape[-2:] == shape):
            if shape[1] > query.shape[1] * query.shape[3] and uses.spec(mask).shape:
                seed = mask, Axis(uses.spec(mask).shape[-1], shape[0])
                rules = finder.flood([seed], lambda s, axis, n=shape[1]: axis.stride >= n, taken)  # type: ignore[misc]
                span = finder.span(MASKS, True, rules)
                yield from _claimed(span if span and mask in span.wide else None, taken)


def _attentions(finder: Finder, taken: Taken) -> Iterator[fx.Node]:
    joint = finder.uses.joint
    for node in (n for n in joint.forward if n in finder.live and n in joint.computations):
        if operators.name(node.target) in axes.ATTENTION and node not in taken:  # type: ignore[arg-type]
            yield node


def along_heads(finder: Finder, taken: Taken) -> Iterator[Span]:
    uses, known = finder.uses, dict[str, tuple[int, bool]]()
    for node in _attentions(finder, taken):
        signature = uses.joint.computations[node].signature
        heads, shared = (uses.spec(x).shape[1] for x in node.args[:2])  # type: ignore[arg-type]
        most = math.gcd(heads, shared) if shared > 1 else heads
        # The model may have repeated each key, or cut all three from one projection.
        ways = [(n, wider) for n in range(most, 1, -1) if not most % n for wider in (True, False)]
        best = None
        for way in [known[signature]] if signature in known else ways:
            span = _around(finder, node, *way, taken)
            is_whole = span is not None and _reaches_projections(finder, span, node)
            if is_whole or (span is not None and best is None):
                best, known[signature] = span, way
            if is_whole:
                break
        yield from _claimed(best, taken)


def _around(
    finder: Finder, attention: fx.Node, count: int, widens: bool, taken: Taken
) -> Span | None:
    """With its heads in so many groups."""
    root = finder.results(attention)[0]
    spec = finder.uses.spec(root)
    seed = root, Axis(spec.stride[1] * spec.shape[1] // count, count)
    rules = finder.flood([seed], _at_least(spec.nbytes // (_SMALL * count)), taken, widens)
    name = pattern(finder.uses.joint.origins[attention].module) + HEADS
    span = finder.span(name, False, rules, widens)
    if span is None or root not in span.wide:
        return None
    kept = _below_their_total(finder, span, spec.numel // 4)
    return finder.span(name, False, rules, widens, kept) if kept else span


def _below_their_total(finder: Finder, span: Span, least: int) -> set[fx.Node]:
    """The gradients of queries, keys and values, if they take less than the sum that they go to."""
    sums = [
        rule
        for node, rule in span.ends.items()
        if node.target in PRODUCTS and rule.adds_up and not finder.uses.in_forward(node)
        if rule.results[0].spec.numel >= least
    ]
    roots: set[Any] = {part.ref.storage for rule in sums for part in rule.parts} & span.wide.keys()
    specs = (rule.results[0].spec for rule in sums)
    total = max((spec.numel * steps.total_type(spec.dtype).itemsize for spec in specs), default=0)
    return roots if sum(finder.uses.spec(root).nbytes for root in roots) < total else set()


def along_samples(finder: Finder, taken: Taken) -> list[Span]:
    """One for each encoder. A number that only looks like the batch's size leads nowhere."""
    uses, joint = finder.uses, finder.uses.joint
    if any(operators.is_shared(node.target) for node in joint.computations):
        return []  # FSDP has each layer's weights only for a while.
    if len({value.spec.device for value in joint.values.values() if value.spec.shape}) > 1:
        return []  # A loop's memory is counted on one device.
    used = (joint.values[node] for node in joint.inputs if uses.users[node])
    shapes = [value.spec.shape for value in used if value.resident is None]
    counts = collections.Counter(shape[0] for shape in shapes if shape[1:] and shape[0] > 1)
    found = ([*_along(finder, count, taken)] for count, _ in counts.most_common(_MOST_MISSES))
    return next(filter(None, found), [])


def _along(finder: Finder, count: int, taken: Taken) -> Iterator[Span]:
    uses, seen, misses = finder.uses, set[fx.Node](), 0
    roots = (node for node in uses.joint.forward if node in finder.makers and node in finder.live)
    made = {root: uses.spec(root) for root in roots if not _is_a_weight(finder, root)}
    heavy = sorted((root for root in made if root.target in HEAVY), key=lambda r: -made[r].nbytes)
    total = sum(spec.nbytes for spec in made.values())
    for root in heavy:
        if root in seen or made[root].shape[0] % count or misses == _MOST_MISSES:
            continue
        least = made[heavy[len(heavy) // 4]].nbytes // (_SMALL * count)
        seed = root, Axis(made[root].numel // count, count)
        rules = finder.flood([seed], _at_least(least), taken)
        seen.update(rules)
        span = finder.span(SAMPLES, False, rules)
        inside = made.keys() & span.wide.keys() if span else ()
        if sum(made[each].nbytes for each in inside) >= _LEAST_SHARE * total:
            yield from _claimed(span, taken)
        else:
            misses += 1


def _at_least(nbytes: int) -> Any:
    return lambda spec, axis: spec.nbytes >= nbytes * axis.count


def _claimed(span: Span | None, taken: Taken) -> Iterator[Span]:
    if span is not None and taken.isdisjoint(span.nodes):
        taken.update(span.nodes)
        yield span


def _is_a_weight(finder: Finder, node: fx.Node) -> bool:
    """Or a cast of one, or on its way to being the gradient of one."""
    uses = finder.uses
    while (root := uses.root(node)).target is aten._to_copy.default and root not in uses.returned:
        node = root.all_input_nodes[0]
    return uses.joint.values[root].resident is not None or root in uses.returned


def _has_heads(spec: Spec) -> bool:
    return spec.shape[1] > 1 and spec.stride[1] > 0


def _reaches_projections(finder: Finder, span: Span, attention: fx.Node) -> bool:
    """Whether neither its queries nor its keys are ever whole."""
    uses = finder.uses
    todo = [uses.root(x) for x in attention.args[:2] if _has_heads(uses.spec(x))]  # type: ignore[arg-type]
    seen = set(todo)
    while todo:
        if (root := todo.pop()) not in span.wide:
            return False
        if root.target not in PRODUCTS:
            sources: list[Any] = [part.ref.storage for part in span.wide[root][0].parts]
            largest = max(sources, key=lambda each: uses.spec(each).numel, default=root)
            todo += {largest} - seen
            seen.add(largest)
    return True
