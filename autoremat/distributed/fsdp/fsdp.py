"""Finds FSDP2 in a model and drives its hooks. All of FSDP's private details are in this file."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from autoremat import devices
from autoremat.compat import dtensors, trees
from autoremat.distributed.fsdp.units import ShardedForward, Traffic, Unit, Weight
from autoremat.ir import collectives
from autoremat.ir.spec import Spec


def states_in(model: nn.Module) -> tuple[Any, ...]:
    """The state of each `fully_shard` call, outermost first."""
    package = sys.modules.get("torch.distributed.fsdp")
    if package is None:
        return ()
    states = {}
    for module in model.modules():
        if isinstance(module, package.FullyShardedDataParallel):
            raise NotImplementedError(
                "autoremat does not support FullyShardedDataParallel. Use fully_shard (FSDP2)."
            )
        if isinstance(module, package.FSDPModule):
            state = module._get_fsdp_state()
            states[id(state)] = state
    return tuple(states.values())


class Sharding:
    """The units of one model."""

    def __init__(
        self, model: nn.Module, states: Sequence[Any], forward: Callable[..., Any]
    ) -> None:
        self.states, self._model, self._forward = states, model, forward
        self.anchor = nn.Parameter(torch.empty(0, device=states[0]._device))
        self._sink = torch.autograd.graph.get_gradient_edge(self.anchor).node
        self.always_accumulates = False
        """Whether a backward pass that asks only for the inputs' gradients gives the weights'."""
        inner = {m for s in states for top in s._modules for m in top.modules() if m is not top}
        self.units = {id(s): _Unit(self, s, s._modules[0] not in inner) for s in states}
        self._forwards: dict[bool, ShardedForward] = {}

    @property
    def top(self) -> Unit:
        return self.units[id(self.states[0])]

    def switches(self) -> Hashable:
        """The settings that a loop may change from step to step, and that change the memory."""
        return tuple(
            (
                group.reduce_grads,
                group.reshard_after_backward,
                group.post_forward_mesh_info is None or self.units[id(state)].is_new_root,
                len(state._states_to_forward_prefetch),
                len(state._states_to_backward_prefetch),
            )
            for state in self.states
            for group in _groups(state)
        )

    @contextlib.contextmanager
    def abandoned_on_failure(self) -> Iterator[None]:
        """If no plan is found, undo the model's own hook, which has gathered parameters."""
        try:
            yield
        except Exception:
            state = self.states[0]
            if self.is_running and state._is_root:
                state._post_forward(state._modules[0], (), None)
                state._comm_ctx.post_forward_order.clear()
                for group in _groups(state):
                    group._post_forward_indices.clear()
                    group.reshard()
            raise

    @property
    def groups(self) -> list[Any]:
        """The process groups that the weights are sharded or replicated over."""
        meshes = {id(g.mesh_info.mesh): g.mesh_info.mesh for s in self.states for g in _groups(s)}
        return [group for mesh in meshes.values() for group in mesh.get_all_groups()]

    @property
    def accumulates(self) -> bool:
        """Whether the running backward pass is one that gives the parameters their gradients."""
        return self.always_accumulates or torch._C._will_engine_execute_node(self._sink)

    @property
    def is_running(self) -> bool:
        """Whether the model's own hook has started a forward pass."""
        return self.states[0]._training_state.name == "FORWARD"

    def forward(self, is_hooked: bool) -> ShardedForward:
        """`is_hooked` says that the model's own hooks run around the forward, and not in it."""
        if is_hooked not in self._forwards:
            units = [*self.units.values()]
            outer = units[0] if is_hooked and self._model in units[0].modules else None
            self._forwards[is_hooked] = ShardedForward(self._forward, units, outer, self.anchor)
        return self._forwards[is_hooked]

    @contextlib.contextmanager
    def traceable(self, forward: ShardedForward) -> Iterator[None]:
        """Hide FSDP's state, which changes all the time, from tracing and from guards."""
        with contextlib.ExitStack() as stack:
            for unit in self.units.values():
                stack.enter_context(unit.hidden(*forward.hooks[unit]))
            yield


