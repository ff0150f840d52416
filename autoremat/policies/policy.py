"""What the user has decided about recomputation, ahead of the solver."""

from __future__ import annotations

import dataclasses
import numbers
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from autoremat import _released
from autoremat.values.layout import PipelineLayout
from autoremat.values.text import suggestion

Target = str | type[nn.Module] | Callable[..., Any]
"""A glob of module names, a module class, or an operator."""

GRANULARITIES = ("full", "full_attn", "core_attn", "selective")
METHODS = ("uniform", "block")
PARTS = ("core_attn", "mlp", "layernorm", "moe", "moe_act")
REFINED = ("attention_column_ln", "attention_row_ln", "mlp_column_ln", "mlp_row_ln", "flash_attn")

_WITHIN = {
    "full": REFINED,
    "full_attn": ("attention_column_ln", "attention_row_ln", "flash_attn"),
    "core_attn": ("flash_attn",),
    "mlp": ("mlp_column_ln", "mlp_row_ln"),
    "moe": ("mlp_column_ln", "mlp_row_ln"),
}
"""The refined operators that each kind of region contains."""


@_released.pickled
@dataclass(frozen=True, kw_only=True, repr=False)
class Policy:
    """Constraints on a plan. With no budget they are the plan; with one the solver adds the rest.

    Layers count from 0. An option about layers with no granularity beside it means `"full"`.

    Args:
        keep: What never runs again: globs of module names, module classes, operators, or a list.
        recompute: What the backward pass must not find in memory, in the same forms.
        recompute_granularity: What a region covers: `"full"`, `"full_attn"`, `"core_attn"`, or
            `"selective"` for the parts in `recompute_modules`.
        recompute_modules: Any of `"core_attn"` (the default), `"mlp"`, `"layernorm"`, `"moe"` and
            `"moe_act"`.
        recompute_method: `"uniform"` makes regions of `recompute_num_layers` layers each.
            `"block"` gives that many layers a region each, and the rest keep everything.
        no_recompute_layers: Layers that keep everything.
        refined_recompute: Operators to keep inside regions, as in `"flash_attn:-1,mlp_row_ln:4"`.
        pipeline: The layout, if there is a pipeline. Methods count inside each of its chunks, and
            `refined_recompute` counts chunks.
        pipeline_chunk: The chunk that the model is, if it is one stage and not the whole.
    """

    keep: Target | Iterable[Target] | None = ()
    recompute: Target | Iterable[Target] | None = ()
    recompute_granularity: str | None = None
    recompute_modules: Iterable[str] | None = ()
    recompute_method: str | None = None
    recompute_num_layers: int | None = None
    no_recompute_layers: Iterable[int] | None = ()
    refined_recompute: str | Mapping[str, int] | None = ""
    pipeline: PipelineLayout | None = None
    pipeline_chunk: int | None = None

    def __new__(cls, *_: Any, **options: Any) -> Policy:
        known = [field.name for field in dataclasses.fields(cls)]
        for name in options:
            if name not in known:
                raise TypeError(f"Policy has no option {name!r}.{_choices(name, known)}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        """Each option is stored in one spelling, so that equal policies compare equal."""
        own = vars(self)
        for name in ("keep", "recompute"):
            own[name] = tuple(dict.fromkeys(_target(name, target) for target in items(own[name])))
        for name, known in ("recompute_granularity", GRANULARITIES), ("recompute_method", METHODS):
            own[name] = None if own[name] is None else _word(name, own[name], known)
        parts = {
            _word("part in recompute_modules", p, PARTS) for p in items(self.recompute_modules)
        }
        layers = {_count("no_recompute_layers", n, 0) for n in items(self.no_recompute_layers)}
        own["no_recompute_layers"] = tuple(sorted(layers))
        own["refined_recompute"] = ",".join(f"{op}:{n}" for op, n in refined(self).items())
        for name, least in ("recompute_num_layers", 1), ("pipeline_chunk", 0):
            own[name] = None if own[name] is None else _count(name, own[name], least)

        about_layers = self.recompute_method or layers or self.refined_recompute
        implied = "selective" if parts else "full" if about_layers else None
        own["recompute_granularity"] = self.recompute_granularity or implied
        if self.recompute_granularity == "selective":
            parts = parts or {"core_attn"}
        own["recompute_modules"] = tuple(part for part in PARTS if part in parts)
        for check in (_check_method, _check_regions, _check_pipeline):
            check(self)

    def __repr__(self) -> str:
        return f"Policy({', '.join(settings(self).values())})"


def settings(policy: Policy) -> dict[str, str]:
    """The options that are set, each as it would be typed."""
    return {name: spelled(name, v) for name, v in vars(policy).items() if v not in (None, (), "")}


def spelled(option: str, value: object) -> str:
    def text(item: object) -> str:
        return item.__name__ if isinstance(item, type) else repr(item)

    if isinstance(value, tuple):
        return f"{option}=[{', '.join(map(text, value))}]"
    return f"{option}={text(value)}"


def items(value: Any) -> tuple[Any, ...]:
    """One thing, several or none, as a tuple."""
    several = isinstance(value, Iterable) and not isinstance(value, str | bytes)
    # A packet of operator overloads and a module container can be iterated, and are one thing.
    return tuple(value) if several and not callable(value) else () if value is None else (value,)


def refined(policy: Policy) -> dict[str, int]:
    """The count for each refined operator whose count is not 0."""
    given = policy.refined_recompute
    if isinstance(given, Mapping):
        given = ",".join(f"{op}:{count}" for op, count in given.items())
    if given is not None and not isinstance(given, str):
        raise TypeError(f'refined_recompute is a string such as "flash_attn:-1", not {given!r}.')
    text = (given or "").strip()
    counts: dict[str, int] = {}
    for item in text.removesuffix(",").split(",") if text else ():
        name, colon, number = (part.strip() for part in item.partition(":"))
        if not colon or not re.fullmatch(r"[+-]?[0-9]{1,9}", number) or int(number) < -1:
            fault = "needs an integer of -1 or more after its colon" if colon else "has no colon"
            raise ValueError(
                f"refined_recompute={given!r} is malformed: the item {item.strip()!r} {fault}. "
                'Write op:n items joined by commas, as in "flash_attn:-1,mlp_row_ln:4", where n is '
                "-1 for all layers, 0 for none, or a count."
            )
        op = _word("operator in refined_recompute", name, REFINED)
        if op in counts:
            raise ValueError(f"refined_recompute={given!r} names {op} twice. Give it one count.")
        counts[op] = int(number)
    return {op: counts[op] for op in REFINED if counts.get(op)}


def region_kinds(policy: Policy) -> tuple[str, ...]:
    """The parts of a layer that get a region."""
    return items(policy.recompute_modules or policy.recompute_granularity)


def _choices(word: str, known: Collection[str]) -> str:
    return f"{suggestion(word, known)} The choices are {', '.join(known)}."


def _word(what: str, value: object, known: Collection[str]) -> str:
    word = value.strip().lower() if isinstance(value, str) else repr(value)
    if word not in known:
        raise ValueError(f"Unknown {what}: {value!r}.{_choices(word, known)}")
    return word


def _count(option: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{option} takes integers, not {value!r}.")
    if int(value) < least:
        raise ValueError(f"{option} must be {least} or more, not {value!r}.")
    return int(value)


def _target(option: str, target: object) -> str | type[nn.Module]:
    """An operator becomes text, so that a policy can be compared, copied and pickled."""
    if isinstance(target, str) and target.strip():
        return target.strip()
    if isinstance(target, type) and issubclass(target, nn.Module):
        return target
    is_function = callable(target) and not isinstance(target, type | nn.Module)
    home = str(getattr(target, "__module__", "")).split(".")
    if is_function and home[0] == "torch":
        namespace = home[2] if home[1:2] == ["_ops"] and len(home) > 2 else "aten"
        return f"{namespace}::{getattr(target, '__name__', '').partition('.')[0]}"
    shown = f"an instance of {type(target).__name__}" if isinstance(target, nn.Module) else None
    raise TypeError(
        f'{option}= takes globs of module names ("*.mlp"), module classes (nn.Linear) and '
        f"operators (torch.ops.aten.mm), not {shown or repr(target)}."
    )


def _check_method(policy: Policy) -> None:
    method, count = policy.recompute_method, policy.recompute_num_layers
    granularity = policy.recompute_granularity
    if granularity == "selective" and (method or count):
        raise ValueError(
            'recompute_granularity="selective" applies to every layer, so it takes no '
            "recompute_method and no recompute_num_layers. To leave layers out, list them in "
            "no_recompute_layers."
        )
    if method and not count:
        raise ValueError(f"recompute_method={method!r} needs recompute_num_layers, 1 or more.")
    if count and not method:
        raise ValueError(
            'recompute_num_layers has no effect without recompute_method: "uniform" or "block".'
        )
    if method == "uniform" and count != 1 and granularity != "full":
        raise ValueError(
            f'recompute_method="uniform" joins {count} whole layers into one region, which needs '
            f'recompute_granularity="full", not {granularity!r}.'
        )


def _check_regions(policy: Policy) -> None:
    granularity, kinds = policy.recompute_granularity, region_kinds(policy)
    for target in filter(items(policy.recompute).__contains__, items(policy.keep)):
        raise ValueError(
            f"{spelled('keep', target)} and {spelled('recompute', target)} contradict each "
            "other. Remove one of them."
        )
    if policy.recompute_modules and granularity != "selective":
        raise ValueError(
            'recompute_modules has no effect unless recompute_granularity is "selective", and it '
            f"is {granularity!r}."
        )
    for op in refined(policy):
        if not any(op in _WITHIN.get(kind, ()) for kind in kinds):
            raise ValueError(
                f"refined_recompute keeps {op} inside a recomputed region, but a region of "
                f"{' or '.join(kinds)} does not contain it, so it would have no effect. Use "
                f'recompute_granularity="full", or keep="{op}".'
            )
    if kinds == ("core_attn",) and refined(policy).get("flash_attn") == -1:
        raise ValueError(
            "core_attn and refined_recompute='flash_attn:-1' contradict each other: one recomputes "
            "the attention call in every layer, and the other keeps it. Remove one of them."
        )


def _check_pipeline(policy: Policy) -> None:
    layout, chunk = policy.pipeline, policy.pipeline_chunk
    if layout is None:
        if chunk is not None:
            raise ValueError("pipeline_chunk needs the layout that it is a chunk of, as pipeline=.")
    elif not isinstance(layout, PipelineLayout):
        raise TypeError(f"pipeline= takes an autoremat.distributed.PipelineLayout, not {layout!r}.")
    elif policy.recompute_granularity is None:
        raise ValueError("pipeline= has no effect without recompute_granularity.")
    elif chunk is not None and chunk >= (chunks := layout.pp * layout.vpp):
        raise ValueError(f"pipeline_chunk must be from 0 to {chunks - 1}, not {chunk}.")
