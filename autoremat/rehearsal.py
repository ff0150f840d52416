"""Real steps that leave no trace on the model, its inputs or the generators."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from autoremat.passes import compat, operators, randomness, template
from autoremat.passes.capture import Request
from autoremat.passes.observer import Observer
from autoremat.passes.spec import leaves
from autoremat.passes.state import Reads


class Rehearsal:
    """Learns what the call changes from one plain forward pass that saves no activations."""

    def __init__(self, request: Request, device: torch.device) -> None:
        self._request, self._reads = request, Reads()
        self._seeds: list[torch.Tensor] = []
        self._generators = [*{torch.default_generator, randomness.default_generator(device)}]
        self._backup = backup = _Backup()
        snapshot = request.model_snapshot(self._reads).add(request.args, request.kwargs)
        observer = Observer(self._reads, snapshot, strict=False)
        backup.observer = observer
        with (
            self.undone(),
            snapshot.undone(),
            torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda nothing: nothing),
            backup,
        ):
            observer.run(lambda: request.forward(*request.args, **request.kwargs))

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        snapshot = self._request.model_snapshot(self._reads)
        snapshot.add(self._request.args, self._request.kwargs)
        with contextlib.ExitStack() as stack:
            stack.callback(self._backup.restore)
            stack.enter_context(snapshot.undone())
            for generator in self._generators:
                stack.enter_context(randomness.kept(generator))
            for parameter in self._request.model.parameters():
                hooks = compat.tensor_hooks(parameter)
                if hooks:
                    stack.callback(hooks.update, dict(hooks))
                    hooks.clear()
            stack.enter_context(torch.enable_grad())
            yield
        torch.clear_autocast_cache()

    def step(self, forward: Callable[..., Any]) -> dict[str, torch.Tensor | None]:
        """Differentiate as a training loop most likely would. Returns outputs and gradients."""
        request = self._request
        returned = forward(*request.args, **request.kwargs)
        if request.outputs is not None:
            returned = template.select(returned, request.outputs)
        roots = template.likely_roots(returned)
        given = enumerate(leaves((request.args, request.kwargs), torch.Tensor))
        inputs = ((f"input {index}", tensor) for index, tensor in given)
        named = itertools.chain(request.model.named_parameters(), inputs)
        wanted = {name: tensor for name, tensor in named if tensor.requires_grad}
        found: dict[str, torch.Tensor | None] = {f"output {i}": r for i, r in enumerate(roots)}
        if not roots or not wanted:
            return found
        self._seeds = self._seeds or [_seed(root) for root in roots]
        with compat.no_autocast():
            gradients = torch.autograd.grad(
                roots, [*wanted.values()], self._seeds, allow_unused=True
            )
        return found | {f"gradient of {n}": g for n, g in zip(wanted, gradients, strict=True)}

    def state(self) -> dict[str, torch.Tensor]:
        generators = enumerate([*self._generators, *(g for g, _ in self._backup.generators)])
        buffers = {f"buffer {name}": b for name, b in self._request.model.named_buffers()}
        return buffers | {f"generator {i}": generator.get_state() for i, generator in generators}


class _Backup(compat.TorchDispatchMode):
    """Copies each tensor and generator from before the pass, just before it is first changed."""

    observer: Observer

    def __init__(self) -> None:
        super().__init__()
        self.generators: list[tuple[torch.Generator, torch.Generator]] = []
        self._tensors: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._fresh: set[int] = set()

    def __torch_dispatch__(
        self, func: compat.OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with self.observer.paused():
            for tensor in leaves(operators.written(func, args, kwargs), torch.Tensor):
                if tensor.untyped_storage().data_ptr() not in self._fresh:
                    self._tensors.append((tensor.data, tensor.clone()))
            for generator in leaves((args, kwargs), torch.Generator):
                self.generators.append((generator, randomness.save(generator)))
            returned = func(*args, **kwargs)
            old = _addresses((args, kwargs))
            self._fresh.update(address for address in _addresses(returned) if address not in old)
            return returned

    def restore(self) -> None:
        for tensor, copy in reversed(self._tensors):
            tensor.copy_(copy)
        for generator, saved in reversed(self.generators):
            generator.set_state(saved.get_state())


def _addresses(tree: Any) -> Collection[int]:
    dense = (t for t in leaves(tree, torch.Tensor) if t.layout == torch.strided)
    return {tensor.untyped_storage().data_ptr() for tensor in dense}


def _seed(root: torch.Tensor) -> torch.Tensor:
    """Not all ones, which a final normalisation would turn into no gradient at all."""
    seed = torch.ones_like(root)
    if root.dim():
        seed[..., ::2] = -0.5
    return seed
