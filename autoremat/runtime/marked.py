"""`recompute` and `no_recompute`, for marking regions in model code.

Under a stream a region is only a mark for the planner. In eager PyTorch, `torch.utils.checkpoint`
drops what a region saves and replays it. Each region also has a log of the marked calls in it,
written by the first run, from which a replay takes the kept results.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from autoremat import compat
from autoremat.devices import HOST
from autoremat.ir.spec import leaves
from autoremat.passes.capture.exits import modified_error
from autoremat.stream.stream import Stream, current

T = TypeVar("T")
Arguments = tuple[Any, ...]
States = dict[torch.Generator, torch.Tensor]

_local = threading.local()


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
    return _run_region(fn, args, kwargs)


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
    return _run_kept(fn, args, kwargs)


def _stream() -> Stream | None:
    return None if torch.compiler.is_compiling() else current()


def _check(name: str, fn: object) -> None:
    if not callable(fn):
        raise TypeError(
            f"{name} takes a function and its arguments, not a {type(fn).__name__}: write "
            f"{name}(block, x) in place of {name}(block(x))."
        )


@dataclass
class _Log:
    """The marked calls of one region, in the order of its first run."""

    entries: list[_Log | _Kept] = field(default_factory=list)
    generators: States = field(default_factory=dict)
    """The model's own generators that the region draws from, as they were before it did."""
    is_written: bool = False


class _Reader:
    """One run of one region."""

    def __init__(self, log: _Log) -> None:
        self.log, self._entries = log, iter(log.entries)

    def entry(self, kind: type[Any]) -> Any:
        """For the next marked call: a new one in the first run, and that same one in a replay."""
        if not self.log.is_written:
            self.log.entries.append(kind())
            return self.log.entries[-1]
        if not isinstance(entry := next(self._entries, None), kind):
            raise checkpoint.CheckpointError(
                "A region of autoremat.recompute made other marked calls in its replay than in its "
                "first run. It must do the same both times, whatever has changed in between."
            )
        return entry


@compat.hidden_from_dynamo
def _run_region(fn: Callable[..., Any], args: Arguments, kwargs: dict[str, Any]) -> Any:
    outer = _reader()
    log = _Log() if outer is None else outer.entry(_Log)
    # The closure holds no tensor argument, since a region around this one may drop it.
    given: dict[Any, Any] = dict([*enumerate(args), *kwargs.items()])
    slots = [key for key, value in given.items() if isinstance(value, torch.Tensor)]
    others = {key: None if key in slots else value for key, value in given.items()}
    count, is_first = len(args), True

    def run(*tensors: torch.Tensor) -> Any:
        nonlocal is_first
        filled = others | dict(zip(slots, tensors, strict=False))
        positional = [filled.pop(index) for index in range(count)]
        with contextlib.ExitStack() as stack:
            stack.enter_context(_reading(_Reader(log)))
            if not log.is_written:
                stack.enter_context(_GeneratorWatch(log.generators))
            elif not is_first:
                stack.enter_context(_rewound(log.generators))
                stack.enter_context(_statistics_restored())
            is_first = False
            result = fn(*positional, **filled)
        log.is_written = True
        return result

    # Nested tensors are passed too, so that their device's generator is replayed.
    tensors = [*(given[key] for key in slots), *leaves(others, torch.Tensor)]
    return checkpoint.checkpoint(run, *tensors, use_reentrant=False)


@compat.hidden_from_dynamo
def _run_kept(fn: Callable[..., Any], args: Arguments, kwargs: dict[str, Any]) -> Any:
    reader = _reader()
    if reader is None:
        return fn(*args, **kwargs)
    kept, inputs = reader.entry(_Kept), list(leaves((args, kwargs), torch.Tensor))
    if reader.log.is_written:
        return kept.again(lambda: fn(*args, **kwargs), inputs)
    return kept.first(lambda: fn(*args, **kwargs), inputs, reader.log.generators)


class _Kept:
    """One call of `no_recompute`."""

    def first(self, call: Callable[[], Any], inputs: list[torch.Tensor], generators: States) -> Any:
        versions = list(map(compat.version, inputs))
        saved: list[_Saved] = []

        def pack(tensor: torch.Tensor) -> _Saved:
            saved.append(_Saved(tensor))
            return saved[-1]

        with _reading(None), torch.autograd.graph.saved_tensors_hooks(pack, _Saved.unpack):
            result = call()
        self._is_stale = versions != list(map(compat.version, inputs))
        found = (None if self._is_stale else one.leave_to_region(inputs) for one in saved)
        self._recomputed = [index for index in found if index is not None]
        saved.clear()  # Autograd keeps `pack`, and with it this list, until the last node has run.
        self._versions: list[tuple[torch.Tensor, int]] = []
        self._result = _mapped(result, self._remember)
        self._skip_draws = _draws_restorer([*inputs, *(t for t, _ in self._versions)], generators)
        return result

    def again(self, call: Callable[[], Any], inputs: list[torch.Tensor]) -> Any:
        if self._is_stale or any(compat.version(t) != version for t, version in self._versions):
            warnings.warn(
                "A tensor that autoremat.no_recompute takes or returns is changed in place, so the "
                "call has to run again after all. Use the operator that is not in place.",
                stacklevel=1,
            )
            with _reading(None), torch.autograd.graph.saved_tensors_hooks(_nothing, _nothing):
                result = call()
        else:
            self._skip_draws()
            result = _mapped(self._result, lambda t: t.detach().requires_grad_(t.requires_grad))
        for index in self._recomputed:
            _give_to_region(inputs[index])
        return result

    def _remember(self, tensor: torch.Tensor) -> torch.Tensor:
        alias = tensor.detach().requires_grad_(tensor.requires_grad)
        self._versions.append((alias, compat.version(alias)))
        return alias


