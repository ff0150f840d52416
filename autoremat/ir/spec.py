"""Tensors and operator calls described without their data."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import UnionType
from typing import Any, NamedTuple

import torch

from autoremat import compat
from autoremat.compat import OpOverload
from autoremat.values.errors import CaptureError


class Spec(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    offset: int = 0
    """In elements, from the tensor that owns the storage."""
    conj: bool = False
    neg: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor, offset: int = 0) -> Spec:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise CaptureError("uses a sparse, nested or quantized tensor", "Use a dense tensor.")
        shape, stride = tuple(tensor.shape), tensor.stride()
        lazy_bits = tensor.is_conj(), tensor.is_neg()
        return cls(shape, stride, tensor.dtype, tensor.device, offset, *lazy_bits)

    @property
    def numel(self) -> int:
        return functools.reduce(lambda count, size: count * size, self.shape, 1)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def extent(self) -> int:
        """The elements that a storage needs in order to hold this tensor."""
        reach = sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        return self.offset + reach + 1 if self.numel else 0

    @property
    def is_dense(self) -> bool:
        """Whether its elements fill a block of memory, each once."""
        filled = 1
        for step, size in sorted(zip(self.stride, self.shape, strict=True)):
            if size != 1 and step != filled:
                return not self.numel
            filled *= size
        return True

    @property
    def is_contiguous(self) -> bool:
        return self.same_layout(self.contiguous())

    def contiguous(self, shape: Sequence[int] | None = None) -> Spec:
        """In row-major order, with its own shape or another."""
        shape = self.shape if shape is None else tuple(shape)
        return Spec(shape, _row_major(shape), self.dtype, self.device)

    def same_layout(self, other: Spec) -> bool:
        """Whether equal indices mean equal places in memory."""
        steps = zip(self.shape, self.stride, other.stride, strict=False)
        return self.shape == other.shape and all(n == 1 or a == b for n, a, b in steps)

    def packed(self) -> Spec:
        """The layout that autograd gives to this tensor's gradient."""
        if self.is_dense:
            return Spec(self.shape, self.stride, self.dtype, self.device)
        return self.contiguous()

    def view_of(self, flat: torch.Tensor) -> torch.Tensor:
        tensor = flat.as_strided(self.shape, self.stride, self.offset)
        if self.conj or self.neg:
            compat.set_lazy_bits(tensor, self.conj, self.neg)
        return tensor


@functools.lru_cache(1 << 12)
def _row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(max(n, 1) for n in shape[dim + 1 :]) for dim in range(len(shape)))


@dataclass(frozen=True)
class Layout:
    """How a tensor's dimensions lie in memory, whatever their sizes."""

    order: tuple[int, ...]
    """The dimensions that take up memory, innermost first."""
    expanded: frozenset[int]
    strides: tuple[int, ...] | None
    """Given only if there are gaps or overlaps, which an order cannot express."""
    full_order: tuple[int, ...] = field(compare=False)
    """As `order`, with the dimensions of size one, whose strides do not matter."""

    @classmethod
    def of(cls, spec: Spec) -> Layout:
        dims = range(len(spec.shape))
        expanded = frozenset(d for d in dims if not spec.stride[d] and spec.shape[d] > 1)
        full = sorted(set(dims) - expanded, key=lambda d: (spec.stride[d], spec.shape[d] != 1, -d))
        compact = spec._replace(shape=tuple(1 if d in expanded else spec.shape[d] for d in dims))
        order = tuple(d for d in full if spec.shape[d] != 1)
        return cls(order, expanded, None if compact.is_dense else spec.stride, tuple(full))

    def strides_for(self, shape: Sequence[int]) -> tuple[int, ...]:
        strides, filled = [0] * len(shape), 1
        for dim in self.full_order:
            strides[dim], filled = filled, filled * shape[dim]
        return self.strides or tuple(strides)


Resident = Callable[[], torch.Tensor | None]
"""A weak reference to the weight that owns a storage."""


@dataclass(frozen=True)
class Operand:
    """A tensor argument of a call."""

    spec: Spec
    storage: int
    """Equal for the operands of one call that share memory."""
    written: bool
    value: Callable[[], torch.Tensor] | None = None
    """Gives the real tensor, where that is free (a weight) or matters (an index)."""
    resident: Resident | None = None


