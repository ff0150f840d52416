"""`recompute` and `no_recompute`, for marking regions in model code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from autoremat.runtime import replay
from autoremat.stream.stream import Stream, current

T = TypeVar("T")


def recompute(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Return `fn(*args, **kwargs)`, keeping only its arguments for the backward pass.

    In plain PyTorch the backward pass runs `fn` again, as far as it needs, with the same random
    draws and autocast state, and raises if the tensors differ in number, shape, dtype or device.
    In an optimized model the region is a pin, and the plan does the recomputing.
    """
    _check("recompute", fn)
    if stream := _stream():
        with stream.marked("recompute"):
            return fn(*args, **kwargs)
    if not torch.is_grad_enabled():
        return fn(*args, **kwargs)
    return replay.run_region(fn, args, kwargs)


def no_recompute(fn: Callable[..., T], /, *args: Any, enable: bool = True, **kwargs: Any) -> T:
    """Return `fn(*args, **kwargs)`, which does not run again when the region around it does.

    Its results and what it saves are kept. Its arguments are still recomputed. Outside `recompute`
    it is a plain call, except that an optimized model never reruns it. With `enable=False` it is
    always a plain call.
    """
    _check("no_recompute", fn)
    if not enable:
        return fn(*args, **kwargs)
    if stream := _stream():
        with stream.marked("keep"):
            return fn(*args, **kwargs)
    return replay.run_kept(fn, args, kwargs)


def _stream() -> Stream | None:
    return None if torch.compiler.is_compiling() else current()


def _check(name: str, fn: object) -> None:
    if not callable(fn):
        raise TypeError(
            f"{name} takes a function and its arguments, not a {type(fn).__name__}: write "
            f"{name}(block, x) in place of {name}(block(x))."
        )
