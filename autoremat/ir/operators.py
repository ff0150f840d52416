"""Facts about ATen operators, including those that their schemas leave out or get wrong."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from autoremat import compat
from autoremat.compat import OpOverload
from autoremat.ir.spec import Call, Outcome, Result, named_arguments

aten = torch.ops.aten

_UNDECLARED_VIEWS = frozenset({"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"})
_BATCH_NORMS = frozenset(
    {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "_native_batch_norm_legit"}
)
_WITHOUT_WORKSPACE = frozenset(
    {"addmm", "addmm_", "bmm", "mm"}
    | {"cat", "gather", "new_zeros", "slice_backward", "zeros", "zeros_like"}
)
_CHOICES = frozenset({"argmax", "argmin", "kthvalue", "median", "mode", "sort", "topk"})
_SCALAR_BYTES = 32
"""The workspace of an operator that only wraps its Python numbers in tensors."""
_STATISTICS = ("running_mean", "running_var")
_UNDECLARED_WRITES = {
    "_cudnn_rnn": ("dropout_state",),
    "_cudnn_rnn_backward": ("reserve",),
    "batch_norm_gather_stats": _STATISTICS,
    "batch_norm_gather_stats_with_counts": _STATISTICS,
    "batch_norm_update_stats": _STATISTICS,
}

METADATA_QUERIES = frozenset(
    {
        "_fused_sdp_choice",
        "_has_compatible_shallow_copy_type",
        "_use_cudnn_ctc_loss",
    }
)
"""Operators that return Python values without reading any data."""

UNTRACEABLE = {
    "_efficientzerotensor": "differentiates an operator such as sgn, whose gradient has no memory",
    "record_stream": "uses more than one stream",
}
"""Operators that a graph cannot hold, each with what a model does that calls it."""

VALUE_CHECKS = frozenset({"_linalg_check_errors", "is_pinned", "is_set_to"})
"""Operators that are not tagged as reading data, but whose answer or error Python must get now."""

MODE_SENSITIVE = frozenset({"prod", "cumprod", "cumprod_", "masked_fill", "masked_fill_"})


@dataclass(frozen=True)
class Observed:
    """An operator that has run on the tape. Its node only says which storages it read and made."""

    name: str
    is_repeatable: bool = False

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self, *args: Any) -> None:
        raise NotImplementedError(f"Only the tape's notes can run {self.name} again.")


def name(op: Callable[..., Any]) -> str:
    return op.__name__.partition(".")[0]


def is_view(op: Callable[..., Any]) -> bool:
    return isinstance(op, OpOverload) and (op.is_view or name(op) in _UNDECLARED_VIEWS)


def needs_grad_mode(op: Callable[..., Any]) -> bool:
    """Whether the kernel itself looks at grad mode, to decide what to save for its backward."""
    return name(op) == "mkldnn_rnn_layer"


def differs_under_a_mode(op: Callable[..., Any], args: Sequence[Any]) -> bool:
    """Whether the call gets a derivative that takes a shortcut, with other bits, outside modes."""
    if name(op) not in MODE_SENSITIVE or not torch.is_grad_enabled():
        return False
    return bool(getattr(args[2 if "fill" in name(op) else 0], "requires_grad", False))


def may_draw(call: Call) -> bool:
    """Whether the call can use a generator. Watching it run cannot tell: `rrelu` draws only for
    negative inputs, and a custom operator may do anything."""
    assert isinstance(call.op, OpOverload)
    if call.op.namespace != "aten":
        return True
    if name(call.op) == "_cudnn_rnn":  # It draws from its `dropout_state`.
        return False
    if "attention" in name(call.op):
        return bool(named_arguments(call.op, call.args, call.kwargs).get("dropout_p"))
    return has_tag(call.op, torch.Tag.nondeterministic_seeded)


def may_use_workspace(call: Call, outcome: Outcome) -> bool:
    """Whether the workspace, which was `outcome`'s at one size, could be more at another."""
    op = call.op
    is_simple = has_tag(op, torch.Tag.pointwise) or name(op) in _WITHOUT_WORKSPACE
    if name(op) in ("clone", "copy_"):  # The CPU copies a large transposed matrix through a buffer.
        stride = call.operands[-1].spec.stride
        is_simple = len(stride) != 2 or stride[0] != 1
    return outcome.returns is not None and (not is_simple or outcome.workspace > _SCALAR_BYTES)


def only_checks(op: OpOverload) -> bool:
    """Whether the operator returns nothing and writes nothing, as an assertion does."""
    return not compat.schema(op).returns and not _declared_writes(op)


def is_collective(op: OpOverload) -> bool:
    return "c10d" in op.namespace or op.name() == "_dtensor::shard_dim_alltoall"


def is_shared(op: object) -> bool:
    """Whether other ranks take part, so that it must run in its place and never on one alone."""
    return isinstance(op, OpOverload) and op.namespace in ("autoremat_c10d", "autoremat_fsdp")