class _Saved:
    """A tensor that a kept call saved: held here, unless the region can make it again."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor: torch.Tensor | None = tensor.detach()
        self._version = compat.version(tensor)

    def leave_to_region(self, inputs: Sequence[torch.Tensor]) -> int | None:
        """The position of the input that it is a view of, if there is one."""
        tensor = self._tensor
        assert tensor is not None
        index = next((n for n, other in enumerate(inputs) if _is_view(tensor, other)), None)
        if index is not None:
            offset = tensor.storage_offset() - inputs[index].storage_offset()
            self._tensor, self._view = None, (tensor.shape, tensor.stride(), offset)
            self._receipt = _give_to_region(inputs[index])
        return index

    def unpack(self) -> torch.Tensor:
        if self._tensor is None:
            [base], (shape, stride, offset) = self._receipt.grad_fn.saved_tensors, self._view
            return base.detach().as_strided(shape, stride, base.storage_offset() + offset)
        if compat.version(self._tensor) != self._version:
            raise modified_error(self._tensor, self._version)
        return self._tensor


class _Save(torch.autograd.Function):
    """Saves a tensor under the hooks of the region. Its backward never runs."""

    @staticmethod
    def forward(context: Any, anchor: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(tensor)
        return anchor.clone()


def _give_to_region(tensor: torch.Tensor) -> Any:
    """An empty tensor whose node has saved `tensor`. In torch 2.11 the node goes with it."""
    with torch.enable_grad():
        return _Save.apply(torch.empty(0, requires_grad=True), tensor.detach())


def _is_view(tensor: torch.Tensor, of: torch.Tensor) -> bool:
    def is_plain(t: torch.Tensor) -> bool:
        is_dense = type(t) is torch.Tensor and t.layout == torch.strided and not t.is_nested
        return is_dense and t.numel() > 0 and not (t.is_conj() or t.is_neg() or t.is_meta)

    if not (is_plain(tensor) and is_plain(of)) or tensor.dtype != of.dtype:
        return False
    return tensor.untyped_storage().data_ptr() == of.untyped_storage().data_ptr()


def _draws_restorer(tensors: Sequence[torch.Tensor], generators: States) -> Callable[[], None]:
    """Sets the generators as they are now, so that skipping a kept call shifts no later draw."""
    kind = next((t.device.type for t in tensors if t.device != HOST and not t.is_meta), None)
    own = [tensor for tensor in tensors if tensor.device.type == kind]
    devices = checkpoint.get_device_states(*own) if own else None
    states = {g: g.get_state() for g in (torch.default_generator, *generators)}

    def restore() -> None:
        if devices is not None:
            checkpoint.set_device_states(*devices, device_type=kind)
        for generator, state in states.items():
            generator.set_state(state)

    return restore


class _GeneratorWatch(TorchFunctionMode):
    """Notes the state of each generator that a call is given, before its first draw."""

    def __init__(self, states: States) -> None:
        super().__init__()
        self._states = states

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        generator = kwargs.get("generator") if kwargs else None
        if isinstance(generator, torch.Generator) and generator not in self._states:
            self._states[generator] = generator.get_state()
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def _rewound(states: States) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for generator, state in states.items():
            stack.callback(generator.set_state, generator.get_state())
            generator.set_state(state)
        yield


@contextlib.contextmanager
def _statistics_restored() -> Iterator[None]:
    """A norm's running statistics must move once a step, so a replay gets copies to move."""
    thread = threading.get_ident()
    with contextlib.ExitStack() as stack:

        def lend_copies(module: nn.Module, _: Any) -> None:
            if getattr(module, "track_running_stats", False) and threading.get_ident() == thread:
                for name, buffer in module.named_buffers(recurse=False):
                    stack.callback(setattr, module, name, buffer)
                    setattr(module, name, buffer.clone())

        stack.callback(nn.modules.module.register_module_forward_pre_hook(lend_copies).remove)
        yield


def _reader() -> _Reader | None:
    return getattr(_local, "reader", None)


@contextlib.contextmanager
def _reading(reader: _Reader | None) -> Iterator[None]:
    outer, _local.reader = _reader(), reader
    try:
        yield
    finally:
        _local.reader = outer


def _mapped(tree: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A copy of `tree` with the same types, and its tensors changed."""
    if isinstance(tree, torch.Tensor):
        return change(tree)
    if isinstance(tree, list | tuple):
        branches = [_mapped(branch, change) for branch in tree]
        return type(tree)(*branches) if hasattr(tree, "_fields") else type(tree)(branches)
    if isinstance(tree, dict):
        tree = copy.copy(tree)
        for key in list(tree):
            tree[key] = _mapped(tree[key], change)
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        tree = copy.copy(tree)
        for name in (f.name for f in dataclasses.fields(tree)):
            object.__setattr__(tree, name, _mapped(getattr(tree, name), change))
    return tree


def _nothing(_: Any) -> Any:
    return None
