"""Turns the command line's MODEL into a module and its inputs."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
import re
import runpy
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
from torch import nn

from autoremat.cli import huggingface, quantized
from autoremat.cli.images import Images
from autoremat.planning.options import Inputs

_DEFAULTS = {"batch": 1, "seq": huggingface.DEFAULT_LENGTH}
_FUNCTION = re.compile(r"(.+\.py|[\w.]+):(\w+)")


@dataclass(frozen=True)
class Subject:
    """The model that a command is asked about, and its inputs."""

    model: nn.Module
    inputs: Inputs
    """At the sizes that were asked for."""
    inputs_at: Callable[..., Inputs]
    """With others in their place, given as `batch=` or `seq=`."""
    sizes: set[str]
    """Those of the two that it takes."""
    sample: str
    """Such as "1024 tokens"."""
    weights: str = ""
    """How they are stored."""
    is_made_up: bool = False
    """Whether the inputs were made up here, for a transformers model that returns its loss."""
    is_traceable: bool = True
    """False where layers that can be traced stand in for some that cannot."""
    images: Images | None = None


def load(
    name: str,
    batch: int | None,
    seq: int | None,
    lora: int | None,
    dtype: str | None,
    quantize: str | None,
    images: int | None = None,
    image_size: int | None = None,
) -> Subject:
    if image_size and not images:
        raise click.UsageError("--image-size would have no effect without --images.")
    described = functools.partial(_from_transformers, batch, seq, images, image_size)
    function = _FUNCTION.fullmatch(name)
    if function and not Path(name).exists():
        subject = _from_function(name, _find(*function.groups()), batch, seq, described)
        if images and not subject.is_made_up:
            raise click.UsageError(f"--images would have no effect: {name} gives the inputs.")
        if dtype is not None:
            raise click.UsageError(f"--dtype is for Hugging Face models. Set the type in {name}.")
    else:
        model, stored = huggingface.build(name, dtype)
        quantize = quantize or (quantized.named_in(stored) if lora else None)
        if stored and not quantize:
            warnings.warn("The weights are counted unquantized.", stacklevel=1)
        subject = described(model)
    if quantize is not None:
        if not hasattr(subject.model, "main_input_name"):
            raise click.UsageError(f"--quantize is for Hugging Face models. Quantize in {name}.")
        quantized.quantize(subject.model, quantize)
        weights = " and ".join(filter(None, (subject.weights, quantize)))
        subject = dataclasses.replace(subject, weights=weights, is_traceable=quantize != "int8")
    if lora is not None:
        huggingface.add_lora(subject.model, lora)
    return subject


def _from_transformers(
    batch: int | None, seq: int | None, count: int | None, side: int | None, model: Any
) -> Subject:
    images = Images.of(model, count, side) if count else None
    inputs_at, sample = huggingface.batches(model, batch or 1, seq, images)
    sizes = {"batch", "seq"} if model.main_input_name == "input_ids" else {"batch"}
    weights = str(model.dtype).removeprefix("torch.")
    return Subject(model, inputs_at(), inputs_at, sizes, sample, weights, True, images=images)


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
    name: str,
    function: Callable[..., Any],
    batch: int | None,
    seq: int | None,
    described: Callable[[Any], Subject],
) -> Subject:
    """`described` makes up the inputs of a transformers model."""
    takes = inspect.signature(function).parameters
    given = {key: size for key, size in (("batch", batch), ("seq", seq)) if size is not None}
    needed = {key for key, taken in takes.items() if taken.default is inspect.Parameter.empty}
    sizes = {key: size for key, size in _DEFAULTS.items() if key in needed} | given

    def call(**others: int) -> Any:
        try:
            return function(**{key: n for key, n in (sizes | others).items() if key in takes})
        except Exception as error:
            raise ValueError(f"{name} failed with {type(error).__name__}: {error}") from error

    made = call()
    if isinstance(made, nn.Module) and hasattr(made, "main_input_name"):
        return described(made)
    if not (isinstance(made, tuple | list) and len(made) == 2 and isinstance(made[0], nn.Module)):
        raise ValueError(
            f"{name} must return a model and its example inputs, as in `return model, (x,)`, "
            f"but it returned a {type(made).__name__}."
        )
    for key in sorted(given.keys() - takes.keys()):
        raise click.UsageError(f"--{key} would have no effect: {name} has no parameter {key!r}.")
    sample = f"{sizes['seq']} tokens" if "seq" in sizes else ""
    return Subject(made[0], made[1], lambda **others: call(**others)[1], set(takes), sample)
