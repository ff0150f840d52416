"""What an entry of `keep=` or `recompute=` stands for in a graph."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from torch import nn

from autoremat.policies.forward import Ops, walk
from autoremat.policies.layers import operators_by_layer
from autoremat.policies.policy import PARTS, REFINED, Policy, items, spelled
from autoremat.policies.roles import Roles
from autoremat.values.costed import CostedGraph
from autoremat.values.layers import lineage
from autoremat.values.text import suggestion

_ROLES = (*REFINED, *PARTS, "full_attn")
_LONE_ROLES = (*REFINED, "layernorm", "moe_act")
"""Roles whose results are all that there is to drop."""
_DECOMPOSED = {
    "dropout": ("dropout", "bernoulli"),
    "softmax": ("softmax", "safe_softmax"),
    "batch_norm": ("batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "batch_norm_legit"),
} | {f"conv{kind}{rank}d": ("convolution",) for kind in ("", "_transpose") for rank in (1, 2, 3)}
"""The operators that run for a function which is not itself one."""


class Pin(NamedTuple):
    """Operators to keep or recompute together."""

    cause: str
    """The setting that says so."""
    ops: Ops
    is_region: bool = True
    """A region leaves its results to whatever reads them. Anything else drops them too."""


class Targets:
    """Finds the operators that a policy's settings name in one graph of a model."""

    def __init__(self, model: nn.Module, graph: CostedGraph) -> None:
        self.roles, self._modules = Roles(graph), dict(model.named_modules())

    @cached_property
    def layers(self) -> list[Ops]:
        return operators_by_layer(self.roles, self._modules)

    def role(self, name: str, cause: str) -> list[Pin]:
        """A pin for each layer."""
        find, is_region = getattr(self.roles, name), name not in _LONE_ROLES
        pins = [Pin(cause, find(layer), is_region) for layer in self.layers]
        if not any(pin.ops for pin in pins):
            raise ValueError(f"{cause} matches nothing. {_missing(name)}")
        return pins

    def pins(self, option: str, target: str | type[nn.Module]) -> list[Pin]:
        """Text is tried as module names, then as a class's name, a role and an operator."""
        cause, names = spelled(option, target), _matching_modules(self._modules, target)
        pins = [pin for name in names for pin in self._calls(name, cause)]
        if isinstance(target, str) and not names:
            is_role = target in _ROLES
            pins = self.role(target, cause) if is_role else [Pin(cause, self._ops(target), False)]
        if not any(pin.ops for pin in pins):
            why = _why_not(target, self._modules, self.roles.names)
            why = f"{names[0]!r} is not called, or runs no operator of its own." if names else why
            raise ValueError(f"{cause} matches nothing. {why}")
        return [pin for pin in pins if pin.ops]

    def _calls(self, name: str, cause: str) -> Iterator[Pin]:
        module = self._modules[name]
        children = [f"{name}.{child}".lstrip(".") for child, _ in module.named_children()]
        if isinstance(module, nn.ModuleList | nn.ModuleDict):
            for child in filter(self._modules.__contains__, children):
                yield from self._calls(child, cause)
        else:
            for ops in self.roles.calls(name):
                yield Pin(cause, ops, bool(children) or len(ops & self.roles.products) > 1)

    def _ops(self, operator: str) -> Ops:
        roles, word = self.roles, _plain(_word(operator))
        if word in ("linear", "matmul"):
            return roles.linears if word == "linear" else roles.products
        if word == "scaled_dot_product_attention":
            return roles.flash_attn(frozenset(range(roles.count)))
        ops = roles.named(lambda name: _plain(name) in _DECOMPOSED.get(word, (word,)))
        if word == "dropout":
            # On the CPU it is a draw, a division in place, and a product with the input.
            draws = [op for op in ops if roles.names[op] == "bernoulli_"]
            masks = walk(draws, roles.readers, lambda op: roles.names[op] == "div_")
            return roles.with_masks(ops.union(masks, *(roles.readers[op] for op in masks)))
        return ops


def check_modules(model: nn.Module, policy: Policy | None) -> None:
    """Refuse the globs and classes that match nothing, which takes no trace."""
    modules = dict(model.named_modules()) if policy is not None else {}
    for option in ("keep", "recompute"):
        for target in items(getattr(policy, option, None)):
            names_modules = isinstance(target, type) or any(sign in target for sign in "*?[")
            if names_modules and not _matching_modules(modules, target):
                why = _why_not(target, modules, ())
                raise ValueError(f"{spelled(option, target)} matches nothing. {why}")


def _missing(role: str) -> str:
    """Why no layer may have `role`, and what to do about it."""
    if role == "flash_attn":
        return (
            "No layer calls scaled_dot_product_attention or another fused attention operator. With "
            'transformers, load the model with attn_implementation="sdpa".'
        )
    what = "an attention" if "att" in role else "a dense MLP" if "mlp" in role else "a norm"
    what = {"moe": "a router and experts", "moe_act": "experts that can be traced"}.get(role, what)
    return f"No layer of the model has {what}. Name modules in keep= or recompute= instead."


def _matching_modules(modules: Mapping[str, nn.Module], target: str | type[nn.Module]) -> list[str]:
    """The outermost ones."""
    if isinstance(target, type):
        names = {name for name, module in modules.items() if isinstance(module, target)}
    else:
        # A wrapper, such as a LoRA model, puts its own names in front.
        names = (
            {name for name in modules if name and fnmatch.fnmatchcase(name, target)}
            or {name for name in modules if fnmatch.fnmatchcase(name, f"*.{target}")}
            or {name for name, module in modules.items() if type(module).__name__ == target}
        )
    return [n for n in modules if n in names and len(names.intersection(lineage(n))) == 1]


def _why_not(
    target: str | type[nn.Module], modules: Mapping[str, nn.Module], operators: Collection[str]
) -> str:
    classes = {type(module).__name__ for module in modules.values()}
    if isinstance(target, type):
        return f"No module of the model has that class.{suggestion(target.__name__, classes)}"
    if "aten." in target or "::" in target:
        return f"The forward pass runs no such operator.{suggestion(_word(target), {*operators})}"
    globs = {f"*.{name.rpartition('.')[2]}" for name in modules if name}
    near = suggestion(target, {*modules, *globs, *classes, *operators, *_ROLES})
    return f"No module, module class or operator of the model has that name.{near}"


def _word(operator: str) -> str:
    """The bare name in `aten::mm` or `torch.ops.aten.mm.default`."""
    *namespace, name = re.split(r"::|\baten\.", operator)
    return name.partition(".")[0] if namespace else name


def _plain(operator: str) -> str:
    return operator.strip("_").removeprefix("native_")
