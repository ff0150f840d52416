"""Watches a real forward pass: what it overwrites, what it saves, and whether data sets shapes."""

from __future__ import annotations

import collections
import contextlib
import itertools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from autoremat import compat, devices
from autoremat.compat.patches import patched
from autoremat.devices import randomness
from autoremat.engine.rehearsal.edits import Edits
from autoremat.ir import operators
from autoremat.ir.spec import leaves
from autoremat.passes.capture.python.observer import Observer

_ROUTERS = frozenset({"argmax", "argmin", "max", "multinomial", "sort", "topk"})
_INDEXERS = frozenset({"index", "index_put", "index_put_"})


class NothingSaved(RuntimeError):
    """The forward pass runs a backward of its own, so it has to be watched with `saves`."""


class Pilot(compat.TorchDispatchMode):
    """Unless it `saves` for a backward pass, it runs in about the memory of inference."""

    supports_higher_order_operators = True

    def __init__(self, observer: Observer, device: torch.device, saves: bool) -> None:
        super().__init__()
        self._observer, self._device, self._saves = observer, device, saves
        self._fresh: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._counted: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._tensors: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._states: list[tuple[torch.Generator, torch.Generator]] = []
        self._edits = Edits(self._is_old, lambda tensor: self._note_write(id(tensor)))
        self._running: list[nn.Module] = []
        self._finished: dict[object, set[nn.Module]] = collections.defaultdict(set)
        """The modules that have run, by the id and by the storage of each of their tensors."""
        self.outdated: set[nn.Module] = set()
        """Modules that cannot rerun, since a weight or buffer was overwritten after they ran."""
        self._selected = self._offered = 0
        self._routes = False
        self.saved_bytes = 0
        self.has_dynamic_shapes = saves
        """Such a module stays whole, as must one that differentiates its own children."""

    @property
    def is_repeatable(self) -> bool:
        return not (self._tensors or self._states or self._saves or self._edits.has_changed)

    @property
    def generators(self) -> list[torch.Generator]:
        return [generator for generator, _ in self._states]

    @property
    def growth(self) -> float:
        """How many times more it could save, on other data.

        A router sends every token to a fixed number of experts, so only the split varies. A mask
        could let everything through.
        """
        return 1.0 if self._routes or not self._offered else self._offered / max(self._selected, 1)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        def call(call_module: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if not self._observer.is_active:
                return call_module(module, *args, **kwargs)
            self._running.append(module)
            try:
                return call_module(module, *args, **kwargs)
            finally:
                self._note_finished(self._running.pop())

        with (
            patched(*compat.MODULE_CALL, call),
            torch.autograd.graph.saved_tensors_hooks(self._count, _unpack),
            self._edits,
            self,
        ):
            yield

    def protect(self, tensors: Iterable[torch.Tensor]) -> None:
        """Have `restore` put these back, whether or not a write to them is seen."""
        self._tensors += [(compat.unversioned(t), t.detach().clone()) for t in tensors]

    def restore(self) -> None:
        """Put back the tensors and generators from before the pass."""
        self._edits.undo()
        for tensor, copy in reversed(self._tensors):
            tensor.copy_(copy)
        for generator, saved in reversed(self._states):
            generator.set_state(saved.get_state())

    def __torch_dispatch__(
        self, func: compat.OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with self._observer.paused():
            if not isinstance(func, compat.OpOverload):  # Such as cond, which may change nothing.
                return func(*args, **kwargs)
            if operators.is_collective(func):
                raise NotImplementedError(
                    f"autoremat cannot plan {self._observer.origin()}: it runs a collective. "
                    "DistributedDataParallel works, but communication inside a forward does not."
                )
            for tensor in _dense(operators.written(func, args, kwargs)):
                self._note_write(tensor.untyped_storage())
                if self._is_old(tensor):
                    self._edits.save(tensor)  # The operator may resize it.
                    self._tensors.append((compat.unversioned(tensor), tensor.detach().clone()))
            for generator in leaves((args, kwargs), torch.Generator):
                self._states.append((generator, randomness.save(generator)))
            returned = func(*args, **kwargs)
            old = [] if func is torch.ops.aten.lift_fresh.default else _dense((args, kwargs))
            storages = {tensor.untyped_storage() for tensor in _dense(returned)}
            self._fresh.update(storages - {tensor.untyped_storage() for tensor in old})
            self._note_shapes(func, args, kwargs)
            return returned

    def _is_old(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage() not in self._fresh

    def _note_finished(self, module: nn.Module) -> None:
        with self._observer.paused(), compat.no_torch_function():
            own = itertools.chain(module.parameters(recurse=False), module.buffers(recurse=False))
            for tensor in _dense(list(own)) if torch.is_grad_enabled() else ():
                self._finished[id(tensor)].add(module)
                self._finished[tensor.untyped_storage()].add(module)

    def _note_write(self, target: object) -> None:
        self.outdated |= self._finished.get(target, set()) - set(self._running)

    def _note_shapes(self, op: compat.OpOverload, args: Sequence[Any], kwargs: Any) -> None:
        name = operators.name(op)
        self._routes |= name in _ROUTERS
        masks = [t for t in _dense(args[1:2]) if t.dtype == torch.bool and name in _INDEXERS]
        masks += args[:1] if name == "nonzero" else args[1:2] if name == "masked_select" else []
        self._offered += sum(mask.numel() for mask in masks)
        self._selected += sum(int(mask.count_nonzero()) for mask in masks)
        is_tagged = operators.has_tag(op, torch.Tag.dynamic_output_shape) and name not in _INDEXERS
        # Tokens that are sorted by expert are split at counts that Python has read.
        is_split = self._routes and name == "split_with_sizes"
        self.has_dynamic_shapes |= bool(masks) or is_split or (is_tagged and name != "one_hot")

    def _count(self, tensor: torch.Tensor) -> torch.Tensor | None:
        with self._observer.paused():
            for storage in (
                t.untyped_storage() for t in _dense(tensor) if t.device == self._device
            ):
                if storage in self._fresh and storage not in self._counted:
                    self._counted.add(storage)
                    self.saved_bytes += devices.of(self._device).footprint(storage.nbytes())
            return tensor.detach() if self._saves else None


def _unpack(saved: torch.Tensor | None) -> torch.Tensor:
    if saved is None:
        raise NothingSaved("a backward pass went through a trial run that autoremat made")
    return saved


def _dense(tree: Any) -> list[torch.Tensor]:
    return [tensor for tensor in leaves(tree, torch.Tensor) if tensor.layout == torch.strided]
