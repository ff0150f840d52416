"""Real steps that leave no trace on the model, its inputs or the generators."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator

import torch

from autoremat import compat
from autoremat.compat.patches import confined
from autoremat.devices import randomness
from autoremat.engine.rehearsal.pilot import NothingSaved, Pilot
from autoremat.ir.spec import leaves
from autoremat.passes.capture import outputs as model_outputs
from autoremat.stream.request import Request


class Rehearsal:
    """Learns which tensors a call changes, from one plain forward pass that saves nothing."""

    @confined
    def __init__(self, request: Request, device: torch.device, is_sharded: bool = False) -> None:
        """A sharded step cannot stop after its forward pass, so it is watched to its end."""
        self._request, self._is_sharded = request, is_sharded
        self.seeds: list[torch.Tensor] = []
        self._generators = [*{torch.default_generator: 0, randomness.default_generator(device): 0}]
        try:
            returned = self._watch(saves=False)
        except NothingSaved:
            returned = self._watch(saves=True)
        if request.outputs is not None and not is_sharded:
            model_outputs.select(returned, request.outputs)

    def _watch(self, saves: bool) -> object:
        request, self.pilot = self._request, Pilot(saves)
        if self._is_sharded:
            self.pilot.protect(request.model.buffers())
        with self.undone(), contextlib.nullcontext() if self._is_sharded else self.pilot.watching():
            return self.step(request.run) if self._is_sharded else request.run()

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(torch.clear_autocast_cache)
            stack.callback(self.pilot.restore)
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
        if [seed.shape for seed in self.seeds] != [root.shape for root in roots]:
            self.seeds = [_seed(root) for root in roots]
        with compat.no_autocast():
            differentiate = _accumulated if self._is_sharded else torch.autograd.grad
            gradients = differentiate(roots, [*wanted.values()], self.seeds, allow_unused=True)
        return found | {f"gradient of {n}": g for n, g in zip(wanted, gradients, strict=True)}

    def state(self) -> dict[str, torch.Tensor]:
        generators = enumerate([*self._generators, *self.pilot.generators])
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
