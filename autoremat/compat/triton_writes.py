"""Finds the arguments that a Triton kernel stores to, by torch's analysis of its code."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from autoremat import compat
from autoremat.compat.patches import patched


def written_by_kernel(kernel: Any, arguments: Mapping[str, Any]) -> frozenset[str]:
    """If torch cannot tell, all the pointers."""
    from torch._higher_order_ops import triton_kernel_wrap

    analysis: Any = triton_kernel_wrap
    with compat.real_tensors(), compat.quiet(analysis.__name__):
        given = {
            name: torch.empty(2, dtype=value.dtype) if isinstance(value, torch.Tensor) else value
            for name, value in arguments.items()
        }
        if hasattr(analysis, "identify_mutated_tensors"):
            return _with_free_numbers(analysis, kernel, given)
        found = analysis.identify_accessed_tensors(kernel, given, {})
    return frozenset(write.name for write in found.read_writes.writes)


def _with_free_numbers(analysis: Any, kernel: Any, given: dict[str, Any]) -> frozenset[str]:
    """For torch 2.11, which takes every number for a constant and so misses branches."""
    from triton.compiler import compiler

    names = (parameter.name for parameter in kernel.params if not parameter.is_constexpr)
    free = [name for name in names if isinstance(given[name], torch.Tensor | int | float)]
    pointers = frozenset(name for name in free if isinstance(given[name], torch.Tensor))

    def init(original: Any, source: Any, fn: Any, signature: Any, fixed: Any, *rest: Any) -> None:
        original(source, fn, signature, {n: fixed[n] for n in fixed if n not in free}, *rest)

    try:
        with patched(compiler.ASTSource, "__init__", init):
            functions = analysis.ttir_to_functions(analysis.generate_ttir(kernel, given, {})[0])
        analysis.analyze_kernel_mutations.reset()
        analysis.get_tma_stores.reset()
        written = analysis.analyze_kernel_mutations(functions, next(iter(functions)), len(free))
    except Exception:  # Whatever the kernel's code or the analysis raises.
        return pointers
    return pointers.intersection(name for name, is_so in zip(free, written, strict=True) if is_so)
