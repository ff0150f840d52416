"""Choose between a Triton kernel and its reference, call by call.

The kernel for `family.function` is `family_triton.function`. It is imported and checked at its
first use for a device and dtype. One that fails is reported once, and not tried there again.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from autoremat.kernels import loss, masks, replay, selfcheck
from autoremat.kernels.layout import Unsupported

Function = Callable[..., Any]

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_FLAGS = (torch.bool, torch.uint8)
_OPERANDS = frozenset((*FLOATS, *_FLAGS, torch.int64))
_device_types = {"cuda"}
_kernels: dict[tuple[Function, torch.device, torch.dtype], Function | None] = {}
_replays: dict[Hashable, Function | int | None] = {}
"""By call, its recording, or how often it has come so far, or None if it cannot have one."""
_RECORDED_AT = 8
"""A recording takes as long as some tens of launches."""
_MOST_REPLAYS = 1 << 9
"""Each length has calls of its own, about ten."""


class KernelWarning(RuntimeWarning):
    """A slower PyTorch reference runs in place of a Triton kernel."""


def unavailable(device: torch.device | str) -> str | None:
    """Why no Triton kernel runs on `device`, or None if they can."""
    kind = torch.device(device).type
    if kind not in _device_types:
        return f"Triton kernels need a CUDA device, so on {kind} fused operators are plain PyTorch."
    return _import_problem()


def is_accelerated(device: torch.device | str) -> bool:
    """Whether Triton kernels can run on `device`."""
    return unavailable(device) is None


def run(reference: Function, *args: Any) -> Any:
    """`reference(*args)`, by way of its kernel where that is possible."""
    device = args[0].device
    if device.type not in _device_types:
        return reference(*args)
    is_current = device.index is None or device.index == torch.accelerator.current_device_index()
    key = reference, is_current, replay.signature(args)
    known = _replays.get(key, 0)
    if callable(known):
        return known(*args)
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    if not all(_fits(tensor, device) for tensor in tensors):
        return reference(*args)
    dtype = next((tensor for tensor in tensors if tensor.dim()), tensors[0]).dtype
    kernel = kernel_for(reference, device, dtype)
    if kernel is None:
        return reference(*args)
    try:
        with _current(device):
            # The loss is called once a step, and takes another way if an operator refuses.
            if known is None or not is_current or reference.__module__ == loss.__name__:
                return kernel(*args)
            return _counted(kernel, args, key, known + 1)
    except Unsupported:
        failure = None
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        failure = _describe(error)
    # The reference comes first: if the arguments are at fault it raises, and the kernel stays.
    result = reference(*args)
    if failure is not None:
        _retire(reference, device, dtype, failure)
    return result


def kernel_for(reference: Function, device: torch.device, dtype: torch.dtype) -> Function | None:
    """The kernel that has passed its check against `reference`, if there is one."""
    key = reference, device, dtype
    if key in _kernels:
        return _kernels[key]
    dtypes = (*FLOATS, *_FLAGS) if reference.__module__ == masks.__name__ else FLOATS
    if device.type not in _device_types or dtype not in dtypes:
        return None
    if problem := _import_problem():
        _warn_once(problem)
        return None
    try:
        kernel = load(reference)
        with _current(device):
            mismatch = selfcheck.mismatch(kernel, reference, device, dtype)
        failure = mismatch and f"does not match its reference ({mismatch})"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        failure = _describe(error)
    if failure is None:
        _kernels[key] = kernel
    else:
        _retire(reference, device, dtype, failure)
    return _kernels[key]


def load(reference: Function) -> Function:
    """The kernel's launcher, unchecked."""
    return getattr(importlib.import_module(f"{reference.__module__}_triton"), reference.__name__)


@contextlib.contextmanager
def interpreted() -> Iterator[None]:
    """Send CPU tensors to the kernels too. Needs TRITON_INTERPRET=1 before Triton is imported."""
    _device_types.add("cpu")
    try:
        yield
    finally:
        _device_types.discard("cpu")
        _replays.clear()
        for key in [key for key in _kernels if key[1].type == "cpu"]:
            del _kernels[key]


def _counted(kernel: Function, args: tuple[Any, ...], key: Hashable, count: int) -> Any:
    if len(_replays) >= _MOST_REPLAYS:
        _replays.clear()
    if count < _RECORDED_AT:
        _replays[key] = count
        return kernel(*args)
    returned, _replays[key] = replay.record(kernel, args)
    return returned


def _fits(tensor: Tensor, device: torch.device) -> bool:
    return tensor.dtype in _OPERANDS and tensor.device == device and tensor.numel() > 0


def _current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device, wherever its operands are."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


@functools.cache
def _import_problem() -> str | None:
    try:
        importlib.import_module("triton.language")
    except Exception as error:
        return (
            f"Triton cannot be imported ({error}), so fused operators run as slower plain "
            "PyTorch. To get the GPU kernels: pip install 'autoremat[triton]'"
        )
    return None


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, KernelWarning, stacklevel=2)


def _describe(error: Exception) -> str:
    return f"failed to compile or launch ({type(error).__name__}: {str(error).strip()[-300:]})"


def _retire(reference: Function, device: torch.device, dtype: torch.dtype, failure: str) -> None:
    _kernels[reference, device, dtype] = None
    _replays.clear()
    warnings.warn(
        f"autoremat's Triton kernel {reference.__name__!r} for {dtype} on {device} {failure}. "
        "Its PyTorch reference runs instead, which is slower and may need more workspace. "
        "Check that Triton's version is the one that this torch asks for.",
        KernelWarning,
        stacklevel=2,
    )
