"""One rank's part of a model, which can be traced but not run, and needs no process group.

The blocks are the entries of the model's largest list of modules. A pipeline stage has some of
them, tensor parallelism splits their linear layers, and each is a unit of FSDP.
"""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from autoremat import compat, devices
from autoremat.compat.fsdp import BufferSizes, Weight
from autoremat.devices import links
from autoremat.devices.placement import device_of
from autoremat.distributed.cluster import offline
from autoremat.distributed.fsdp.units import ShardedForward, Unit
from autoremat.ir import collectives
from autoremat.ir.spec import leaves
from autoremat.planning import optimizers
from autoremat.planning.options import Inputs, Options, split_inputs
from autoremat.values.layout import PipelineLayout


@dataclasses.dataclass(frozen=True)
class Degrees:
    """The sizes of a mesh's dimensions."""

    dp: int = 1
    tp: int = 1
    pp: int = 1


class RankModel:
    """A copy of the model's modules, cut down to one rank's share. The original is unchanged."""

    def __init__(
        self, model: nn.Module, options: Options, inputs: Inputs, degrees: Degrees, stage: int
    ) -> None:
        place = device_of(model, *split_inputs(inputs), meta_ok=options.hardware is not None)
        self._device, self._tp = devices.of(place, options.hardware), degrees.tp
        tensors = (*model.parameters(), *model.buffers())
        self.model = copy.deepcopy(model, {id(tensor): tensor for tensor in tensors})
        self._origins = {parameter: parameter for parameter in model.parameters()}
        """For each parameter that this rank holds, the original that it is a part of."""
        self._split: set[torch.Tensor] = set()
        """Those that tensor parallelism has split."""
        self._units: list[Unit] = []
        self._is_first, self._is_last = stage == 0, stage == degrees.pp - 1
        self._blocks = self._keep_stage(degrees.pp, stage)
        if degrees.tp > 1:
            self._parallelize(degrees.tp)
        if degrees.dp > 1:
            self._shard(degrees.dp)
        held = {self._origins[p]: p for p in self.model.parameters() if p in self._origins}
        self._options = dataclasses.replace(
            options,
            outputs=options.outputs if self._is_last else None,
            optimizer=options.optimizer and optimizers.on_rank(options.optimizer, held),
        )
        self._forward = self._add_hooks()

    def example(self, inputs: Inputs) -> offline.Example:
        try:
            return offline.example(self.model, self._options, inputs, self._forward, self._split)
        except RuntimeError as error:
            if self._tp == 1 or type(error) is not RuntimeError:
                raise
            raise ValueError(
                f"The model fails once its linear layers are split {self._tp} ways "
                f"({error}). Attention must take its number of heads from its tensors' shapes."
            ) from error

    def _add_hooks(self) -> Callable[..., Any]:
        """Returns the stage's forward, which relies on them."""
        forward: Callable[..., Any] = functools.partial(_until_output, self.model.forward)
        if self._units:
            anchor = nn.Parameter(torch.empty(0, device=self._device.place))
            forward = sharded = ShardedForward(forward, self._units, self._units[-1], anchor)
            for unit in self._units[:-1]:
                before, after = sharded.hooks[unit]
                unit.modules[0].register_forward_pre_hook(before, prepend=True, with_kwargs=True)
                unit.modules[0].register_forward_hook(after)
        if not self._is_first:
            receive = functools.partial(_receive, next(self.model.parameters()).is_meta)
            self._blocks[0].register_forward_pre_hook(receive, prepend=True)
        if not self._is_last:
            self._blocks[-1].register_forward_hook(_send)
        return forward

    def _keep_stage(self, stages: int, stage: int) -> list[nn.Module]:
        lists = (m for m in self.model.modules() if isinstance(m, nn.ModuleList | nn.Sequential))
        found = max(lists, key=lambda m: sum(p.numel() for p in m.parameters()), default=None)
        if found is None:
            raise ValueError(
                "mesh= needs a model whose blocks are in a ModuleList or a Sequential."
            )
        [own] = PipelineLayout(layers=len(found), pp=stages).chunks(stage)
        inside, is_owned = set(found.modules()), self._is_first
        for module in self.model.modules():
            is_owned = self._is_last if module is found else is_owned
            # The model still runs these, but nothing that the stage needs comes of it.
            absent = module.named_parameters(recurse=False) if module not in inside else ()
            for name, weight in [*absent] if not is_owned else ():
                stand_in = weight.new_zeros(()).expand(weight.shape)
                setattr(module, name, nn.Parameter(stand_in, requires_grad=False))
        for index in reversed(range(len(found))):
            if index not in own:
                del found[index]
        return list(found)

    def _parallelize(self, size: int) -> None:
        group = links.imagined(links.assumed_link(size, self._device))
        pairs = [pair for block in self._blocks for pair in _projections(block)]
        if not pairs:
            raise ValueError(
                "mesh= found no nn.Linear layers in the blocks that tensor parallelism could split."
            )
        for columns, row in pairs:
            for linear, dim in (*((column, 0) for column in columns), (row, 1)):
                if linear.weight.shape[dim] % size:
                    raise ValueError(f"tp={size} does not divide the features of {linear}.")
                for name, weight in [*linear.named_parameters()]:
                    if dim < weight.dim():
                        piece = weight.detach().chunk(size, dim)[0].clone()
                        self._split.add(self._replace([(linear, name)], weight, piece))
            for column in columns:
                column.register_forward_pre_hook(functools.partial(_sum_gradient, group))
            row.register_forward_hook(functools.partial(_sum_output, group))

    def _shard(self, size: int) -> None:
        taken: set[torch.Tensor] = set()
        for top in (*self._blocks, self.model):
            slots = collections.defaultdict(list)
            for module in top.modules():
                for name, weight in module.named_parameters(recurse=False):
                    if weight in self._origins and weight not in taken:
                        slots[weight].append((module, name))
            weights = [Weight(tuple(at), tuple(w.shape), w.dtype) for w, at in slots.items()]
            for weight, at in slots.items():
                taken.add(self._replace(at, weight, weight.new_empty(-(-weight.numel() // size))))
            sizes = [(self._device.footprint(w.nbytes), w.requires_grad) for w in slots]
            whole, trained = sum(n for n, _ in sizes), sum(n for n, learns in sizes if learns)
            buffers = BufferSizes(
                gathered=whole,
                gather_scratch=whole // size,
                after_forward=whole * (top is self.model),
                gradients=trained,
                accumulated=trained,
                reduce_input=trained,
                reduced=trained // size,
            )
            self._units.append(Unit([top], weights, self._device.place, buffers))

    def _replace(self, slots: Any, old: nn.Parameter, data: torch.Tensor) -> nn.Parameter:
        new = nn.Parameter(data, requires_grad=old.requires_grad)
        self._origins[new] = self._origins[old]
        for module, name in slots:
            setattr(module, name, new)
        return new


def _projections(block: nn.Module) -> Iterator[tuple[list[nn.Linear], nn.Linear]]:
    """In each module, the layers that read the hidden state and the last, which writes it."""
    for module in block.modules():
        linears = [child for child in module.children() if isinstance(child, nn.Linear)]
        if len(linears) > 1 and {c.in_features for c in linears[:-1]} == {linears[-1].out_features}:
            yield linears[:-1], linears[-1]


class _AllReduce(torch.autograd.Function):
    """Of the tensor, or else of its gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: str, is_forward: bool) -> torch.Tensor:
        ctx.group = None if is_forward else group
        return collectives.all_reduce(tensor, "sum", group) if is_forward else tensor

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:  # type: ignore[override]
        summed = collectives.all_reduce(gradient, "sum", ctx.group) if ctx.group else gradient
        return summed, None, None


def _sum_gradient(group: str, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return _AllReduce.apply(args[0], group, False), *args[1:]


def _sum_output(group: str, _: nn.Module, __: Any, output: torch.Tensor) -> Any:
    return _AllReduce.apply(output, group, True)


class _StageOutput(Exception):
    """Carries a stage's output past the rest of the model's forward."""


def _receive(is_meta: bool, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    shape, dtype, device = args[0].shape, args[0].dtype, "meta" if is_meta else args[0].device
    with compat.real_tensors():
        received = torch.zeros(shape, dtype=dtype, device=device, requires_grad=True)
    return received, *args[1:]


def _send(_: nn.Module, __: Any, output: Any) -> None:
    raise _StageOutput(next(leaves(output, torch.Tensor)))


def _until_output(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return forward(*args, **kwargs)
    except _StageOutput as cut:
        return cut.args[0]
