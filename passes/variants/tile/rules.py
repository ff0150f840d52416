"""What operators do to rows. A call that has no rule here ends a span.

A rule restates a call for one tile, in which each tensor that has rows is a matrix. It holds only
if each row of the results depends on the same row of those matrices, or if the results are sums
over the rows.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import torch

from autoremat import compat
from autoremat.compat import OpOverload
from autoremat.ir import operators
from autoremat.ir.spec import Spec, leaves, substitute
from autoremat.passes.variants.tile import rows, steps
from autoremat.passes.variants.tile.rows import Selection

aten = torch.ops.aten

_UNTAGGED_POINTWISE = frozenset(
    (
        *("_to_copy", "elu_backward", "gelu", "gelu_backward", "hardsigmoid_backward"),
        *("hardswish", "hardswish_backward", "hardtanh_backward", "leaky_relu_backward"),
        *("masked_fill", "mish_backward", "silu", "silu_backward", "softplus_backward"),
    )
)
_ALONG_A_ROW = frozenset(
    (
        *("_log_softmax", "_log_softmax_backward_data", "_safe_softmax", "_softmax"),
        *("_softmax_backward_data", "all", "amax", "amin", "any", "argmax", "argmin", "cat"),
        *("cumsum", "gather", "linalg_vector_norm", "logsumexp", "max", "mean", "min"),
        *("scatter", "scatter_add", "sum", "topk", "var"),
    )
)
"""They treat each row alone when their `dim` is the last one."""
_FILLS = {"new_ones": 1, "new_zeros": 0, "ones": 1, "ones_like": 1, "zeros": 0, "zeros_like": 0}
_NO_REDUCTION, _MEAN, _SUM = 0, 1, 2


@dataclass(frozen=True)
class Ref:
    """A tensor argument. One that is left in a rule's arguments goes to every tile whole."""

    tensor: Hashable
    storage: Hashable
    spec: Spec | None
    """None for a size that is only known when the step runs."""


@dataclass(frozen=True)
class Piece:
    """A tensor argument of which a tile gets its own rows."""

    ref: Ref
    spec: Spec
    """With its rows in the leading dimensions, after `form` and broadcasting."""
    form: Literal["plain", "turned", "column"] = "plain"


class Context(enum.Enum):
    """Arguments that the loop supplies."""

    ROWS = enum.auto()
    PLACE = enum.auto()
    POSITIONS = enum.auto()
    """Where in the tile the rows of `Rule.embeds` are."""
    IS_HOST = enum.auto()


@dataclass(frozen=True, eq=False)
class Rule:
    rows: int
    results: tuple[Spec, ...]
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    adds_up: bool = False
    """Whether `function` adds to running totals, which it takes first, in the results' place."""
    is_ratio: bool = False
    """Whether the first total is divided by the second in the end."""
    embeds: Selection | None = None
    """If its pieces have only these of its rows."""

    @cached_property
    def pieces(self) -> list[Piece]:
        return list(leaves((self.args, self.kwargs), Piece))

    @cached_property
    def wholes(self) -> list[Ref]:
        return list(leaves((self.args, self.kwargs), Ref))

    @property
    def width(self) -> int:
        return self.results[0].numel // self.rows


def readings(
    op: Any, args: Sequence[Any], kwargs: dict[str, Any], results: Sequence[Spec]
) -> list[Rule]:
    """The ways in which a call is row-wise. Its tensor arguments are given as `Ref`s."""
    if not isinstance(op, OpOverload) or op.namespace != "aten" or not results:
        return []
    if compat.schema(op).is_mutable or operators.has_tag(op, torch.Tag.nondeterministic_seeded):
        return []
    specs = [ref.spec for ref in leaves((args, kwargs), Ref) if ref.spec is not None]
    if not all(map(rows.is_plain, results)) or not all(spec.numel for spec in specs):
        return []
    if any(s.device != results[0].device or s.dtype.is_complex for s in (*specs, *results)):
        return []
    call = _Call(op, tuple(args), dict(kwargs), tuple(results))
    name = operators.name(op)
    if name in _SPECIAL:
        return list(_SPECIAL[name](call))
    if name in _FILLS:
        return list(_fill(call))
    if name in _ALONG_A_ROW:
        return [*_along_a_row(call), *_over_rows(call)]
    is_pointwise = name in _UNTAGGED_POINTWISE or operators.has_tag(op, torch.Tag.pointwise)
    return list(_pointwise(call)) if is_pointwise else []