@dataclass(frozen=True)
class Call:
    """An operator and its arguments, with an `Operand` in place of each tensor."""

    op: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    grad_mode: bool = False
    occasion: str = ""
    """Calls that are to be compared name one, so that neither has a time from long before."""

    @functools.cached_property
    def operands(self) -> list[Operand]:
        return list(leaves((self.args, self.kwargs), Operand))

    @functools.cached_property
    def signature(self) -> str:
        """Equal for calls that behave alike."""
        arguments = substitute((self.args, self.kwargs), object, _describe)
        return f"{self.op}{arguments}{self.grad_mode}{self.occasion}"

    def bind(self, tensors: Sequence[torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        supply = iter(tensors)
        return substitute((self.args, self.kwargs), Operand, lambda _: next(supply))


@dataclass(frozen=True)
class Result:
    """A tensor that a call returns."""

    spec: Spec
    nbytes: int
    """The size of its storage."""
    operand: int | None = None
    """The operand whose storage it shares, if any."""
    sibling: int | None = None
    """The earlier result whose storage it shares, if any."""


@dataclass(frozen=True)
class Outcome:
    """What a call returns, with a `Result` in place of each tensor, and what it costs."""

    returns: Any
    seconds: float = 0.0
    workspace: int = 0
    random: bool = False
    reusable: tuple[int, ...] = ()
    """Operands that the result can be written over, with the same bits."""
    saved_in_place: float = 0.0
    """The share of `seconds` that doing so saves."""


Probe = Callable[[Call], Outcome]


def describe_results(returned: Any, operands: Sequence[torch.Tensor]) -> Any:
    """`returned` with a `Result` in place of each tensor."""
    owners = {id(tensor.untyped_storage()): index for index, tensor in enumerate(operands)}
    owners |= {id(tensor): index for index, tensor in enumerate(operands)}
    siblings: dict[int, int] = {}
    count = itertools.count()

    def describe(tensor: torch.Tensor) -> Result:
        spec, storage = Spec.of(tensor, int(tensor.storage_offset())), tensor.untyped_storage()
        owner = owners.get(id(tensor), owners.get(id(storage)))
        result = Result(spec, storage.nbytes(), owner, siblings.get(id(storage)))
        siblings.setdefault(id(storage), next(count))
        return result

    return substitute(returned, torch.Tensor, describe)


def view_specs(
    op: OpOverload, base: Spec, args: Sequence[Any], kwargs: dict[str, Any]
) -> Spec | list[Spec]:
    """The view or views that `op` takes of `base`."""
    with compat.real_tensors():
        flat = torch.empty(1 << 50, dtype=base.dtype, device="meta")
        views = op(base.view_of(flat), *args, **kwargs)
    return substitute(
        views, torch.Tensor, lambda v: Spec.of(v, v.storage_offset())._replace(device=base.device)
    )


def leaves(tree: Any, kind: type | UnionType) -> Iterator[Any]:
    """The instances of `kind` in nested lists, tuples and dicts, in order."""
    if isinstance(tree, kind):
        yield tree
    elif isinstance(tree, (list, tuple, dict)):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            if isinstance(branch, kind):
                yield branch
            elif isinstance(branch, (list, tuple, dict)):
                yield from leaves(branch, kind)


def substitute(tree: Any, kind: type | UnionType, change: Callable[[Any], Any]) -> Any:
    """A copy of nested plain lists, tuples and dicts, with `change` applied to each `kind`."""
    if isinstance(tree, list) or type(tree) is tuple:
        branches = [  # With no call for a leaf that stays: this is a hot path.
            substitute(branch, kind, change)
            if isinstance(branch, (list, tuple, dict))
            else (change(branch) if isinstance(branch, kind) else branch)
            for branch in tree
        ]
        return branches if isinstance(tree, list) else tuple(branches)
    if isinstance(tree, dict):
        return {key: substitute(branch, kind, change) for key, branch in tree.items()}
    return change(tree) if isinstance(tree, kind) else tree


def named_arguments(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = (argument.name for argument in compat.schema(op).arguments)
    return {**dict(zip(names, args, strict=False)), **kwargs}


def _describe(leaf: Any) -> Any:
    if isinstance(leaf, Operand):
        spec = leaf.spec
        lazy_bits = spec.conj, spec.neg
        return spec.shape, spec.stride, spec.dtype, str(spec.device), leaf.storage, *lazy_bits
    if isinstance(leaf, torch.device):
        return str(leaf)
    return "generator" if isinstance(leaf, torch.Generator) else leaf
