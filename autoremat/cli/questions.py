"""Turns a command's options into a model and the keywords for planning it."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from autoremat.values import budgets
from autoremat.values.hardware import Hardware, find
from autoremat.values.text import format_bytes

if TYPE_CHECKING:
    from torch import nn

    from autoremat.cli.subjects import Subject

_DEFAULT_HARDWARE = "h100"
_SPELLED = {"bf16": "bfloat16", "fp16": "float16"}
UNTRACEABLE = (
    "bitsandbytes' 8-bit layers cannot be traced or run again, so autoremat saves little with "
    "them. It plans nf4 in full."
)


@dataclass(frozen=True)
class Question:
    subject: Subject
    settings: dict[str, Any]
    """Keywords of `autoremat.plan`."""
    assumed: str
    """A sentence."""

    @property
    def model(self) -> nn.Module:
        return self.subject.model

    def line(self, limit: budgets.BudgetLike) -> str:
        """The call that trains as was planned."""
        is_total = isinstance(limit, budgets.Budget)
        budget = f'autoremat.Budget(total="{limit.total}")' if is_total else f'"{limit}"'  # type: ignore[union-attr]
        keywords = (
            budgets.parse(limit).kind in ("auto", "total") and "optimizer=optimizer",
            self.settings["exact"] and "exact=True",
            self.settings["outputs"] and 'outputs=["loss"]',
            self.settings.get("offload") and f'offload="{self.settings["offload"]}"',
        )
        return (
            f"autoremat.optimize({', '.join(['model', budget, *(str(k) for k in keywords if k)])})"
        )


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
    is_length_open: bool = False,
    **settings: Any,
) -> Iterator[Question]:
    """Planning belongs inside the block."""
    card, autocast = _card(hardware, gpu_memory), _SPELLED.get(autocast or "", autocast)
    if offload is not None:
        _bytes("--offload", offload)
        settings["offload"] = offload
    if quantize and not lora:
        raise click.UsageError("Quantized weights cannot be trained: give --lora with --quantize.")
    mesh = settings.get("mesh") or {}
    if (mesh and quantize) or (lora and mesh.get("tp", 1) > 1):
        raise click.UsageError("--mesh cannot split quantized weights, nor adapters by tp.")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler that measures is talkative.
    # Whatever the model's code prints must stay out of the JSON.
    with contextlib.redirect_stdout(sys.stderr):
        with _uncollected():
            from autoremat.cli import optimizers, subjects

            subject = subjects.load(model, batch, seq, lora, dtype, quantize)
        if card is None and any(weight.is_meta for weight in subject.model.parameters()):
            card = find(_DEFAULT_HARDWARE)
        settings |= {"hardware": card, "outputs": None if all_outputs else subject.outputs}
        if optimizer is not None:
            settings["optimizer"] = optimizers.of(subject.model, optimizer)
        assumed = (
            batch and f"batch {batch}",
            not is_length_open and subject.sample,
            subject.weights,
            autocast and f"{autocast} autocast",
            lora and f"LoRA rank {lora}",
            optimizer,
            *(f"{name}={size}" for name, size in mesh.items()),
            offload and f"offload to {offload}",
            settings["outputs"] and 'outputs=["loss"]',
        )
        listed = ", ".join(str(part) for part in assumed if part)
        with _autocast(subject, autocast):
            yield Question(subject, settings, f"Planned for {model}{listed and ': '}{listed}.")


def _card(name: str | None, memory: str | None) -> Hardware | None:
    if memory is None:
        return None if name is None else find(name)
    card, nbytes = find(name or _DEFAULT_HARDWARE), _bytes("--gpu-memory", memory)
    return dataclasses.replace(card, memory=nbytes, name=f"{card.name} ({format_bytes(nbytes)})")


def _bytes(flag: str, text: str) -> int:
    with contextlib.suppress(ValueError):
        if (limit := budgets.parse(text)).kind == "bytes":
            return int(limit.amount)
    raise click.UsageError(f"{flag} takes a size with its unit, such as 64GiB, not {text!r}.")


def _autocast(subject: Subject, dtype: str | None) -> contextlib.AbstractContextManager[Any]:
    import torch

    from autoremat.devices.placement import device_of

    if dtype is None:
        return contextlib.nullcontext()
    return torch.autocast(
        device_of(subject.model, (), {}, meta_ok=True).type, getattr(torch, dtype)
    )


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """Importing torch and transformers makes a million lasting objects. Searching them for garbage
    over and over would take seconds."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
