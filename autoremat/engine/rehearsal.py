"""Real steps that leave no trace on the model, its inputs or the generators."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from autoremat import compat
from autoremat.compat import live
from autoremat.compat.patches import confined
from autoremat.devices import randomness
from autoremat.ir import operators
from autoremat.ir.spec import leaves
from autoremat.passes.capture import outputs as model_outputs
from autoremat.stream.request import Request

_EDITS = {
    *("__set__", "register_hook", "register_post_accumulate_grad_hook", "requires_grad_"),
    *("as_strided_", "resize_", "resize_as_", "set_", "squeeze_", "t_", "unsqueeze_"),
}
"""Methods that change a tensor object rather than its memory, unseen by the dispatcher."""


class Rehearsal:
    """Learns which tensors a call changes, from one plain forward pass that saves nothing."""

    @confined
    def __init__(self, request: Request, device: torch.device, is_sharded: bool = False) -> None:
        """A sharded step cannot stop after its forward pass, so it is watched to its end."""
        self._request, self._is_sharded = request, is_sharded
        self._seeds: list[torch.Tensor] = []
        self._generators = [*{torch.default_generator: 0, randomness.default_generator(device): 0}]
        try:
            returned = self._watch(saves=False)
        except _NothingSaved:
            returned = self._watch(saves=True)
        if request.outputs is not None and not is_sharded:
            model_outputs.select(returned, request.outputs)

    def _watch(self, saves: bool) -> object:
        """Unless it `saves` for a backward pass, it runs in about the memory of inference."""
        request, self._log = self._request, _UndoLog()
        if self._is_sharded:
            self._log.protect(request.model.buffers())
            with self.undone():
                return self.step(request.run)
        pack = _detached if saves else lambda _: None
        hooks = torch.autograd.graph.saved_tensors_hooks(pack, _unpack)
        with self.undone(), hooks, _EditWatch(self._log), self._log:
            return request.run()

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(torch.clear_autocast_cache)
            stack.callback(self._log.restore)
            stack.enter_context(self._request.cut_off())
            stack.enter_context(self._request.snapshot().undone())
            for generator in self._generators:
                stack.enter_context(randomness.kept(generator))
            stack.enter_context(compat.without_tensor_hooks(self._differentiable().values()))
            stack.enter_context(torch.enable_grad())
            yield

    def step(self, forward: Callable[[], object]) -> dict[str, torch.Tensor | None]:
        """Differentiate as a training loop most likely would. Returns outputs and gradients."""
        wanted = self._differentiable()  # Before FSDP puts gathered weights in their place.
        returned = forward()
        if self._request.outputs is not None:
            returned = model_outputs.select(returned, self._request.outputs)
        roots = model_outputs.likely_roots(returned)
        found: dict[str, torch.Tensor | None] = {f"output {i}": r for i, r in enumerate(roots)}
        if not roots or not wanted:
            return found
        if [seed.shape for seed in self._seeds] != [root.shape for root in roots]:
            self._seeds = [_seed(root) for root in roots]
        with compat.no_autocast():
            differentiate = _accumulated if self._is_sharded else torch.autograd.grad
            gradients = differentiate(roots, [*wanted.values()], self._seeds, allow_unused=True)
        return found | {f"gradient of {n}": g for n, g in zip(wanted, gradients, strict=True)}

    def state(self) -> dict[str, torch.Tensor]:
        generators = enumerate([*self._generators, *(each for each, _ in self._log.draws)])
        buffers = {f"buffer {name}": b for name, b in self._request.model.named_buffers()}
        return buffers | {f"generator {i}": generator.get_state() for i, generator in generators}

    def _differentiable(self) -> dict[str, torch.Tensor]:
        request = self._request
        given = enumerate(leaves((request.args, request.kwargs), torch.Tensor))
        inputs = ((f"input {index}", tensor) for index, tensor in given)
        named = itertools.chain(request.model.named_parameters(), inputs)
        return {name: tensor for name, tensor in named if tensor.requires_grad}


def _accumulated(
    roots: list[torch.Tensor], wanted: list[torch.Tensor], seeds: list[torch.Tensor], **_: bool
) -> list[torch.Tensor | None]:
    """As `torch.autograd.grad`, for FSDP, which writes each `grad` itself."""
    earlier = [tensor.grad for tensor in wanted]
    try:
        for tensor in wanted:
            tensor.grad = None
        torch.autograd.backward(roots, seeds)
        return [tensor.grad for tensor in wanted]
    finally:
        for tensor, gradient in zip(wanted, earlier, strict=True):
            tensor.grad = gradient


def _seed(root: torch.Tensor) -> torch.Tensor:
    """Not all ones, which a final normalisation would turn into no gradient at all."""
    seed = torch.ones_like(root)
    if root.dim():
        seed[..., ::2] = -0.5
    return seed


class _UndoLog(live.QuickMode):
    """Watches a real forward pass, and keeps what that overwrites, so that it can be put back."""

    def __init__(self) -> None:
        super().__init__()
        self._fresh: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._objects: dict[int, Callable[[], None]] = {}
        self.draws: list[tuple[torch.Generator, torch.Generator]] = []
        """Each generator that an operator was given, and its state before that."""

    def protect(self, tensors: Iterable[torch.Tensor]) -> None:
        """Have `restore` put their data back, whether or not a write to them is seen."""
        self._copies += [(compat.unversioned(t), t.detach().clone()) for t in tensors]

    def protect_object(self, tensor: torch.Tensor) -> None:
        """Have `restore` undo such changes as `weight.data = ...`."""
        if id(tensor) not in self._objects and tensor.is_leaf and self._is_old(tensor):
            self._objects[id(tensor)] = _restorer(tensor)

    def restore(self) -> None:
        for restore_object in self._objects.values():
            restore_object()
        for tensor, copy in reversed(self._copies):
            tensor.copy_(copy)
        for generator, saved in reversed(self.draws):
            generator.set_state(saved.get_state())

    def __torch_dispatch__(
        self, func: compat.OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with compat.no_torch_function():
            for tensor in filter(self._is_old, _dense(operators.written(func, args, kwargs))):
                self.protect_object(tensor)  # The operator may resize it.
                self.protect([tensor])
            for generator in leaves((args, kwargs), torch.Generator):
                self.draws.append((generator, randomness.save(generator)))
            returned = func(*args, **kwargs)
            old = [] if func is torch.ops.aten.lift_fresh.default else _dense((args, kwargs))
            storages = {tensor.untyped_storage() for tensor in _dense(returned)}
            self._fresh.update(storages - {tensor.untyped_storage() for tensor in old})
            return returned

    def _is_old(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage() not in self._fresh


class _EditWatch(TorchFunctionMode):
    """Tells the log of each tensor that one of `_EDITS` is about to change."""

    def __init__(self, log: _UndoLog) -> None:
        super().__init__()
        self._log = log

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        tensor = args[0] if args and getattr(func, "__name__", "") in _EDITS else None
        if isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided:
            with compat.without_modes():
                self._log.protect_object(tensor)
        return func(*args, **(kwargs or {}))


def _restorer(leaf: torch.Tensor) -> Callable[[], None]:
    """Gives the leaf its present `data`, `requires_grad` and `grad` again, and no newer hooks."""
    data, requires_grad, grad = compat.unversioned(leaf), leaf.requires_grad, leaf.grad
    keys = {key for hooks in _hooks(leaf) for key in hooks}

    def restore() -> None:
        if not leaf.is_leaf:
            return
        if not leaf.is_set_to(data) or leaf.requires_grad != requires_grad or leaf.grad is not grad:
            leaf.data = data
            leaf.requires_grad_(requires_grad).grad = grad
        for hooks in _hooks(leaf):
            for key in hooks.keys() - keys:
                del hooks[key]

    return restore


def _hooks(tensor: torch.Tensor) -> list[dict[int, Any]]:
    return [compat.tensor_hooks(tensor) or {}, compat.accumulation_hooks(tensor) or {}]


class _NothingSaved(RuntimeError):
    """The forward pass runs a backward of its own, so it has to be watched with `saves`."""


def _detached(tensor: torch.Tensor) -> torch.Tensor:
    with compat.no_torch_function():
        return tensor.detach()


def _unpack(saved: torch.Tensor | None) -> torch.Tensor:
    if saved is None:
        raise _NothingSaved("a backward pass went through a trial run that autoremat made")
    return saved


def _dense(tree: Any) -> list[torch.Tensor]:
    return [tensor for tensor in leaves(tree, torch.Tensor) if live.is_dense(tensor)]
