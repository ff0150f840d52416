"""Derivatives that run with the watcher off, as under any mode they would round differently."""

from __future__ import annotations

import functools
from typing import Any

import torch

from autoremat.compat import live
from autoremat.planner.problem import Op

_MARK = "autoremat.unwatched"
_COPIES, _INDEX_BYTES = 6, 12
"""For each number of the operand. The most measured was `cumprod`'s, with zeros: 6 and 11."""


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
        watcher.count_gradients(given)
        watcher.note_use(nbytes, pool, is_guess=True)
        watcher.store.live[pool] += nbytes
        if watcher.recorder is not None:
            starts.append(len(watcher.recorder.recording.events))
    live.leave_for_this_node(watcher)


def _after(watcher: Any, nbytes: int, pool: int, starts: list[int], made: Any, _: Any) -> None:
    with watcher.lock:
        watcher.store.live[pool] -= nbytes
        watcher.record(Op("derivative", 0.0, recomputable=False, pool=pool), (), (), False)
        if watcher.recorder is not None and starts:
            stop = len(watcher.recorder.recording.events) - 1
            watcher.recorder.reserve(nbytes, starts.pop(), stop, "a derivative that is not watched")
        watcher.count_gradients(made)
