"""Moves a selection of rows ahead of the head that makes them, while a piece is traced.

Tiles follow a slice such as `logits[:, :-1]`. They cannot follow `logits[mask]`, a split into
samples, or a loss that takes the classes second. But `linear(x)[rows]` is `linear(x[rows])`, and
so it is for all that treats each row alone. The calls that nothing reads any more are never run.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from autoremat import compat
from autoremat.compat import streaming
from autoremat.passes.capture.piece import Piece, Ref, Signature, Slot, TorchCall, mapped

Select = Callable[[Tensor], Tensor]
"""Takes some rows of any tensor that has the head's."""
Rows = Callable[[Select], Tensor]
"""Computes those rows of one wide tensor."""

LEAST_NUMBERS = 1 << 17
"""A head with a smaller result is left as it is."""
_WIDENING = 4
_ELEMENTWISE = frozenset(
    (
        *("abs", "add", "bfloat16", "clamp", "clone", "contiguous", "detach", "div", "double"),
        *("exp", "expm1", "float", "half", "log", "log1p", "masked_fill", "mul", "neg", "pow"),
        *("radd", "rmul", "rsub", "sigmoid", "square", "sub", "tanh", "to", "true_divide"),
        *("truediv", "where"),
    )
)
_RESHAPES = frozenset({"flatten", "reshape", "squeeze", "unflatten", "unsqueeze", "view"})
_SPLITS = frozenset({"chunk", "split", "unbind"})
_SOFTMAXES = frozenset({"log_softmax", "softmax"})
_TURNS = frozenset({"moveaxis", "movedim", "permute", "swapaxes", "transpose"})
ROW_WISE = _ELEMENTWISE | _RESHAPES | _SPLITS | _TURNS | _SOFTMAXES | {"getitem"}
"""The functions that may leave a wide tensor's rows apart, by their names without underscores."""
Make = Callable[[TorchCall, tuple[Any, ...], dict[str, Any]], Any]


def is_head(signature: Signature) -> bool:
    """Whether it is a linear layer that widens its rows several times."""
    if signature.func is not compat.LINEAR:
        return False
    x, weight, *bias = (kind.spec for kind in signature.operands)
    is_wide = len(weight.shape) == 2 and weight.shape[0] >= _WIDENING * weight.shape[1] > 0
    is_plain = len(signature.arguments[0]) > 1 and all(len(b.shape) == 1 for b in bias)
    return is_wide and is_plain and len(x.shape) > 1 and x.dtype.is_floating_point


