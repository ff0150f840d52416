"""Tensors that have a shape and a device but no data.

They are not `FakeTensor`s, because libraries look for that class and then take other code paths
than they do in a real step.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import fx

from autoremat import compat
from autoremat.compat import live
from autoremat.ir.spec import Spec
from autoremat.values.errors import CaptureError

if TYPE_CHECKING:
    from autoremat.passes.capture.tracer import Tracer


class Proxy(torch.Tensor, live.Transparent):
    node: fx.Node
    tracer: Tracer

    __torch_function__ = compat.NO_TORCH_FUNCTION

    @staticmethod
    def make(spec: Spec, node: fx.Node, tracer: Tracer) -> Proxy:
        proxy: Proxy = compat.tensor_without_data(
            Proxy,
            spec.shape,
            shows_null=_crosses_devices(node, spec, tracer),
            strides=spec.stride,
            storage_offset=spec.offset,
            dtype=spec.dtype,
            device=spec.device,
        )
        if spec.conj or spec.neg:
            compat.set_lazy_bits(proxy, spec.conj, spec.neg)
        proxy.node, proxy.tracer = node, tracer
        return proxy

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        raise RuntimeError(f"{func} got a tensor without data, outside the trace that made it.")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"traced tensor(shape={tuple(self.shape)}, dtype={self.dtype})"

    def _raw_access(self, *_: Any, **__: Any) -> NoReturn:
        raise CaptureError("calls a function that reads a tensor's memory directly")

    data_ptr = const_data_ptr = numpy = tolist = __dlpack__ = __reduce_ex__ = _raw_access


def _crosses_devices(node: fx.Node, spec: Spec, tracer: Tracer) -> bool:
    """Autograd asks for the address of a gradient that changes streams, to tell the allocator."""
    if node.target is not torch.ops.aten._to_copy.default or live.backward_number() < 0:
        return False
    return tracer.values[node.all_input_nodes[0]].spec.device != spec.device
