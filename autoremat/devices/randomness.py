"""Saving and replaying random generators, so that a rerun draws what the first run drew."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from autoremat import compat
from autoremat.ir.spec import Call, leaves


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
    with kept(source):
        source.set_state(saved.get_state())
        return op(*args, **kwargs)