@dataclass(frozen=True)
class _Call:
    op: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[Spec, ...]

    def given(self) -> dict[str, Any]:
        """Every argument, by name."""
        arguments = compat.schema(self.op).arguments
        named = dict(zip((a.name for a in arguments), self.args, strict=False)) | self.kwargs
        return {a.name: named.get(a.name, a.default_value) for a in arguments}

    def tensors(self) -> list[Ref]:
        return [ref for ref in leaves((self.args, self.kwargs), Ref) if ref.spec is not None]


def _spec(ref: Ref) -> Spec:
    assert ref.spec is not None
    return ref.spec


def _plain(ref: Ref) -> Piece:
    return Piece(ref, _spec(ref))


def _turned(ref: Ref) -> Piece:
    spec = _spec(ref)
    return Piece(ref, spec._replace(shape=spec.shape[::-1], stride=spec.stride[::-1]), "turned")


def _column(ref: Ref) -> Piece:
    spec = _spec(ref)
    return Piece(ref, spec._replace(shape=(*spec.shape, 1), stride=(*spec.stride, 1)), "column")


def _broadcast(piece: Piece, leading: tuple[int, ...]) -> Piece:
    spec = piece.spec
    missing = len(leading) + 1 - len(spec.shape)
    steps = [0 if n == 1 else step for n, step in zip(spec.shape, spec.stride, strict=True)]
    spec = spec._replace(shape=(*leading, spec.shape[-1]), stride=(*[0] * missing, *steps))
    return Piece(piece.ref, spec, piece.form)


def _pointwise(call: _Call) -> Iterator[Rule]:
    shape, shapes = call.results[0].shape, [_spec(ref).shape for ref in call.tensors()]
    if len(call.results) > 1 or not shape or shape != tuple(torch.broadcast_shapes(*shapes)):
        return
    # Neither says anything of a tile, and the device is the same as the operand's.
    kwargs = {k: v for k, v in call.kwargs.items() if k not in ("device", "memory_format")}
    if kwargs.pop("pin_memory", None):
        return
    # A result with one number for each row has no last dimension of its own.
    for read, leading in ((_plain, shape[:-1]), (_column, shape)):

        def argument(ref: Ref, read: Any = read, leading: tuple[int, ...] = leading) -> Any:
            # A scalar must stay one, since that decides the result's type.
            has_no_rows = ref.spec is None or len(ref.spec.shape) <= (read is _plain)
            return ref if has_no_rows else _broadcast(read(ref), leading)

        args, named = substitute((call.args, kwargs), Ref, argument)
        yield Rule(math.prod(leading), call.results, call.op, args, named)


def _dims(dim: Any, rank: int) -> set[int] | None:
    """None if they are not plain numbers. No dimension at all means every one."""
    dims = list(dim) if isinstance(dim, list | tuple) else [] if dim is None else [dim]
    if not rank or not all(type(d) is int for d in dims):
        return None
    return {d % rank for d in dims} or set(range(rank))


def _along_a_row(call: _Call) -> Iterator[Rule]:
    given, shapes = call.given(), [_spec(ref).shape for ref in call.tensors()]
    rank, leading = len(shapes[0]), shapes[0][:-1]
    if rank < 2 or any(shape[:-1] != leading for shape in shapes):
        return
    if "dim" not in given or _dims(given["dim"], rank) != {rank - 1}:
        return
    given["dim"] = [-1] if isinstance(given["dim"], list | tuple) else -1
    names = list(given)[: len(call.args)]
    named = {name: given[name] for name in (*call.kwargs, "dim") if name not in names}
    args, kwargs = substitute(
        (tuple(given[name] for name in names), named),
        Ref,
        lambda ref: ref if ref.spec is None else _plain(ref),
    )
    yield Rule(math.prod(leading), call.results, call.op, args, kwargs)


def _over_rows(call: _Call) -> Iterator[Rule]:
    name, given = operators.name(call.op), call.given()
    if name not in ("sum", "mean") or given["dtype"] not in (None, _spec(given["self"]).dtype):
        return
    spec = _spec(given["self"])
    rank, dims = len(spec.shape), _dims(given.get("dim"), len(spec.shape))
    if rank > 1 and dims is not None and dims >= set(range(rank - 1)):
        share = call.results[0].numel / spec.numel if name == "mean" else 1
        args = _plain(given["self"]), len(dims) == rank, share
        yield Rule(rows.count(spec.shape), call.results, steps.add_rows, args, adds_up=True)


def _product(call: _Call) -> Iterator[Rule]:
    if len(call.args) != len(call.tensors()) or "out_dtype" in call.kwargs:
        return
    *bias, left, right = call.args
    count, inner = _spec(left).shape
    bias = [_broadcast(_plain(ref), (count,)) if _spec(ref).shape[1:] else ref for ref in bias]
    yield Rule(count, call.results, call.op, (*bias, _plain(left), right), call.kwargs)
    if not bias and call.results[0].dtype.is_floating_point:
        args = _turned(left), _plain(right), Context.IS_HOST
        yield Rule(inner, call.results, steps.add_product, args, adds_up=True)


