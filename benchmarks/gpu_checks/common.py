"""What the parts share."""

from __future__ import annotations

import contextlib
import functools
import gc
import multiprocessing
import os
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any
from unittest.mock import patch

import torch

from autoremat.kernels.dispatch import KernelWarning

import mock_gpu

Figures = dict[str, Any]
"""What a check measured. It has failed if its "ok" is false.

What the mock GPU cannot tell goes into two dicts within it: "times", and "values", whose "right"
must be true as well."""
Checks = Iterator[tuple[str, Callable[[], Figures]]]
MIB = 2**20
_PRELOADED = [
    "torch._dynamo",
    "transformers.models.llama.modeling_llama",
    "autoremat.api.optimizing",
]


class Inapplicable(Exception):
    """This machine lacks what the check is about."""


@dataclass(frozen=True)
class Setup:
    device: str
    compile: bool
    tokens: int
    """In a batch of the 1B Llama. The kernels' sizes follow it."""
    toy: bool

    def size(self, real: Any, toy: Any) -> Any:
        return toy if self.toy else real


@contextlib.contextmanager
def card_of(nbytes: int) -> Iterator[None]:
    """Allocations fail once the process holds `nbytes` on the device."""
    gc.collect()
    torch.cuda.empty_cache()
    if mock_gpu.is_active():
        with patch.dict(os.environ, MOCK_MIB=str(nbytes // MIB)):
            yield
        return
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(min(nbytes / total, 1.0))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def alone(check: Callable[..., Figures], *args: object, **settings: str) -> Callable[[], Figures]:
    """`check(*args)` in a new process, with `settings` in its environment.

    So it begins with an empty allocator, and a device-side assertion fails no other check.
    """
    return functools.partial(_in_a_process, functools.partial(check, *args), settings)


def _in_a_process(check: Callable[[], Figures], settings: dict[str, str]) -> Figures:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=(check, settings, theirs))
    process.start()
    theirs.close()
    try:
        answer = ours.recv()
    except EOFError:
        process.join()
        raise RuntimeError(f"its process ended with status {process.exitcode}") from None
    finally:
        process.kill()
        process.join()
    if isinstance(answer, Inapplicable):
        raise answer
    return answer


def _answer(check: Callable[[], Figures], settings: dict[str, str], pipe: Connection) -> None:
    os.environ.update(settings)
    if allocator := settings.get("PYTORCH_CUDA_ALLOC_CONF"):  # torch has read it already.
        torch._C._accelerator_setAllocatorSettings(allocator)
    warnings.simplefilter("error", KernelWarning)
    torch.manual_seed(0)
    try:
        pipe.send(check())
    except Inapplicable as reason:
        pipe.send(reason)
    except Exception as error:
        pipe.send(failure(error))


def failure(error: Exception) -> Figures:
    summary = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return {"ok": False, "error": summary, "traceback": traceback.format_exc()}
