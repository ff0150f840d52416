"""One rank's part of a model, split on paper: it can be traced, and needs no process group.

The blocks are the entries of the model's largest list of modules. A pipeline stage has some of
them, tensor parallelism splits their linear layers, and each is a unit of FSDP.
"""

from __future__ import annotations

import collections
import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from autoremat import compat
from autoremat.devices import Device, links
from autoremat.distributed.fsdp.units import ShardedForward, Traffic, Unit, Weight
from autoremat.ir import collectives
from autoremat.ir.spec import Spec, leaves
from autoremat.values.layout import PipelineLayout


@dataclass(frozen=True)
class Degrees:
    dp: int = 1
    tp: int = 1
    pp: int = 1


class Part:
    """The modules are copies, and no weight of the original is changed."""

    def __init__(self, model: nn.Module, degrees: Degrees, stage: int, device: Device) -> None:
        tensors = (*model.parameters(), *model.buffers())
        self.model = copy.deepcopy(model, {id(tensor): tensor for tensor in tensors})
        self.origins = {parameter: parameter for parameter in model.parameters()}
        """For each parameter that this rank holds, the original that it is a part of."""
        self._split: set[torch.Tensor] = set()
        self._units: list[Unit] = []
        self._device = device
        self._is_first, self._is_last = stage == 0, stage == degrees.pp - 1
        self._blocks = self._cut(degrees.pp, stage)
        if degrees.tp > 1:
            self._parallelize(degrees.tp)
        if degrees.dp > 1:
            self._shard(degrees.dp)

    def is_split(self, tensor: torch.Tensor) -> bool:
        return tensor in self._split

    def forward(self, inner: Callable[..., Any]) -> Callable[..., Any]:
        """Call once. It adds the hooks that the stage's forward relies on."""
        forward: Callable[..., Any] = functools.partial(_until_cut, inner)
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

    def _cut(self, stages: int, stage: int) -> list[nn.Module]:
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
                column.register_forward_pre_hook(functools.partial(_spread, group))
            row.register_forward_hook(functools.partial(_sum, group))

    def _shard(self, size: int) -> None:
        taken: set[torch.Tensor] = set()
        for top in (*self._blocks, self.model):
            slots = collections.defaultdict(list)
            for module in top.modules():
                for name, weight in module.named_parameters(recurse=False):
                    if weight in self.origins and weight not in taken:
                        slots[weight].append((module, name))
            weights = []
            for weight, places in slots.items():
                spec = Spec(tuple(weight.shape), (), weight.dtype, self._device.place)
                weights.append(Weight(tuple(places), collectives.contiguous(spec)))
                taken.add(self._replace(places, weight, weight.new_empty(-(-spec.numel // size))))
            self._units.append(_Unit(top, weights, size, self._device, top is self.model))

    def _replace(self, slots: Any, old: nn.Parameter, data: torch.Tensor) -> nn.Parameter:
        new = nn.Parameter(data, requires_grad=old.requires_grad)
        self.origins[new] = self.origins[old]
        for module, name in slots:
            setattr(module, name, new)
        return new


def _projections(block: nn.Module) -> Iterator[tuple[list[nn.Linear], nn.Linear]]:
    """In each module, the layers that read the hidden state and the last, which writes it."""
    for module in block.modules():
        linears = [child for child in module.children() if isinstance(child, nn.Linear)]
        if len(linears) > 1 and {c.in_features for c in linears[:-1]} == {linears[-1].out_features}:
            yield linears[:-1], linears[-1]


class _Unit(Unit):
    def __init__(
        self, module: nn.Module, weights: list[Weight], size: int, device: Device, is_root: bool
    ) -> None:
        super().__init__([module], weights)
        self._size, self._device, self._is_root = size, device, is_root

    def traffic(self) -> Traffic:
        sizes = [self._device.footprint(weight.spec.nbytes) for weight in self.weights]
        pairs = zip(sizes, self.weights, strict=True)
        whole, trained = sum(sizes), sum(n for n, weight in pairs if weight.sharded.requires_grad)
        return Traffic(
            gathered=whole,
            gather_scratch=whole // self._size,
            after_forward=whole * self._is_root,
            gradients=trained,
            accumulated=trained,
            reduce_input=trained,
            reduce_scratch=0,
            reduced=trained // self._size,
        )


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


def _spread(group: str, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return _AllReduce.apply(args[0], group, False), *args[1:]


def _sum(group: str, _: nn.Module, __: Any, output: torch.Tensor) -> Any:
    return _AllReduce.apply(output, group, True)


class _Cut(Exception):
    """Carries a stage's output past the rest of the model's forward."""


def _receive(is_meta: bool, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    shape, dtype, device = args[0].shape, args[0].dtype, "meta" if is_meta else args[0].device
    with compat.real_tensors():
        received = torch.zeros(shape, dtype=dtype, device=device, requires_grad=True)
    return received, *args[1:]


def _send(_: nn.Module, __: Any, output: Any) -> None:
    raise _Cut(next(leaves(output, torch.Tensor)))


def _until_cut(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return forward(*args, **kwargs)
    except _Cut as cut:
        return cut.args[0]
