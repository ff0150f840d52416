"""Reads the arguments of a traced operator."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import fx

from autoremat.compat import OpOverload
from autoremat.ir import operators
from autoremat.ir.graph import Value
from autoremat.ir.symbols import SYMBOLIC, Symbols
from autoremat.passes.capture.proxy import Proxy


class Arguments:
    """A call's arguments with nodes in place of its proxies, symbolic sizes and coefficients.

    `key` is equal for calls that differ only in which tensors they get, as those of repeated layers
    do. It is all found in one pass, since this runs for every operator of a trace.
    """

    def __init__(
        self,
        op: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        values: Mapping[fx.Node, Value],
        symbols: Symbols,
        coefficients: Mapping[float, fx.Node],
    ) -> None:
        self._values, self._symbols, self._coefficients = values, symbols, coefficients
        self._key: list[Any] = [op, torch.is_grad_enabled(), *kwargs]
        self._storages: dict[fx.Node, int] = {}
        self.proxies: list[Proxy] = []
        self.args = tuple(self._read(args))
        self.kwargs = dict(zip(kwargs, self._read(kwargs.values()), strict=True))
        self.key = tuple(self._key)

    def _read(self, items: Collection[Any]) -> list[Any]:
        key, found = self._key, list[Any]()
        key.append(len(items))
        for item in items:
            if type(item) is Proxy:
                value = self._values[item.node]
                storage = self._storages.setdefault(value.root, len(self._storages))
                is_weight = self._values[value.root].resident is not None
                key.append((value.spec, id(self._symbols.specs.get(item.node)), storage, is_weight))
                self.proxies.append(item)
                found.append(item.node)
            elif isinstance(item, list) or type(item) is tuple:
                found.append(type(item)(self._read(item)))
            elif isinstance(item, dict):
                key += item
                found.append(dict(zip(item, self._read(item.values()), strict=True)))
            elif isinstance(item, SYMBOLIC):
                found.append(size := self._symbols.node(item))
                key.append((SYMBOLIC, size))
            else:
                key.append(item if type(item) is torch.Generator else repr(item))
                found.append(self._coefficients.get(item, item) if type(item) is float else item)
        return found


def needs_values(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the result's shape, or an answer to Python, depends on the operands' data."""
    name = operators.name(op)
    if name in ("index", "index_put", "index_put_", "_index_put_impl_"):
        indices = [index for index in args[1] if index is not None]
        fills = name != "index" and args[2].numel() == 1 and not any(args[3:4])
        has_mask = any(index.dtype in (torch.bool, torch.uint8) for index in indices)
        return has_mask and not (fills and len(indices) == 1)
    if operators.has_tag(op, torch.Tag.dynamic_output_shape):
        return not kwargs.get("output_size")
    return operators.has_tag(op, torch.Tag.data_dependent_output) or name in operators.VALUE_CHECKS
