"""Derivatives that run with the watcher off, as under any mode they would round differently."""

from __future__ import annotations

import functools
from typing import Any

import torch

from autoremat.compat import live
from autoremat.ir.operators import Observed

_MARK = "autoremat.unwatched"
_COPIES, _INDEX_BYTES = 6, 29
"""For each number of the operand. The most measured was `cumprod`'s, with zeros, in torch 2.11."""


def need(operand: torch.Tensor) -> int:
    return operand.numel() * (_COPIES * operand.element_size() + _INDEX_BYTES)


def is_marked(node: Any) -> bool:
    return node.name().startswith(live.MODE_SENSITIVE_NODES) and _MARK in node.metadata


def mark(watcher: Any, node: Any, nbytes: int, pool: int) -> None:
    """What the node allocates cannot be seen, so `nbytes` are set aside while it runs."""
    node.metadata[_MARK] = True
    starts: list[int] = []
    node.register_prehook(functools.partial(_before, watcher, nbytes, pool, starts))
    node.register_hook(functools.partial(_after, watcher, nbytes, pool, starts))


def _before(watcher: Any, nbytes: int, pool: int, starts: list[int], given: Any) -> None:
    watcher.on_backward()
    with watcher.lock:
        watcher.versions.count_gradients(given)
        watcher.store.before_use(nbytes, pool, is_guess=True)
        watcher.store.live[pool] += nbytes
        if watcher.store.recorder is not None:
            starts.append(watcher.store.recorder.next_number())
    live.leave_for_this_node(watcher)


def _after(watcher: Any, nbytes: int, pool: int, starts: list[int], made: Any, _: Any) -> None:
    with watcher.lock:
        watcher.store.live[pool] -= nbytes
        if (recorder := watcher.store.recorder) is not None and starts:
            stop = recorder.next_number()
            recorder.add(Observed("derivative"))
            recorder.reserve(nbytes, starts.pop(), stop, "a derivative that is not watched")
        watcher.versions.count_gradients(made)