def chooses(op: object) -> bool:
    """Whether it picks among values, so that the least rounding may give another answer."""
    return isinstance(op, OpOverload) and name(op) in _CHOICES


def runs_once(op: Callable[..., Any]) -> bool:
    """Whether it cannot be rerun: it makes a choice, it reads state that moves on, or the other
    side has no graph in common with this one."""
    if isinstance(op, Observed):
        return not op.is_repeatable
    if chooses(op) or getattr(op, "runs_once", False) or name(op) == "rnn_dropout_state":
        return True
    return is_shared(op) and name(op) in ("transfer", "weights")


def has_tag(op: Callable[..., Any], tag: torch.Tag) -> bool:
    return isinstance(op, OpOverload) and tag in op.tags


def statistics(op: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> list[str]:
    """The arguments that hold running statistics on which no result of this call depends."""
    if not isinstance(op, OpOverload) or name(op).removesuffix("_backward") not in _BATCH_NORMS:
        return []
    given = named_arguments(op, args, kwargs)
    if not given.get("training", given.get("train", True)):
        return []
    return [argument for argument in _STATISTICS if given.get(argument) is not None]


def written(op: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that the call writes to."""
    if not isinstance(op, OpOverload):
        return [args[position] for position in getattr(op, "written_arguments", ())]
    names = _declared_writes(op)
    if name(op) in _BATCH_NORMS:
        names = tuple(statistics(op, args, kwargs))
    if name(op) in _UNDECLARED_WRITES:
        names = _UNDECLARED_WRITES[name(op)]
    if not names:
        return []
    given = named_arguments(op, args, kwargs)
    return [given[argument] for argument in names if given.get(argument) is not None]


def may_write(op: OpOverload) -> bool:
    return bool(_declared_writes(op)) or name(op) in (*_BATCH_NORMS, *_UNDECLARED_WRITES)


def without_statistics(
    op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[OpOverload, tuple[Any, ...]]:
    """The call that gives the same results and leaves the running statistics alone."""
    skip = statistics(op, args, kwargs)
    given = named_arguments(op, args, kwargs)
    if name(op) == "_native_batch_norm_legit":
        op = aten.native_batch_norm.default
    return op, tuple(None if argument in skip else value for argument, value in given.items())


def overwritable(call: Call, returns: Any) -> list[int]:
    """The operands that an elementwise call could write its result over."""
    if not isinstance(returns, Result) or returns.operand is not None:
        return []
    if not (has_tag(call.op, torch.Tag.pointwise) or _may_zero(call)) or not returns.spec.numel:
        return []
    if returns.spec.dtype.is_complex:  # A product's loop fuses its terms only if nothing overlaps.
        return []
    return [
        index
        for index, operand in enumerate(call.operands)
        if operand.spec._replace(offset=0) == returns.spec
        and all(o.storage != operand.storage or o.spec == operand.spec for o in call.operands)
    ]


def _may_zero(call: Call) -> bool:
    """Not a real tensor, which would have to be copied to try that."""
    if call.op is not aten.zeros_like.default or call.kwargs.get("pin_memory"):
        return False
    return call.operands[0].value is None and call.operands[0].resident is None


def overwriting(
    op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], target: Any
) -> tuple[OpOverload, dict[str, Any]] | None:
    """The operator and keywords with which the call puts its result in the argument `target`."""
    if op is aten.zeros_like.default:
        return aten.zero_.default, {}
    in_place, with_out = _variants(op)
    if in_place is not None and args[0] is target:
        return in_place, kwargs
    if with_out is not None:
        return with_out, {**kwargs, compat.schema(with_out).arguments[-1].name: target}
    return None


@functools.cache
def out_of_place(op: OpOverload) -> OpOverload | None:
    """For an in-place operator, the one that returns the same result as a new tensor or view."""
    others = compat.overloads(name(op)[:-1]) if name(op).endswith("_") else []
    return next((other for other in others if _inputs(other) == _inputs(op)), None)


@functools.cache
def _declared_writes(op: OpOverload) -> tuple[str, ...]:
    arguments = compat.schema(op).arguments
    return tuple(a.name for a in arguments if a.alias_info is not None and a.alias_info.is_write)


@functools.cache
def _variants(op: OpOverload) -> tuple[OpOverload | None, OpOverload | None]:
    if op.namespace != "aten":
        return None, None
    in_place = [
        other for other in compat.overloads(f"{name(op)}_") if _inputs(other) == _inputs(op)
    ]
    with_out = [
        other
        for other in compat.overloads(name(op))
        if _inputs(other)[:-1] == _inputs(op) and compat.schema(other).arguments[-1].is_out
    ]
    return next(iter(in_place), None), next(iter(with_out), None)


def _inputs(op: OpOverload) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in compat.schema(op).arguments]
