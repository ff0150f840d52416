"""Finds FSDP2 in a model and drives its hooks. All of FSDP's private details are in this file."""

from __future__ import annotations

import collections
import contextlib
import math
import sys
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from autoremat.compat import dtensors, process_groups, trees


def states_in(model: nn.Module) -> tuple[Any, ...]:
    """The state of each `fully_shard` call, outermost first."""
    package = sys.modules.get("torch.distributed.fsdp")
    if package is None:
        return ()
    states = {}
    for module in model.modules():
        if isinstance(module, package.FSDPModule):
            state = module._get_fsdp_state()
            states[id(state)] = state
    return tuple(states.values())


def will_run(node: Any) -> bool:
    """Whether the running backward pass reaches this autograd node."""
    return torch._C._will_engine_execute_node(node)


class Weight(NamedTuple):
    """A parameter as it is once gathered, and the modules and names that it has."""

    slots: tuple[tuple[nn.Module, str], ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    place: dtensors.Placed | None = None
    """Given if tensor parallelism has made it a DTensor."""

    @property
    def sharded(self) -> torch.Tensor:
        return getattr(*self.slots[0])


class BufferSizes(NamedTuple):
    """The bytes that a unit allocates, and the settings that decide when."""

    gathered: int = 0
    gather_scratch: int = 0
    after_forward: int = 0
    """What stays of `gathered` between the forward and the backward."""
    gradients: int = 0
    accumulated: int = 0
    """The whole gradients, as they are kept while they are not reduced."""
    reduce_input: int = 0
    reduce_scratch: int = 0
    reduced: int = 0
    reduces: bool = True
    frees_after_backward: bool = True
    forward_prefetch: tuple[int, ...] = ()
    backward_prefetch: tuple[int, ...] = ()

    @property
    def frees_after_forward(self) -> bool:
        return self.after_forward < self.gathered


def modules_inside(states: Sequence[Any]) -> set[nn.Module]:
    return {m for s in states for top in s._modules for m in top.modules() if m is not top}


class State:
    """Reads and drives FSDP's state of one `fully_shard` call."""

    def __init__(self, state: Any, inner: Container[nn.Module]) -> None:
        self._state, self.device, self.modules = state, state._device, tuple(state._modules)
        if hasattr(state, "_fsdp_param_groups"):
            self._groups = list(state._fsdp_param_groups)
        else:  # Up to torch 2.11.
            self._groups = [state._fsdp_param_group] if state._fsdp_param_group else []
        self._is_top = self.modules[0] not in inner
        self.meshes = [group.mesh_info.mesh for group in self._groups]
        self.gathered = {p: _gathered(p, state) for g in self._groups for p in g.fsdp_params}

    @property
    def is_running(self) -> bool:
        """Whether the modules' own hook has started a forward pass."""
        return self._state._training_state.name == "FORWARD"

    @property
    def _is_new_root(self) -> bool:
        """Whether FSDP will settle, at its first forward, that this unit keeps its weights."""
        state = self._state
        return state._is_root is None and self._is_top and bool(state._auto_reshard_after_forward)

    def switches(self) -> Iterator[Hashable]:
        state = self._state
        for group in self._groups:
            yield (
                group.reduce_grads,
                group.reshard_after_backward,
                group.post_forward_mesh_info is None or self._is_new_root,
                len(state._states_to_forward_prefetch),
                len(state._states_to_backward_prefetch),
            )

    def sizes(self, footprint: Callable[[int], int], numbers: Mapping[int, int]) -> BufferSizes:
        """`numbers` has the number of each state's unit, by the state's `id`."""
        state, total = self._state, collections.Counter[str]()
        for group in self._groups:
            total.update(self._sizes_of(group, footprint))
        ahead = state._states_to_forward_prefetch, state._states_to_backward_prefetch
        forward, backward = (
            tuple(numbers[id(s)] for s in some if id(s) in numbers) for some in ahead
        )
        return BufferSizes(
            **total,
            reduces=all(group.reduce_grads for group in self._groups),
            frees_after_backward=all(group.reshard_after_backward for group in self._groups),
            forward_prefetch=forward,
            backward_prefetch=backward,
        )

    def _sizes_of(self, group: Any, footprint: Callable[[int], int]) -> Mapping[str, int]:
        policy, ranks = self._state._mp_policy, getattr(group.mesh_info, "shard_mesh_size", 1)
        sizes = collections.Counter[str]()
        is_replicated = hasattr(group.mesh_info, "replicate_mesh_size")
        for param in group.fsdp_params:
            weight, stored = self.gathered[param], param.sharded_param.dtype
            count, size = math.prod(param.padded_sharded_param_size), weight.dtype.itemsize
            reducing = (policy.reduce_dtype or weight.dtype).itemsize
            is_widened = False
            if _follows_grad_dtype(group):
                stored = param.sharded_param.grad_dtype or stored
                reducing = (policy.reduce_dtype or stored).itemsize
                is_widened = reducing != size and weight.place is not None
            # A weight that is not split along its first dimension is rearranged in a copy.
            copied = count * ranks * size if param.fsdp_placement.dim else 0
            sizes["gathered"] += footprint(count * ranks * size)
            sizes["gather_scratch"] += count * size + copied
            if not weight.sharded.requires_grad:
                continue
            whole = math.prod(weight.shape)
            is_summed = weight.place is not None and weight.place.is_replicated()
            sizes["gradients"] += footprint(whole * size)
            sizes["accumulated"] += footprint(whole * reducing)
            sizes["reduce_input"] += count * ranks * reducing
            sizes["reduce_scratch"] += copied + whole * size * is_summed
            sizes["reduce_scratch"] += whole * reducing * is_widened * (1 + is_summed)
            # A result that is cast afterwards is held for its all-reduce until the backward ends.
            uncast = "reduced" if is_replicated else "reduce_scratch"
            sizes[uncast] += count * reducing if reducing != stored.itemsize else 0
            sizes["reduced"] += count * stored.itemsize
        for name in ("gather_scratch", "reduce_input", "reduce_scratch", "reduced"):
            sizes[name] = footprint(sizes[name])
        later = group.post_forward_mesh_info
        if later is None or self._is_new_root:
            sizes["after_forward"] = sizes["gathered"]
        elif later != group.mesh_info:
            sizes["after_forward"] = -(-sizes["gathered"] // later.shard_mesh_size)
        return sizes

    def cast_inputs(self, inputs: Any, is_first: bool) -> Any:
        policy = self._state._mp_policy
        # Up to torch 2.11, only for the first of the modules in a group.
        casts = is_first or hasattr(self._state, "_cast_forward_inputs")
        is_cast = casts and policy.cast_forward_inputs
        return trees.cast(inputs, policy.param_dtype if is_cast else None)

    def cast_output(self, output: Any) -> Any:
        return trees.cast(output, self._state._mp_policy.output_dtype)

    @contextlib.contextmanager
    def hooks_replaced(self, before: Any, after: Any) -> Iterator[None]:
        """Put these hooks in the place of FSDP's, and show the modules their sharded weights."""
        state, swapped = self._state, []
        both = {state._pre_forward_hook_handle, state._post_forward_hook_handle}
        for handle in (h for joined in both for h in getattr(joined, "handles", [joined])):
            hooks = handle.hooks_dict_ref()
            is_before = any(hooks is module._forward_pre_hooks for module in self.modules)
            swapped.append((hooks, handle.id, before if is_before else after))
        for param, weight in self.gathered.items():
            if param.sharded_state.name != "SHARDED":
                swapped += [(m._parameters, n, param.sharded_param) for m, n in weight.slots]
        originals = [(owner, key, owner[key]) for owner, key, _ in swapped]
        for owner, key, value in swapped:
            owner[key] = value
        try:
            yield
        finally:
            for owner, key, value in originals:
                owner[key] = value

    def run_hook(self, event: str) -> Any:
        state, module = self._state, self.modules[0]
        if event == "gather":
            state._pre_forward(module, (), {})
        elif event == "weights":
            if not all(group.is_unsharded for group in self._groups):
                raise RuntimeError("Call a fully sharded model as model(...), not its forward.")
            return [dtensors.local(param.unsharded_param).detach() for param in self.gathered]
        elif event == "release":
            state._post_forward(module, (), None)
        elif event == "regather":
            state._pre_backward(None)
        return None

    def abandon(self) -> None:
        """Undo the root's hook, which has gathered parameters."""
        if self.is_running and self._state._is_root:
            self.run_hook("release")
            self._state._comm_ctx.post_forward_order.clear()
            for group in self._groups:
                group._post_forward_indices.clear()
                group.reshard()

    def accumulate(self, gradients: Sequence[torch.Tensor | None], places: Sequence[Any]) -> None:
        for group in filter(_follows_grad_dtype, self._groups):
            group._set_unsharded_grad_dtypes()  # FSDP's hook skips it in a plan, where grad is off.
        for param, gradient, place in zip(self.gathered, gradients, places, strict=True):
            if gradient is not None:
                gradient = gradient.to(param.unsharded_param.grad_dtype or gradient.dtype)
                gradient = gradient if place is None else dtensors.wrap(gradient, place)
                if param.unsharded_param.grad is None:
                    param.unsharded_param.grad = gradient
                else:
                    param.unsharded_param.grad += gradient

    def reduce(self) -> None:
        for group in reversed(self._groups):
            group.post_backward()


@contextlib.contextmanager
def blocking_collectives(
    states: Iterable[State], all_reduce: Callable[..., None]
) -> Iterator[None]:
    """Have FSDP's collectives free their buffers before they return. gloo's threads do it later."""
    with contextlib.ExitStack() as stack:
        for group in (group for state in states for group in state._groups):
            gather, reduce = group._all_gather_comm, group._reduce_scatter_comm
            stack.callback(vars(group).update, _all_gather_comm=gather, _reduce_scatter_comm=reduce)
            if type(gather).__name__ == "DefaultAllGather":
                group._all_gather_comm = _BlockingAllGather(gather)
            if type(reduce).__name__ == "DefaultReduceScatter":
                group._reduce_scatter_comm = _InPlaceReduceScatter(reduce, all_reduce)
        yield


def _follows_grad_dtype(group: Any) -> bool:
    """Whether FSDP leaves the widening of gradients to `Tensor.grad_dtype`, as torch 2.16 does."""
    return hasattr(group, "_set_unsharded_grad_dtypes")


def _gathered(param: Any, state: Any) -> Weight:
    info, stored = param._module_info, param.sharded_param
    if hasattr(dtensors.local(stored), "fsdp_pre_all_gather"):
        raise NotImplementedError(
            f"autoremat cannot plan {info.param_name!r}, a tensor subclass with an all-gather of "
            "its own. Use plain parameters."
        )
    slots = (
        (info.module, info.param_name),
        *zip(info.shared_modules, info.shared_param_names, strict=True),
    )
    dtype = (state._mp_policy.param_dtype if stored.is_floating_point() else None) or stored.dtype
    place = getattr(param, "_unsharded_dtensor_spec", None) or getattr(param, "_tp_spec", None)
    if place is not None:
        place = dtensors.new_place(place.mesh, place.placements, place.shape, dtype, place.stride)
    return Weight(slots, tuple(param._orig_size), dtype, place)


class _BlockingAllGather:
    """An all-gather that returns once the threads have let go of its buffer."""

    def __init__(self, default: Any) -> None:
        self.allocate, self._default = default.allocate, default

    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **rest: Any) -> Any:
        holders = process_groups.holders(output_tensor)
        work = self._default(output_tensor.detach(), input_tensor.detach(), **rest)
        if work is None:
            process_groups.until_held_by(output_tensor, holders)
        return work


class _InPlaceReduceScatter:
    """gloo reduce-scatters by an all-reduce on a copy. FSDP's input is scratch, and needs none."""

    def __init__(self, default: Any, all_reduce: Callable[..., None]) -> None:
        self.allocate, self._all_reduce = default.allocate, all_reduce

    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, op: Any
    ) -> None:
        self._all_reduce(input_tensor, op, group)
        output_tensor.copy_(input_tensor.chunk(group.size())[group.rank()])