def _fill(call: _Call) -> Iterator[Rule]:
    [result] = call.results
    if len(result.shape) > 1:
        value = _FILLS[operators.name(call.op)]
        args = Context.ROWS, result.shape[-1], value, result.dtype, Context.PLACE
        yield Rule(rows.count(result.shape), call.results, steps.filled, args)


def _unslice(call: _Call) -> Iterator[Rule]:
    """The backward of a slice or a selection puts its gradient among zeros."""
    given, [result] = call.given(), call.results
    ref, dim, start = given["grad_output"], given["dim"], given.get("start", given.get("index"))
    step, rank = given.get("step", 1), len(result.shape)
    if rank < 2 or not (type(dim) is int and type(start) is int and type(step) is int):
        return
    dim, spec, count = dim % rank, _spec(ref), rows.count(result.shape)
    start = max(start + result.shape[dim], 0) if start < 0 else start
    is_select = "index" in given
    shape = [*spec.shape[:dim], 1, *spec.shape[dim:]] if is_select else list(spec.shape)
    others = [[size for d, size in enumerate(s) if d != dim] for s in (shape, result.shape)]
    if others[0] != others[1]:
        return
    if dim == rank - 1:
        piece = _column(ref) if is_select else _plain(ref)
        yield Rule(count, call.results, steps.among_columns, (piece, result.shape[-1], start, step))
        return
    whole = rows.contiguous(result)
    stride = tuple(each * step if d == dim else each for d, each in enumerate(whole.stride))
    part = whole._replace(shape=tuple(shape), stride=stride, offset=start * whole.stride[dim])
    if (cut := rows.cut(part, whole, count)) is not None:
        args = _plain(ref), Context.ROWS, Context.POSITIONS
        yield Rule(count, call.results, steps.among_rows, args, embeds=cut.selection)


def _nll_loss(call: _Call) -> Iterator[Rule]:
    scores, labels, weight, reduction, ignored = call.args
    shape = _spec(scores).shape
    if len(shape) != 2 or _spec(labels).shape != shape[:1] or len(call.results) != 2:
        return
    args = _plain(scores), _column(labels), weight, ignored
    if reduction == _NO_REDUCTION:
        yield Rule(shape[0], call.results, steps.losses, args)
    else:
        is_ratio = reduction == _MEAN
        yield Rule(shape[0], call.results, steps.add_losses, args, adds_up=True, is_ratio=is_ratio)


def _nll_loss_backward(call: _Call) -> Iterator[Rule]:
    gradient, scores, labels, weight, reduction, ignored, total = call.args
    shape = _spec(scores).shape
    if len(shape) == 2 and _spec(labels).shape == shape[:1]:
        # Without a reduction there is no total, and the kernel does not look at it.
        scale = (_column(gradient), None) if reduction == _NO_REDUCTION else (gradient, total)
        args = *scale, _plain(scores), _column(labels), weight, reduction, ignored
        yield Rule(shape[0], call.results, steps.loss_gradient, args)


def _elementwise_loss(call: _Call) -> Iterator[Rule]:
    """Or its backward, whose first argument is the gradient. A mean is a share of each sum."""
    reduction, spec = call.given()["reduction"], _spec(call.given()["self"])
    is_backward = operators.name(call.op).endswith("backward")
    scale, pair, rest = (
        call.args[:is_backward],
        call.args[is_backward:][:2],
        call.args[3 + is_backward :],
    )
    if reduction == _NO_REDUCTION:
        yield from _pointwise(call)
    elif len(spec.shape) > 1 and _spec(pair[1]).shape == spec.shape:
        share = 1 / spec.numel if reduction == _MEAN else 1
        args = call.op, share, *scale, *map(_plain, pair), _SUM, *rest
        step = steps.scaled if is_backward else steps.add_scaled
        yield Rule(rows.count(spec.shape), call.results, step, args, adds_up=not is_backward)  # type: ignore[arg-type]


_SPECIAL: dict[str, Callable[[_Call], Iterator[Rule]]] = {
    **{
        f"{name}_loss{ending}": _elementwise_loss
        for name in ("huber", "mse", "smooth_l1")
        for ending in ("", "_backward")
    },
    "addmm": _product,
    "mm": _product,
    "nll_loss_backward": _nll_loss_backward,
    "nll_loss_forward": _nll_loss,
    "select_backward": _unslice,
    "slice_backward": _unslice,
}
