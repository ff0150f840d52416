"""The private torch APIs behind allocators. Each goes when torch has a public equal."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

_MARK = "autoremat.mark"
_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_native: Any = torch._C
_configured: list[str] = []


def profiler_is_running() -> bool:
    return torch._C._autograd._profiler_enabled()


def allocations(place: torch.device, works: Sequence[Callable[[], object]]) -> list[list[int]]:
    """Run `works` in turn, and give the allocator's events for each: bytes charged, or minus bytes
    freed. What each returns is held until the last has ended.

    The legacy profiler belongs to one thread and to the backward passes that it starts, starts in
    microseconds, prints nothing and waits for no device. The public one has none of these
    properties.
    """
    native = _native._profiler
    config = native.ProfilerConfig(
        native.ProfilerState.CPU, False, True, False, False, False, native._ExperimentalConfig()
    )
    torch._C._autograd._enable_profiler_legacy(config)
    try:
        results = []
        for work in works:
            results.append(work())
            with torch.autograd.profiler.record_function(_MARK):
                pass
        del results
    finally:
        threads = torch._C._autograd._disable_profiler_legacy()
    events = [event for thread in threads for event in thread]
    if len(threads) > 1 and events:
        events.sort(key=functools.partial(type(events[0]).cpu_elapsed_us, events[0]))
    changes: list[list[int]] = [[]]
    for event in events:
        if event.kind() == "memory_alloc":
            nbytes = event.cuda_memory_usage() if place.type == "cuda" else event.cpu_memory_usage()
            changes[-1].append(nbytes)
        elif event.kind() == "push" and event.name() == _MARK:
            changes.append([])
    return changes[: len(works)]


def is_autograd_thread() -> bool:
    """True of any thread that Python did not start."""
    return isinstance(threading.current_thread(), threading._DummyThread)


def configured_at_start() -> str:
    return next((os.environ[name] for name in _VARIABLES if name in os.environ), "")


def configured() -> str:
    """The text that the CUDA allocator was last configured with. It is cheap to ask for."""
    if hasattr(_native, "_accelerator_getAllocatorSettings"):
        return str(_native._accelerator_getAllocatorSettings())
    return _configured[0] if _configured else configured_at_start()


def configure(setting: str) -> None:
    """Add one setting. Given alone, it would reset others."""
    _configured[:] = [",".join(filter(None, (configured(), setting)))]
    _native._accelerator_setAllocatorSettings(_configured[0])


def settings() -> dict[str, Any]:
    """What is in force. This copies any history that the user is recording, so it is slow."""
    torch.cuda.init()
    return dict(torch.cuda.memory._snapshot()["allocator_settings"])  # type: ignore[no-untyped-call]


def pin(block: torch.Tensor, place: torch.device) -> str | None:
    """Page-lock a host tensor where it is. Gives the reason if that fails."""
    runtime = torch.cuda.cudart()
    with torch.cuda.device(place):
        status = runtime.cudaHostRegister(block.data_ptr(), block.nbytes, 0)
    if not int(status):
        _set_forking(block, False)
        return None
    # The runtime keeps the error until the check after some launch collects it.
    with contextlib.suppress(RuntimeError):
        torch.zeros(1, device=place).add_(1)
    return str(runtime.cudaGetErrorString(status))


def unpin(block: torch.Tensor, place: torch.device) -> None:
    """From any thread, without making a context on that thread's own device."""
    with torch.cuda.device(place):
        torch.cuda.cudart().cudaHostUnregister(block.data_ptr())
    _set_forking(block, True)


def _set_forking(block: torch.Tensor, is_inherited: bool) -> None:
    """Linux would copy pinned pages into each loader's worker. Pages that it shares stay."""
    start = -(-block.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    size = (block.data_ptr() + block.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if hasattr(mmap, "MADV_DONTFORK") and size > 0:
        advice = mmap.MADV_DOFORK if is_inherited else mmap.MADV_DONTFORK
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), advice)
