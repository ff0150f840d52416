"""cuDNN's recurrent layers, as operators that a trace can see.

`torch.lstm` and its like compare the weights' addresses, and keep their dropout's state in a cache
of their own. Traced, they would fail, or leave a tensor without data in that cache.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from autoremat import compat
from autoremat.values.errors import CaptureError

_MODES = {"rnn_relu": 0, "rnn_tanh": 1, "lstm": 2, "gru": 3}
_STATES: dict[torch.device, torch.Tensor] = {}
"""torch's own dropout state on each device, as last seen."""


def uses_cudnn(name: str, args: Sequence[Any]) -> bool:
    return name in _MODES and args[0].is_cuda and torch.backends.cudnn.enabled


def run(name: str, args: Sequence[Any]) -> tuple[torch.Tensor, ...]:
    """What `torch.<name>(*args)` gives, with the weights gathered into one block at each call."""
    x, hidden, weights, has_biases, layers, dropout, train, both_ways, batch_first = args
    is_packed = not isinstance(has_biases, bool)
    if is_packed or torch.is_autocast_enabled("cuda") or not torch.cudnn_is_acceptable(x):
        raise CaptureError("runs a recurrent layer on packed sequences, or in mixed precision")
    h, c = hidden if name == "lstm" else (hidden, None)
    width = (h if c is None else c).shape[2]
    projected = h.shape[2] if h.shape[2] != width else 0
    state = _dropout_state(x.detach(), dropout) if train and dropout else None
    per_layer = (4 if has_biases else 2) + bool(projected)
    sizes = _MODES[name], width, projected, layers
    options: tuple[Any, ...] = batch_first, dropout, train, both_ways, [], state
    results = torch.ops.aten._cudnn_rnn(x, weights, per_layer, None, h, c, *sizes, *options)
    if state is not None:
        _keep_dropout_state(state)
    return tuple(results[: 2 if c is None else 3])


class _Found(Exception):
    pass


class _StateFinder(compat.TorchDispatchMode):
    state: torch.Tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.rnn_tanh.input:
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args)
        if func is not torch.ops.aten._cudnn_rnn.default:
            return func(*args, **(kwargs or {}))
        self.state = args[-1]
        raise _Found


@torch.library.custom_op("autoremat::rnn_dropout_state", mutates_args=())
def _dropout_state(like: torch.Tensor, dropout: float) -> torch.Tensor:
    """A copy of what torch would pass to a layer now, so that a rerun can start from it too."""
    x, block, finder = like.new_empty(1, 1, 1), like.new_empty(64), _StateFinder()
    weights = [block[0:1, None], block[1:2, None], block[2:3], block[3:4]]
    try:
        with finder:
            torch.rnn_tanh(x, x, weights, True, 1, dropout, True, False, False)
    except _Found:
        _STATES[like.device] = finder.state
        return finder.state.clone()
    raise RuntimeError("torch.rnn_tanh did not use cuDNN")


@torch.library.custom_op("autoremat::rnn_keep_dropout_state", mutates_args=())
def _keep_dropout_state(state: torch.Tensor) -> None:
    """Has the next layer go on from where this one has left its copy."""
    _STATES[state.device].copy_(state)
