"""Turns a command's options into a model and the keywords for planning it."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import os
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from autoremat.values import budgets
from autoremat.values.hardware import Hardware, find
from autoremat.values.text import format_bytes

if TYPE_CHECKING:
    from autoremat.cli.subjects import Subject

_DEFAULT_HARDWARE = "h100"
_SPELLED = {"bf16": "bfloat16", "fp16": "float16"}
UNTRACEABLE = (
    "bitsandbytes' 8-bit layers cannot be traced or run again, so autoremat saves little with "
    "them. It plans nf4 in full."
)


@dataclass(frozen=True)
class Question:
    """A command's model, and how it is to be planned."""

    subject: Subject
    settings: dict[str, Any]
    """Keywords of `autoremat.plan`."""
    assumed: str
    """A sentence that says what is planned."""
    parked: int
    """The bytes of the weights that stay in host memory."""

    def line(self, limit: budgets.BudgetLike) -> str:
        """The call that trains as was planned."""
        is_total = isinstance(limit, budgets.Budget)
        arguments = (
            f'autoremat.Budget(total="{limit.total}")' if is_total else f'"{limit}"',  # type: ignore[union-attr]
            budgets.parse(limit).kind in ("auto", "total") and "optimizer=optimizer",
            self.settings["exact"] and "exact=True",
            self.settings["outputs"] and 'outputs=["loss"]',
            self.settings["offload"] and f'offload="{self.settings["offload"]}"',
        )
        model = 'autoremat.park(model, "cuda")' if self.parked else "model"
        return f"autoremat.optimize({model}, {_listed(*arguments)})"


def limit_of(budget: str, total: bool) -> budgets.BudgetLike:
    """Checked at once, so that a slip does not wait for the model to load."""
    budgets.parse(budget)
    return budgets.Budget(total=budget) if total else budget


@contextlib.contextmanager
def asking(
    model: str,
    hardware: str | None,
    gpu_memory: str | None,
    offload: str | None,
    lora: int | None,
    quantize: str | None,
    dtype: str | None,
    autocast: str | None,
    all_outputs: bool,
    batch: int | None = None,
    seq: int | None = None,
    optimizer: str | None = None,
    images: int | None = None,
    image_size: int | None = None,
    sought: str | None = None,
    park: bool = False,
    **settings: Any,
) -> Iterator[Question]:
    """Load the model, for planning inside the block. A search names the size that is `sought`."""
    card, autocast = _card(hardware, gpu_memory), _SPELLED.get(autocast or "", autocast)
    settings["offload"] = offload is not None and _bytes("--offload", offload) and offload
    if quantize and not lora:
        raise click.UsageError("Quantized weights cannot be trained: give --lora with --quantize.")
    mesh = settings.get("mesh") or {}
    if (mesh and quantize) or (lora and mesh.get("tp", 1) > 1):
        raise click.UsageError("--mesh cannot split quantized weights, nor adapters by tp.")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler that measures is talkative.
    # Whatever the model's code prints must stay out of the JSON.
    with contextlib.redirect_stdout(sys.stderr):
        # Importing torch and transformers makes a million lasting objects. Searching them for
        # garbage over and over would take seconds.
        gc.disable()
        try:
            import torch

            from autoremat.cli import optimizers, subjects
            from autoremat.devices.placement import device_of

            subject = subjects.load(model, batch, seq, lora, dtype, quantize, images, image_size)
        finally:
            gc.freeze()
            gc.enable()
        if not (subject.is_traceable or sought):
            message = f"Only the unplanned peak will hold in training: {UNTRACEABLE}"
            warnings.warn(message, stacklevel=1)
        if card is None and any(weight.is_meta for weight in subject.model.parameters()):
            card = find(_DEFAULT_HARDWARE)
        parked = _park(subject.model) if park else 0
        outputs = ("loss",) if subject.is_made_up and not all_outputs else None
        settings |= {"hardware": card, "outputs": outputs}
        if optimizer is not None:
            settings["optimizer"] = optimizers.of(subject.model, optimizer)
        each = subject.images
        assumed = _listed(
            batch and f"batch {batch}",
            sought != "seq" and subject.sample,
            each and f"{images} images of {each.side} pixels and {each.tokens} tokens",
            subject.weights,
            autocast and f"{autocast} autocast",
            lora and f"LoRA rank {lora}",
            optimizer,
            *(f"{name}={size}" for name, size in mesh.items()),
            parked and f"{format_bytes(parked)} of weights parked in host memory",
            offload and f"offload to {offload}",
            outputs and 'outputs=["loss"]',
        )
        casting: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        if autocast is not None:
            place = device_of(subject.model, (), {}, meta_ok=True)
            casting = torch.autocast(place.type, getattr(torch, autocast))
        with casting:
            yield Question(
                subject, settings, f"Planned for {model}{assumed and ': '}{assumed}.", parked
            )


def _park(model: Any) -> int:
    from autoremat.api.parking import park
    from autoremat.devices.parked import is_parked

    weights = [*park(model, next(model.parameters()).device).parameters()]
    if not any(map(is_parked, weights)):
        raise click.UsageError("--park is for frozen weights, and there are none. Give --lora.")
    return sum(weight.nbytes for weight in weights if is_parked(weight))


def _listed(*parts: object) -> str:
    return ", ".join(str(part) for part in parts if part)


def _card(name: str | None, memory: str | None) -> Hardware | None:
    if memory is None:
        return None if name is None else find(name)
    card, nbytes = find(name or _DEFAULT_HARDWARE), _bytes("--gpu-memory", memory)
    return dataclasses.replace(card, memory=nbytes, name=f"{card.name} ({format_bytes(nbytes)})")


def _bytes(flag: str, text: str) -> int:
    if (nbytes := budgets.bytes_in(text)) is None:
        raise click.UsageError(f"{flag} takes a size with its unit, such as 64GiB, not {text!r}.")
    return nbytes
