"""Turns the command line's MODEL into a module and its inputs."""

from __future__ import annotations

import importlib
import inspect
import re
import runpy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import torch
from torch import nn

from autoremat.cli import huggingface
from autoremat.planning.options import Inputs

_FUNCTION = re.compile(r"(.+\.py|[\w.]+):(\w+)")


@dataclass(frozen=True)
class Subject:
    model: nn.Module
    inputs: Inputs
    """At the batch size that was asked for."""
    batch_of: Callable[[int], Inputs] | None
    outputs: tuple[str, ...] | None
    """Those that training needs, if that is known."""
    description: str
    """All but the batch size, which `max-batch` does not have."""


def load(
    name: str, batch: int | None, seq: int | None, lora: int | None, dtype: str | None
) -> Subject:
    function = _FUNCTION.fullmatch(name)
    if function and not Path(name).exists():
        subject = _from_function(name, _find(*function.groups()), batch, seq)
        if dtype is not None:
            raise click.UsageError(f"--dtype is for Hugging Face models. Set the type in {name}.")
    else:
        model = huggingface.build(name, dtype)
        batch_of, shape = huggingface.batches(model, seq)
        kind = str(model.dtype).removeprefix("torch.")
        subject = Subject(model, batch_of(batch or 1), batch_of, ("loss",), f"{shape}, {kind}")
    if lora is not None:
        huggingface.add_lora(subject.model, lora)
    return subject


def _find(place: str, name: str) -> Callable[..., Any]:
    is_file = place.endswith(".py")
    sys.path.insert(0, str(Path(place).resolve().parent if is_file else Path.cwd()))
    try:
        found = runpy.run_path(place) if is_file else vars(importlib.import_module(place))
    except Exception as error:
        raise ValueError(f"Cannot import {place!r}: {type(error).__name__}: {error}") from error
    if not callable(found.get(name)):
        raise ValueError(f"{place!r} has no function named {name!r}.")
    return found[name]


def _from_function(
    name: str, function: Callable[..., Any], batch: int | None, seq: int | None
) -> Subject:
    takes = inspect.signature(function).parameters
    given = {key: size for key, size in (("batch", batch), ("seq", seq)) if size is not None}

    def call(sizes: dict[str, int]) -> Any:
        try:
            return function(**{key: size for key, size in sizes.items() if key in takes})
        except Exception as error:
            raise ValueError(f"{name} failed with {type(error).__name__}: {error}") from error

    needs_batch = "batch" in takes and takes["batch"].default is inspect.Parameter.empty
    made = call({"batch": 1} | given if needs_batch else given)
    if isinstance(made, nn.Module) and hasattr(made, "main_input_name"):
        batch_of, shape = huggingface.batches(made, seq)
        return Subject(made, batch_of(batch or 1), batch_of, ("loss",), shape)
    if not (isinstance(made, tuple | list) and len(made) == 2 and isinstance(made[0], nn.Module)):
        raise ValueError(
            f"{name} must return a model and its example inputs, as in `return model, (x,)`, "
            f"but it returned a {type(made).__name__}."
        )
    for key in sorted(given.keys() - takes.keys()):
        raise click.UsageError(f"--{key} would have no effect: {name} has no parameter {key!r}.")

    def remade(size: int) -> Inputs:
        return call(given | {"batch": size})[1]

    description = f"{seq} tokens" if seq else ""
    return Subject(made[0], made[1], remade if "batch" in takes else None, None, description)


def optimizer_for(model: nn.Module, name: str) -> torch.optim.Optimizer:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    if not weights:
        raise ValueError("The model has no parameter that needs a gradient. Unfreeze some.")
    if name == "adamw":
        return torch.optim.AdamW(weights)
    return torch.optim.SGD(weights, momentum=0.9 if name == "momentum" else 0.0)