def _groups(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []  # Up to torch 2.11.


def _follows_grad_dtype(group: Any) -> bool:
    """Whether FSDP leaves the widening of gradients to `Tensor.grad_dtype`, as torch 2.16 does."""
    return hasattr(group, "_set_unsharded_grad_dtypes")


class _Unit(Unit):
    def __init__(self, sharding: Sharding, state: Any, is_top: bool) -> None:
        self._sharding, self._state, self._is_top = sharding, state, is_top
        self._groups = _groups(state)
        self._params = [param for group in self._groups for param in group.fsdp_params]
        super().__init__(state._modules, [_weight(param, state) for param in self._params])

    @property
    def is_new_root(self) -> bool:
        """Whether FSDP will settle, at its first forward, that this unit keeps its weights."""
        state = self._state
        return state._is_root is None and self._is_top and bool(state._auto_reshard_after_forward)

    def traffic(self) -> Traffic:
        parts = [self._traffic_of(group) for group in self._groups]
        state, units = self._state, self._sharding.units

        def numbers(states: Sequence[Any]) -> tuple[int, ...]:
            return tuple(units[id(other)].number for other in states if id(other) in units)

        return Traffic(
            **{name: sum(part[name] for part in parts) for name in _SIZES},
            reduces=all(group.reduce_grads for group in self._groups),
            frees_after_backward=all(group.reshard_after_backward for group in self._groups),
            forward_prefetch=numbers(state._states_to_forward_prefetch),
            backward_prefetch=numbers(state._states_to_backward_prefetch),
        )

    def _traffic_of(self, group: Any) -> Mapping[str, int]:
        state, policy = self._state, self._state._mp_policy
        ranks, device = getattr(group.mesh_info, "shard_mesh_size", 1), devices.of(state._device)
        sizes = dict.fromkeys(_SIZES, 0)
        weights = dict(zip(self._params, self.weights, strict=True))
        for param in group.fsdp_params:
            weight, stored = weights[param], param.sharded_param.dtype
            count, size = math.prod(param.padded_sharded_param_size), weight.spec.dtype.itemsize
            reducing = (policy.reduce_dtype or weight.spec.dtype).itemsize
            is_widened = False
            if _follows_grad_dtype(group):
                stored = param.sharded_param.grad_dtype or stored
                reducing = (policy.reduce_dtype or stored).itemsize
                is_widened = reducing != size and weight.place is not None
            # A weight that is not split along its first dimension is rearranged in a copy.
            copied = count * ranks * size if param.fsdp_placement.dim else 0
            sizes["gathered"] += device.footprint(count * ranks * size)
            sizes["gather_scratch"] += count * size + copied
            if not weight.sharded.requires_grad:
                continue
            is_summed = weight.place is not None and weight.place.is_replicated()
            sizes["gradients"] += device.footprint(weight.spec.nbytes)
            sizes["accumulated"] += device.footprint(weight.spec.numel * reducing)
            sizes["reduce_input"] += count * ranks * reducing
            sizes["reduce_scratch"] += copied + weight.spec.nbytes * is_summed
            sizes["reduce_scratch"] += weight.spec.numel * reducing * is_widened * (1 + is_summed)
            sizes["reduce_scratch"] += count * reducing if reducing != stored.itemsize else 0
            sizes["reduced"] += count * stored.itemsize
        for name in ("gather_scratch", "reduce_input", "reduce_scratch", "reduced"):
            sizes[name] = device.footprint(sizes[name])
        later = group.post_forward_mesh_info
        if later is None or self.is_new_root:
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
    def hidden(self, before: Any, after: Any) -> Iterator[None]:
        state, swapped = self._state, []
        both = {state._pre_forward_hook_handle, state._post_forward_hook_handle}
        for handle in (h for joined in both for h in getattr(joined, "handles", [joined])):
            hooks = handle.hooks_dict_ref()
            is_before = any(hooks is module._forward_pre_hooks for module in self.modules)
            swapped.append((hooks, handle.id, before if is_before else after))
        for param, weight in zip(self._params, self.weights, strict=True):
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

    def run(self, event: str, *args: Any) -> Any:
        state, module = self._state, self.modules[0]
        if event == "gather":
            state._pre_forward(module, (), {})
        elif event == "weights":
            if not all(group.is_unsharded for group in self._groups):
                raise RuntimeError("Call a fully sharded model as model(...), not its forward.")
            return [dtensors.local(param.unsharded_param).detach() for param in self._params]
        elif event == "release":
            state._post_forward(module, (), None)
        elif event == "regather":
            state._pre_backward(None)
        elif event in ("accumulate", "reduce"):
            self._accumulate(*args)
            for group in reversed(self._groups) if event == "reduce" else ():
                with _reducing_in_place(group):
                    group.post_backward()
        return None

    def _accumulate(self, gradients: Sequence[torch.Tensor | None], places: int) -> None:
        if not any(g is not None for g in gradients) or not self._sharding.accumulates:
            return
        for group in filter(_follows_grad_dtype, self._groups):
            group._set_unsharded_grad_dtypes()  # FSDP's hook skips it in a plan, where grad is off.
        triples = zip(self._params, gradients, self.gradient_places[places], strict=True)
        for param, gradient, place in triples:
            if gradient is not None:
                gradient = gradient.to(param.unsharded_param.grad_dtype or gradient.dtype)
                gradient = gradient if place is None else dtensors.wrap(gradient, place)
                if param.unsharded_param.grad is None:
                    param.unsharded_param.grad = gradient
                else:
                    param.unsharded_param.grad += gradient


_SIZES = (
    "gathered",
    "gather_scratch",
    "after_forward",
    "gradients",
    "accumulated",
    "reduce_input",
    "reduce_scratch",
    "reduced",
)


def _weight(param: Any, state: Any) -> Weight:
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
    dtype = state._mp_policy.param_dtype if stored.is_floating_point() else None
    spec = Spec(tuple(param._orig_size), (), dtype or stored.dtype, state._device)
    place = getattr(param, "_unsharded_dtensor_spec", None) or getattr(param, "_tp_spec", None)
    if place is not None:
        place = dtensors.new_place(
            place.mesh, place.placements, place.shape, spec.dtype, place.stride
        )
    return Weight(slots, collectives.contiguous(spec), place)


@contextlib.contextmanager
def _reducing_in_place(group: Any) -> Iterator[None]:
    """gloo reduce-scatters by an all-reduce on a copy, which its thread frees at no set time.
    FSDP's input is scratch memory, so the same sums can be had with no copy."""
    default = group._reduce_scatter_comm
    if devices.of(group.device).is_host and type(default).__name__ == "DefaultReduceScatter":
        group._reduce_scatter_comm = _InPlace(default)
    try:
        yield
    finally:
        group._reduce_scatter_comm = default


class _InPlace:
    def __init__(self, default: Any) -> None:
        self.allocate = default.allocate

    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, op: Any
    ) -> None:
        collectives.reduce_in_place(input_tensor, op, group)
        output_tensor.copy_(input_tensor.chunk(group.size())[group.rank()])
