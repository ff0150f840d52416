"""The private torch APIs behind symbolic sizes. Each goes when torch has a public equal."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
import torch._dispatch.python

from autoremat import compat

_REMEMBERED = (
    *("add", "sub", "mul", "floordiv", "int_floordiv", "wrap_int", "maybe_as_int"),
    *("eq", "ne", "ge", "gt", "le", "lt", "sym_and", "sym_or", "sym_not"),
    *("guard_bool", "guard_or_false", "guard_or_true", "expect_true"),
)
"""Methods of a `SymNode`. Those that add a guard need to add it only once."""


def expression(size: Any) -> Any:
    """The SymPy expression of a symbolic number, as it was made."""
    return size.node._expr


@functools.cache
def _remembering_node() -> type:
    """A `SymNode` that works each answer out once. Every layer of a model asks for the same."""
    from torch.fx.experimental.sym_node import SymNode

    def remembered(name: str) -> Callable[..., Any]:
        def method(node: Any, *args: Any) -> Any:
            known = vars(node).setdefault("answers", {})
            key = name, node.shape_env._suppress_guards_tls(), *args
            if key not in known:
                known[key] = getattr(SymNode, name)(node, *args)
                if type(known[key]) is SymNode:
                    known[key].__class__ = type(node)
            return known[key]

        return method

    return type("SymNode", (SymNode,), {name: remembered(name) for name in _REMEMBERED})


class SizeEnvironment:
    """torch's machinery for symbolic sizes, which is loaded only if sizes do vary."""

    @functools.cached_property
    def mode(self) -> Any:
        from torch._subclasses.fake_tensor import FakeTensorMode
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        mode = FakeTensorMode(shape_env=ShapeEnv(allow_scalar_outputs=False), static_shapes=False)
        mode.cache_enabled = False  # Each distinct call is inferred only once.
        return mode

    def symbol(self, name: str, value: int) -> torch.SymInt:
        from torch._dynamo.source import ConstantSource
        from torch.fx.experimental.symbolic_shapes import DimDynamic

        env, source = self.mode.shape_env, ConstantSource(name)
        symbol = env.create_symbol(value, source, DimDynamic.DYNAMIC)
        size = env.create_symintnode(symbol, hint=value, source=source)
        size.node.__class__ = _remembering_node()
        # Indexing skips a slice like `[:]` only if it can prove that the size is below its end.
        torch._check(size < 1 << 31)
        return cast(torch.SymInt, size)

    def guards(self) -> list[Any]:
        if "mode" not in vars(self):
            return []
        env = self.mode.shape_env
        asserted = [
            check.expr for checks in env.deferred_runtime_asserts.values() for check in checks
        ]
        return [guard.expr for guard in env.guards] + asserted

    def is_constant(self, size: torch.SymInt) -> bool:
        return bool(size.node.expr.is_number)

    @contextlib.contextmanager
    def fake_tensors(self) -> Iterator[None]:
        with (
            compat.real_tensors(),
            torch.no_grad(),
            compat.quiet("torch._subclasses.fake_tensor"),
            self.mode,
            torch._dispatch.python.enable_python_dispatcher(),
        ):
            yield

    def fake(self, spec: Any) -> torch.Tensor:
        from torch._subclasses.fake_tensor import FakeTensor

        with compat.without_modes():
            meta = torch.empty(1 << 50, dtype=spec.dtype, device="meta")
            meta = torch.ops.aten.as_strided.default(meta, spec.shape, spec.stride, spec.offset)
            return FakeTensor(self.mode, meta, spec.device)
