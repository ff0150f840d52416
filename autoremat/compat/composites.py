"""Composite operators that choose other kernels whenever a dispatch mode is on.

ATen then supposes that any operand may need a gradient (`isTensorSubclassLike`), which changes the
last bits of the result. Each function here makes the choice that ATen makes outside a mode.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decompositions

from autoremat import compat
from autoremat.compat import live

aten = torch.ops.aten
_NEEDS_PLAIN_SIZES = torch.__version__ < "2.13"
"""Until then the native `matmul` reads sizes as plain numbers, and its twin in Python does not."""


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether plain PyTorch would see neither a mode nor a subclass, nor a forward derivative."""
    modes = compat.dispatch_modes()
    return (
        (isinstance(tensor, live.Transparent) or live.is_dense(tensor))
        and bool(modes)
        and all(isinstance(mode, live.Transparent) for mode in modes)
        and not compat.in_functorch_transform()
        and not compat.in_forward_mode()
    )


def _native(op: Any, *args: Any, **kwargs: Any) -> Any:
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def _values_only(op: Any, shortcut: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(matrix: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        with compat.no_torch_function():
            if _is_plain(matrix) and not (matrix.requires_grad and torch.is_grad_enabled()):
                return shortcut(matrix, *args, **kwargs)
            return _native(op, matrix, *args, **kwargs)

    return kernel


def _matmul(left: torch.Tensor, right: torch.Tensor) -> Any:
    """A batch of one that needs no gradient is broadcast, and not folded into one product."""
    with compat.no_torch_function():
        if left.dim() == 3 == right.dim() and left.shape[0] != right.shape[0]:
            if left.shape[0] == 1 and not left.requires_grad and _is_plain(left):
                left = left.expand(right.shape[0], -1, -1)
            elif right.shape[0] == 1 and not right.requires_grad and _is_plain(right):
                right = right.expand(left.shape[0], -1, -1)
        if _NEEDS_PLAIN_SIZES and any(type(n) is not int for n in (*left.shape, *right.shape)):
            return decompositions.matmul(left, right)
        return _native(aten.matmul.default, left, right)


KERNELS: dict[str, Callable[..., Any]] = {
    "linalg_svdvals": _values_only(
        aten.linalg_svdvals.default,
        lambda matrix, driver=None: aten._linalg_svd(matrix, False, False, driver=driver)[1],
    ),
    "linalg_eigvalsh": _values_only(
        aten.linalg_eigvalsh.default,
        lambda matrix, triangle="L": aten._linalg_eigh(matrix, triangle, False)[0],
    ),
    "linalg_eigvals": _values_only(aten.linalg_eigvals.default, aten._linalg_eigvals.default),
    "matmul": _matmul,
}
