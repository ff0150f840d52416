"""Inductor, without Dynamo or AOTAutograd before it. It goes when torch has a public equal."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch

from autoremat import compat
from autoremat.compat import shapes

_OPTIONS = {
    # Other layouts would not be the ones, or the sizes, that the plan was made for.
    "comprehensive_padding": False,
    "reorder_for_locality": False,
    "emulate_precision_casts": True,
}


class Compiled:
    """A graph's code. Its one list has the tensors and then each symbol's value, and is emptied, so
    that a tensor which nothing else holds is freed at its last use."""

    def __init__(
        self,
        module: torch.fx.GraphModule,
        takes: Sequence[Any],
        gives: Sequence[Any],
        sizes: Sequence[sympy.Basic],
        symbols: Mapping[sympy.Symbol, int],
        channels_last: bool,
    ) -> None:
        """`module` takes tensors with the specs `takes`, and then the values of `sizes`.
        `channels_last` is for its convolutions."""
        from torch._inductor import config
        from torch._inductor.compile_fx import compile_fx_inner
        from torch._inductor.decomposition import select_decomp_table
        from torch.compiler import config as compiler_config
        from torch.fx.experimental.proxy_tensor import make_fx

        # An environment of its own, or what Inductor assumes would become the capture's guards.
        self._env = env = shapes.SizeEnvironment()
        own = {symbol: env.symbol(f"size{n}", v) for n, (symbol, v) in enumerate(symbols.items())}
        self._symbols = {symbol: shapes.expression(size) for symbol, size in own.items()}

        def moved(spec: Any) -> Any:
            shape, stride = ([_evaluated(n, own) for n in part] for part in spec[:2])
            return spec._replace(shape=shape, stride=stride, offset=0)

        def forward(*given: Any) -> Any:
            values = dict(zip(own, given[len(takes) :], strict=True))
            return module(*given[: len(takes)], *(_evaluated(size, values) for size in sizes))

        decompositions = dict(select_decomp_table())
        # That one scatters with atomic sums, which is slow and differs from run to run.
        decompositions.pop(torch.ops.aten.max_pool2d_with_indices_backward.default, None)
        context = torch._guards.TracingContext(env.mode)
        with compat.real_tensors(), torch.no_grad(), torch._guards.tracing(context):
            with env.fake_tensors():
                fakes = [
                    torch.empty_strided(
                        spec.shape, spec.stride, dtype=spec.dtype, device=spec.device
                    )
                    for spec in map(moved, takes)
                ]
                given: list[Any] = [*fakes, *own.values()]
                with config.patch(_OPTIONS):
                    traced = make_fx(forward, decomposition_table=decompositions)(*given)
            traced.graph.eliminate_dead_code()
            traced.recompile()
            output: Any = traced.graph.output_node()
            output.meta["user_visible_output_idxs"] = list(range(len(gives)))
            strides = [tuple(moved(spec).stride) for spec in gives]
            output.meta["original_output_strides"] = strides
            # Its cache would not tell apart two graphs that differ only in these.
            tag = f"{compiler_config.cache_key_tag}{strides}"
            tagged = compiler_config.patch(cache_key_tag=tag)  # type: ignore[attr-defined]
            with config.patch(_OPTIONS), tagged:
                self._call: Any = compile_fx_inner(
                    traced, given, is_inference=True, layout_opt=channels_last
                )

    def __call__(self, given: list[Any]) -> Sequence[torch.Tensor]:
        return self._call(given)

    def holds_at(self, symbols: Mapping[sympy.Symbol, int]) -> bool:
        """Whether all that was assumed of the sizes is true of these."""
        values = {self._symbols[symbol]: sympy.Integer(v) for symbol, v in symbols.items()}
        return all(guard.xreplace(values) is sympy.true for guard in self._env.guards())


def _evaluated(size: Any, values: Mapping[sympy.Symbol, Any]) -> Any:
    """By Python's own operators, so that a trace sees the arithmetic."""
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    if isinstance(size, int):
        return size
    expression = shapes.expression(size) if isinstance(size, torch.SymInt) else size
    return sympy_interp(PythonReferenceAnalysis, dict(values), expression)
