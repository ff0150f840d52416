"""What a PyTorch user would pick in place of autoremat, each as a step to measure."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts, noop_context_fn

import meter
from workloads import Workload

aten = torch.ops.aten
ATTENTION = [
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
]
HEAVY = [*ATTENTION, aten.mm.default, aten.addmm.default, aten.convolution.default]


def stepper(model: nn.Module, batch: dict[str, Any]) -> meter.Step:
    """Forward and backward, from no gradients to no gradients. Only the loss is held."""

    def step() -> None:
        model(**batch).loss.backward()
        model.zero_grad(set_to_none=True)

    return step


def checkpointed(work: Workload, share: float = 1.0, keep: list[Any] | None = None) -> meter.Step:
    """Checkpoint the first `share` of the blocks, keeping the results of the operators `keep`."""
    contexts = functools.partial(create_selective_checkpoint_contexts, keep)
    for block in work.blocks[: round(share * len(work.blocks))]:
        block.forward = functools.partial(
            checkpoint,
            block.forward,
            use_reentrant=False,
            context_fn=contexts if keep else noop_context_fn,
        )
    return stepper(work.model, work.batch)


def compiled(work: Workload, budget: float, backend: str = "inductor") -> meter.Step:
    """`torch.compile` with `activation_memory_budget`."""
    torch.compiler.reset()
    model = torch.compile(lambda **batch: work.model(**batch).loss, backend=backend, dynamic=False)

    def step() -> None:
        with torch._functorch.config.patch(activation_memory_budget=budget):
            model(**work.batch).backward()
        work.model.zero_grad(set_to_none=True)

    return step


def compiled_blocks(work: Workload) -> meter.Step:
    """Every block checkpointed and then compiled, as large pretraining runs do."""
    torch.compiler.reset()
    torch._dynamo.config.recompile_limit = 64  # ResNet's blocks share code but not shapes.
    for block in work.blocks:
        block.forward = torch.compile(
            functools.partial(checkpoint, block.forward, use_reentrant=False), dynamic=False
        )
    return stepper(work.model, work.batch)


SETTINGS: dict[str, Callable[[Workload], meter.Step]] = {
    **{f"checkpoint {s:.0%}": functools.partial(checkpointed, share=s) for s in (0.5, 0.75, 1)},
    "selective attention": functools.partial(checkpointed, keep=ATTENTION),
    "selective heavy": functools.partial(checkpointed, keep=HEAVY),
    **{f"inductor budget {b}": functools.partial(compiled, budget=b) for b in (1.0, 0.5, 0.2)},
    "inductor checkpoint 100%": compiled_blocks,
}
"""Each changes the workload that it is given. Measure a compiled one before making the next."""
