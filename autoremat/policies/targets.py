"""What an entry of `keep=` or `recompute=` stands for in a graph."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from torch import nn

from autoremat.policies import layers
from autoremat.policies.forward import Forward, Ops, lineage, walk
from autoremat.policies.policy import PARTS, REFINED, Policy, items, spelled, suggestion
from autoremat.policies.roles import Roles
from autoremat.values.costed import CostedGraph

ROLES = (*REFINED, *PARTS, "full_attn")
_LONE_ROLES = (*REFINED, "layernorm", "moe_act")
"""Roles whose results are all that there is to drop."""
_CONTAINERS = (nn.ModuleList, nn.ModuleDict)


@dataclass(frozen=True)
class Span:
    """Operators to keep or recompute together."""

    ops: Ops
    is_region: bool = True
    """A region leaves its results to whatever reads them. Anything else drops them too."""


class Anatomy:
    """A graph's forward pass, with its modules, layers and roles."""

    def __init__(self, model: nn.Module, graph: CostedGraph) -> None:
        self.forward = Forward(graph)
        self.roles = Roles(self.forward)
        self._model = model

    @cached_property
    def modules(self) -> dict[str, nn.Module]:
        return dict(self._model.named_modules())

    @cached_property
    def layers(self) -> list[Ops]:
        classes = {name: type(module) for name, module in self.modules.items()}
        return layers.find(self.forward, self.roles, classes)

    def role(self, name: str, layer: Ops) -> Span:
        ops = layer if name == "full" else getattr(self.roles, name)(layer)
        return Span(ops, name not in _LONE_ROLES)

    def spans(self, option: str, target: str | type[nn.Module]) -> list[Span]:
        """Text is tried as module names, then as a class's name, a role and an operator."""
        names = _matching_modules(self.modules, target)
        if names:
            spans = [span for name in names for span in self._calls(name)]
        elif isinstance(target, str) and target in ROLES:
            spans = [self.role(target, layer) for layer in self.layers]
        else:
            spans = [Span(self._operators(target), False)] if isinstance(target, str) else []
        spans = [span for span in spans if span.ops]
        if not spans:
            why = _why_not(target, self.modules, self.forward.names)
            why = f"{names[0]!r} is not called, or runs no operator of its own." if names else why
            raise ValueError(f"{spelled(option, target)} matches nothing. {why}")
        return spans

    def _calls(self, name: str) -> Iterator[Span]:
        module = self.modules[name]
        children = [f"{name}.{child}".lstrip(".") for child, _ in module.named_children()]
        if isinstance(module, _CONTAINERS):
            for child in filter(self.modules.__contains__, children):
                yield from self._calls(child)
            return
        for ops in self.forward.calls(name):
            yield Span(ops, bool(children) or len(ops & self.forward.products) > 1)

    def _operators(self, target: str) -> Ops:
        forward = self.forward
        word = _plain(_word(target))
        if word in ("linear", "matmul"):
            return self.roles.linears if word == "linear" else forward.products
        if word == "scaled_dot_product_attention":
            return self.roles.flash_attn(frozenset(range(forward.count)))
        words = _DECOMPOSED.get(word, (word,))
        ops = frozenset(op for op, name in enumerate(forward.names) if _plain(name) in words)
        if word == "dropout":
            # On the CPU it is a draw, a division in place, and a product with the input.
            draws = [op for op in ops if forward.names[op] == "bernoulli_"]
            masks = walk(draws, forward.readers, lambda op: forward.names[op] == "div_")
            return forward.with_masks(ops.union(masks, *(forward.readers[op] for op in masks)))
        return ops


_DECOMPOSED = {
    "dropout": ("dropout", "bernoulli"),
    "softmax": ("softmax", "safe_softmax"),
    "batch_norm": ("batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "batch_norm_legit"),
} | {f"conv{kind}{rank}d": ("convolution",) for kind in ("", "_transpose") for rank in (1, 2, 3)}
"""The operators that run for a function which is not itself one."""


def check_modules(model: nn.Module, policy: Policy | None) -> None:
    """Refuse the globs and classes that match nothing, which takes no trace."""
    modules = dict(model.named_modules()) if policy is not None else {}
    for option in ("keep", "recompute"):
        for target in items(getattr(policy, option, None)):
            names_modules = isinstance(target, type) or any(sign in target for sign in "*?[")
            if names_modules and not _matching_modules(modules, target):
                why = _why_not(target, modules, ())
                raise ValueError(f"{spelled(option, target)} matches nothing. {why}")


def missing(role: str) -> str:
    """Why no layer may have `role`, and what to do about it."""
    if role == "flash_attn":
        return (
            "No layer calls scaled_dot_product_attention or another fused attention operator. With "
            'transformers, load the model with attn_implementation="sdpa".'
        )
    what = {"moe": "a router and experts", "moe_act": "experts that can be traced"}.get(role)
    what = what or (
        "an attention" if "att" in role else "a dense MLP" if "mlp" in role else "a norm"
    )
    return f"No layer of the model has {what}. Name modules in keep= or recompute= instead."


def _plain(operator: str) -> str:
    return operator.strip("_").removeprefix("native_")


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
    classes = sorted({type(module).__name__ for module in modules.values()})
    if isinstance(target, type):
        return f"No module of the model has that class.{suggestion(target.__name__, classes)}"
    if target in ROLES:
        return missing(target)
    operators = sorted(set(operators))
    if "aten." in target or "::" in target:
        return f"The forward pass runs no such operator.{suggestion(_word(target), operators)}"
    globs = sorted({f"*.{name.rpartition('.')[2]}" for name in modules if name})
    near = suggestion(target, [*modules, *globs, *classes, *operators, *ROLES])
    return f"No module, module class or operator of the model has that name.{near}"


def _word(operator: str) -> str:
    """The bare name in `aten::mm` or `torch.ops.aten.mm.default`."""
    *namespace, name = re.split(r"::|\baten\.", operator)
    return name.partition(".")[0] if namespace else name
