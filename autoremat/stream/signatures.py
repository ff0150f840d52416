"""Learns what a torch call does, by making it once under the tracer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from autoremat import compat
from autoremat.compat import dtensors, patches, streaming
from autoremat.devices.parked import is_parked
from autoremat.ir import operators
from autoremat.ir.spec import Probe, Spec, leaves
from autoremat.passes.capture.capture import call_traced, tracing
from autoremat.passes.capture.exits import has_users_hook
from autoremat.passes.capture.piece import TENSOR, Kind, Settings, Signature, kind_of, plain_kind
from autoremat.passes.capture.proxy import Proxy
from autoremat.passes.capture.tracer import Tracer
from autoremat.values.errors import CaptureError

_WEIGHTS: dict[object, Kind] = {}
_MASK_DIMS: dict[int, int] = {}
"""By the id of each of `dtensors.mask_buffers`, which torch's own caches keep alive."""


def kind_of_real(tensor: torch.Tensor, place_of_meta: torch.device | None = None) -> Kind:
    """For an estimate, tensors on the meta device are taken to be at `place_of_meta`."""
    if (
        type(tensor) is not torch.nn.Parameter
        or compat.tensor_hooks(tensor)
        or not _is_simple(tensor)
        or (place_of_meta is not None and is_parked(tensor))
    ):
        return _kind_of_real(tensor, place_of_meta)
    # Most inputs are plain weights, for which this is twice as quick.
    key = tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad
    key += compat.grad_dtype(tensor), place_of_meta  # type: ignore[assignment]
    return _WEIGHTS.get(key) or _WEIGHTS.setdefault(key, _kind_of_real(tensor, place_of_meta))


def _is_simple(weight: torch.Tensor) -> bool:
    is_dense = weight.layout is torch.strided and not weight.is_nested
    return is_dense and weight.is_leaf and weight.dtype.is_floating_point and not weight.is_neg()


def _kind_of_real(tensor: torch.Tensor, place_of_meta: torch.device | None) -> Kind:
    inner, is_leaf = dtensors.local(tensor), tensor.is_leaf
    if not ((parked := is_parked(inner)) or compat.is_plain(inner)):
        raise CaptureError(f"uses a tensor of class {type(inner).__name__}", "Use plain tensors.")
    spec = Spec.of(inner)
    if place_of_meta is not None and inner.is_meta:
        spec = spec._replace(device=place_of_meta)
    place = dtensors.placed(tensor) if dtensors.is_distributed(tensor) else None
    if dtensors.mask_buffers(place):
        raise CaptureError("is given an embedding whose shards have not been summed")
    is_weight = isinstance(tensor, torch.nn.Parameter)
    if not tensor.requires_grad:
        return kind_of(spec, False, True, place, is_weight or parked, None, False, False, parked)
    grad_dtype = compat.grad_dtype(tensor)
    grad_dtype = None if grad_dtype == spec.dtype else grad_dtype
    is_hooked = has_users_hook(tensor)
    return kind_of(spec, True, is_leaf, place, is_weight, grad_dtype, is_hooked, False, False)


@patches.confined
def infer(
    func: Callable[..., Any],
    settings: Settings,
    arguments: tuple[tuple[Any, ...], dict[str, Any]],
    operands: Sequence[tuple[Kind, torch.Tensor | None]],
    extras: Sequence[Any],
    probe: Probe,
    device: torch.device,
) -> Signature | None:
    """None if the call does nothing to any tensor. An operand that is real comes with its kind."""
    tracer, kinds = Tracer(probe, device), tuple(kind for kind, _ in operands)
    call = Signature(func, settings, arguments, kinds)
    with (
        torch.inference_mode(False),
        streaming.settings_kept(),
        compat.no_torch_function(),
        patches.plain_composites(),
        tracing(tracer),
    ):
        proxies = [tracer.input(kind, real) for kind, real in operands]
        before = [_kind(tracer, proxy) for proxy in proxies]
        roots = [tracer.values[dtensors.local(proxy).node].root for proxy in proxies]  # type: ignore[attr-defined]
        for kind in kinds:
            for buffer in dtensors.mask_buffers(kind.place):
                dtensors.set_mask(buffer, tracer.placeholder("mask", _mask_for(kind, buffer)))
        nodes = [proxy.grad_fn for proxy in proxies]
        settings.apply()
        torch.set_autocast_cache_enabled(False)
        returned = call_traced(func, *call.bind(proxies, iter(extras)))
        tensors = list(leaves(returned, torch.Tensor))
        after, results = ([_kind(tracer, t) for t in each] for each in (proxies, tensors))
        # A custom function that works in place changes nothing but its operand's history.
        is_rebased = [p.grad_fn is not node for p, node in zip(proxies, nodes, strict=True)]
        made = [tracer.values[dtensors.local(tensor).node].root for tensor in tensors]  # type: ignore[attr-defined]
    for kind in (*kinds, *results):
        for buffer in dtensors.mask_buffers(kind.place):
            if buffer.data is not None:
                _MASK_DIMS[id(buffer)] = buffer.data.dim()
            dtensors.set_mask(buffer, None)
    computations = tracer.computations
    changes = tuple(
        (n, new)
        for n, new in enumerate(after)
        if new is not before[n] or (is_rebased[n] and not computations)
    )
    if not (tensors or computations or changes):
        return None
    written = {root for computation in computations.values() for root in computation.writes}
    identities = [*map(id, proxies)]
    return Signature(
        func,
        settings,
        arguments,
        kinds,
        returns=rebuilt(returned, torch.Tensor, lambda _: TENSOR),
        results=tuple(results),
        same=tuple(identities.index(id(t)) if id(t) in identities else None for t in tensors),
        aliases=tuple(roots.index(root) if root in roots else None for root in made),
        changes=changes,
        writes=tuple(n for n, root in enumerate(roots) if root in written),
        generators=tuple({c.generator: None for c in computations.values() if c.generator}),
        is_shared=any(operators.is_shared(node.target) for node in computations),
        chooses=any(operators.chooses(node.target) for node in computations),
        computes=bool(computations),
        nbytes=sum(
            c.outcome.workspace + sum(tracer.values[root].nbytes for root in c.results)
            for c in computations.values()
        )
        + sum(kind.spec.nbytes for kind in kinds if kind.is_parked and computations),
    )


def rebuilt(tree: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """As `substitute`, for what a function returns, which may be a named tuple."""
    if isinstance(tree, list | tuple) and not isinstance(tree, torch.Size):
        return getattr(tree, "_make", type(tree))([rebuilt(item, kind, change) for item in tree])
    return change(tree) if isinstance(tree, kind) else tree


def _mask_for(kind: Kind, buffer: Any) -> Spec:
    shape = kind.spec.shape[: _MASK_DIMS.get(id(buffer), -1)]
    return Spec.of(torch.empty(shape, dtype=torch.bool, device="meta"))._replace(
        device=kind.spec.device
    )


def _kind(tracer: Tracer, tensor: Any) -> Kind:
    proxy = dtensors.local(tensor)
    if not isinstance(proxy, Proxy):
        raise CaptureError("calls a function that returns a tensor from its own state")
    spec = tracer.values[proxy.node].spec._replace(offset=0)
    place = dtensors.placed(tensor) if dtensors.is_distributed(tensor) else None
    return plain_kind(spec).but(
        requires_grad=tensor.requires_grad, is_leaf=tensor.is_leaf, place=place
    )
