"""Saving and replaying random generators, so that a rerun draws what the first run drew."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from autoremat import compat
from autoremat.ir.spec import Call, leaves

_SEED = 8
"""A generator's state starts with the bytes of its seed."""


def default_generator(device: torch.device) -> torch.Generator:
    if device.type != "cuda":
        return torch.default_generator
    torch.cuda.init()
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.cuda.default_generators[index]


def defaults_in_use() -> list[torch.Generator]:
    """The host's, and the current accelerator's if this process has started it."""
    started = [default_generator(torch.device("cuda"))] if torch.cuda.is_initialized() else []
    return [torch.default_generator, *started]


def generator_of(call: Call) -> torch.Generator:
    """The generator that `call` would draw from, if it draws."""
    given = next(leaves((call.args, call.kwargs), torch.Generator), None)
    if given is not None:
        return given
    device = call.kwargs.get("device") or next((o.spec.device for o in call.operands), None)
    return default_generator(device or torch.device("cpu"))


def fingerprint(generator: torch.Generator) -> bytes:
    return generator.get_state().numpy().tobytes()


def has_been_set(generator: torch.Generator, state: bytes) -> bool:
    """Whether it has left that `fingerprint`, other than by what another thread may have drawn."""
    now = fingerprint(generator)
    return now != state and (threading.active_count() == 1 or now[:_SEED] != state[:_SEED])


def set_state(generator: torch.Generator, state: bytes) -> None:
    """Takes a `fingerprint`."""
    generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def save(generator: torch.Generator) -> torch.Generator:
    """In a CUDA graph each replay draws anew, so there is no state: it gives `generator` itself."""
    is_recorded = generator.device.type == "cuda" and compat.in_cuda_graph()
    return generator if is_recorded else generator.clone_state()


def has_moved(generator: torch.Generator, saved: torch.Generator) -> bool:
    """Whether it has drawn since `saved`. Reading the CPU's state would allocate 5 KB of the
    budget, so the next numbers of each are compared, with the normal ones that it holds back."""
    if generator.device.type != "cpu":
        return fingerprint(generator) != fingerprint(saved)

    def next_numbers(copy: torch.Generator) -> list[float]:
        single, double = (
            torch.empty(3, dtype=t, device="cpu") for t in (torch.float, torch.double)
        )
        return single.normal_(generator=copy).tolist() + double.normal_(generator=copy).tolist()

    return next_numbers(generator.clone_state()) != next_numbers(saved.clone_state())


@contextlib.contextmanager
def kept(generator: torch.Generator) -> Iterator[None]:
    """Put the generator back as it was on exit."""
    saved = save(generator)
    try:
        yield
    finally:
        generator.set_state(saved.get_state())


def draw(
    source: torch.Generator,
    saved: torch.Generator,
    op: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Run `op` for the first time, from the state that has just been `saved`.

    A thread that loads data may draw from the host's generator at any moment. So `op` draws from a
    copy, and `source` follows that copy unless it has moved on meanwhile.
    """
    if (private := _with_generator(source, op, args, kwargs)) is None:
        return op(*args, **kwargs)
    before, copy = fingerprint(saved), saved.clone_state()
    returned = private(*args, **kwargs | {"generator": copy})
    if fingerprint(source) != before:  # Or the next operator would draw most of the same bits.
        copy.manual_seed(int(torch.empty((), dtype=torch.int64).random_(generator=source)))
    source.set_state(copy.get_state())
    return returned


def replay(
    source: torch.Generator,
    saved: torch.Generator,
    op: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Run `op` with `source` in the state of `saved`."""
    if saved is source:
        raise RuntimeError(
            f"The plan recomputes {op}, which may draw random numbers, and a CUDA graph cannot "
            "draw the same ones twice. Give a budget or a policy that keeps its result, or run "
            "this step outside torch.cuda.graph."
        )
    if (private := _with_generator(source, op, args, kwargs)) is not None:
        return private(*args, **kwargs | {"generator": saved.clone_state()})
    with kept(source):
        source.set_state(saved.get_state())
        return op(*args, **kwargs)


def _with_generator(source: torch.Generator, op: Any, args: Any, kwargs: Any) -> Any:
    """If `op` would draw from the host's shared generator, its overload that takes another."""
    is_aten = isinstance(op, compat.OpOverload) and op.namespace == "aten"
    is_shared = source.device.type == "cpu" and kwargs.get("generator") is None
    return _overload_with_generator(op, len(args)) if is_aten and is_shared else None


@functools.lru_cache(maxsize=256)
def _overload_with_generator(op: compat.OpOverload, count: int) -> compat.OpOverload | None:
    """The generator has to be a keyword, and not among the `count` positional arguments."""

    def inputs(each: compat.OpOverload) -> list[tuple[str, str]]:
        arguments = compat.schema(each).arguments
        return [(a.name, str(a.type)) for a in arguments if a.name != "generator"]

    for other in (op, *compat.overloads(op.overloadpacket.__name__)):
        later = compat.schema(other).arguments[count:]
        if inputs(other) == inputs(op) and any(a.name == "generator" for a in later):
            return other
    return None