class RowMover:
    """Makes the calls of one piece as that is traced."""

    def __init__(self, piece: Piece, outputs: Collection[Ref], make: Make) -> None:
        self._make, self._owners = make, piece.storages()
        self._rows: dict[Ref, Rows] = {}
        self._moved: set[Ref] = set()
        """The selections that are computed anew, where something first reads them."""
        self._turned: dict[Ref, Tensor] = {}
        """For each view that has the classes second, the tensor that has them last."""
        self._returned = {self._owners.get(ref, ref) for ref in outputs}
        self._changed = {self._owners.get(r, r) for call in piece.calls for r in call.changed}
        # A selection that is computed anew has other strides than the view, and its own memory.
        self._fixed_widths = {
            size
            for call in piece.calls
            if call.changed or "as_strided" in call.signature.func.__name__
            for kind in call.signature.operands
            for size in kind.spec.shape
        }

    def make(self, call: TorchCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        refs, name = iter(call.operands), call.signature.func.__name__.strip("_")

        def operand(leaf: Any) -> Any:
            is_moved = isinstance(leaf, Tensor) and (ref := next(refs)) in self._moved
            return self._rows[ref](_all) if is_moved else leaf

        if not self._moved.isdisjoint(call.operands):
            with torch.enable_grad():
                args, kwargs = mapped((args, kwargs), operand)
        if name in ("cross_entropy", "nll_loss") and call.operands[0] in self._turned:
            scores, labels = self._turned[call.operands[0]], args[1]
            if labels.shape == scores.shape[:-1]:
                loss = self._make(
                    call, (scores.flatten(0, -2), labels.flatten(), *args[2:]), kwargs
                )
                return loss.view(labels.shape) if loss.dim() else loss
        returned = self._make(call, args, kwargs)
        is_wide = not self._rows.keys().isdisjoint(call.operands)
        if (is_wide or is_head(call.signature)) and self._is_steady(call):
            if selections := self._selections(call, name, args, kwargs, returned):
                self._note_selection(call, name, selections)
            else:
                self._note(call, name, args, kwargs, returned)
        return returned

    def _note_selection(self, call: TorchCall, name: str, selections: Sequence[Select]) -> None:
        signature, source = call.signature, call.operands[0]
        for ref, select in zip(call.results, selections, strict=True):
            rows = functools.partial(_after, self._rows[source], select, signature.settings.grad)
            self._rows[ref] = functools.cache(rows)
        keeps_most = 2 * signature.results[0].spec.numel > signature.operands[0].spec.numel
        is_followed = name in _RESHAPES or (name not in _SPLITS and signature.views and keeps_most)
        if not is_followed and self._owners.get(source, source) not in self._returned:
            self._moved.update(call.results)

    def _note(
        self, call: TorchCall, name: str, args: tuple[Any, ...], kwargs: Any, returned: Any
    ) -> None:
        signature, ref = call.signature, call.first_result
        pairs = zip(call.operands, signature.operands, strict=True)
        wide, spec = [kind.spec for r, kind in pairs if r in self._rows], signature.results[0].spec
        if not wide:
            if spec.numel >= LEAST_NUMBERS and spec.shape[-1] not in self._fixed_widths:
                self._rows[ref] = self._again(call, args, kwargs, returned, [0])
        elif name in _TURNS and len(spec.shape) > 2:
            turned = [(each[0], each[-1], *each[1:-1]) for each in (wide[0].shape, wide[0].stride)]
            if [spec.shape, spec.stride] == turned and signature.settings.grad:
                self._turned[ref] = args[0]
        elif name in _SOFTMAXES and _dim(signature, 1) in (-1, len(spec.shape) - 1):
            # A selection may have fewer dimensions.
            given = (args[0], -1, *args[2:]) if args[1:] else args
            named = kwargs if args[1:] else kwargs | {"dim": -1}
            self._rows[ref] = self._again(call, given, named, returned, [0])
        elif name in _ELEMENTWISE and all(
            (each.shape, each.device) == (spec.shape, spec.device) for each in wide
        ):
            with_rows = [n for n, kind in enumerate(signature.operands) if len(kind.spec.shape) > 1]
            self._rows[ref] = self._again(call, args, kwargs, returned, with_rows)

    def _is_steady(self, call: TorchCall) -> bool:
        """Whether making it again later would give the same results."""
        signature, refs = call.signature, (*call.operands, *call.results)
        is_plain = not any(kind.place for kind in signature.operands) and bool(signature.fresh)
        return is_plain and self._changed.isdisjoint(map(self._owners.get, refs, refs))

    def _again(
        self,
        call: TorchCall,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        returned: Tensor,
        with_rows: Collection[int],
    ) -> Rows:
        """The same call on a selection of rows. `with_rows` are the operands that have any."""
        sources = [self._rows.get(ref) for ref in call.operands]
        leading, settings = returned.shape[:-1], call.signature.settings

        @functools.cache
        def rows(select: Select) -> Tensor:
            positions = iter(range(len(sources)))

            def operand(leaf: Any) -> Any:
                if not isinstance(leaf, Tensor) or (n := next(positions)) not in with_rows:
                    return leaf
                source = sources[n]
                return source(select) if source else select(leaf.expand(*leading, -1))

            given, named = mapped((args, kwargs), operand)
            with streaming.settings_kept():
                settings._replace(grad=settings.grad and torch.is_grad_enabled()).apply()
                return self._make(call, given, named)  # type: ignore[no-any-return]

        return rows

    def _selections(
        self, call: TorchCall, name: str, args: tuple[Any, ...], kwargs: Any, returned: Any
    ) -> Sequence[Select]:
        """One for each result of a call that takes whole rows of a wide tensor."""
        signature, spec = call.signature, call.signature.operands[0].spec
        rank, results = len(spec.shape), [kind.spec for kind in signature.results]
        has_rows = all(len(r.shape) > 1 and r.shape[-1] == spec.shape[-1] for r in results)
        if not (args and has_rows and call.operands[0] in self._rows):
            return ()
        if name in _RESHAPES and results[0].dtype == spec.dtype:
            return [lambda leaf: leaf.reshape(*returned.shape[:-1], leaf.shape[-1])]
        if name == "getitem":
            index = signature.arguments[0][1]
            items = index if type(index) is tuple else (index,)
            is_plain = all(x is None or x is ... or type(x) in (int, slice, Slot) for x in items)
            is_partial = (
                all(x is not ... for x in items) and sum(x is not None for x in items) < rank
            )
            is_by_rows = is_plain and (is_partial or items[-1] == slice(None))
            return [lambda leaf: leaf[args[1]]] if is_by_rows else ()
        dim = _dim(signature, 1 if name == "unbind" else 2) or 0
        if name not in _SPLITS or type(dim) is not int or dim % rank == rank - 1:
            return ()
        return [
            lambda leaf, n=n: signature.func(leaf, *args[1:], **kwargs)[n]  # type: ignore[misc]
            for n in range(len(results))
        ]


def _all(leaf: Tensor) -> Tensor:
    return leaf


def _after(source: Rows, first: Select, has_grad: bool, then: Select) -> Tensor:
    with torch.set_grad_enabled(has_grad and torch.is_grad_enabled()):
        return source(lambda leaf: then(first(leaf)))


def _dim(signature: Signature, position: int) -> object:
    args, kwargs = signature.arguments
    return (*args[position:], kwargs.get("dim"))[0]
