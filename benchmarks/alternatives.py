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
import workloads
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


def gradient_cache(work: Workload, pairs: int = 16) -> meter.Step:
    """GradCache (Gao et al., 2021): each encoder runs in parts, once for the loss and once more."""
    model = work.model
    encoders = (
        (lambda ids: model.text_projection(model.text_model(ids).pooler_output), "input_ids"),
        (lambda x: model.visual_projection(model.vision_model(x).pooler_output), "pixel_values"),
    )

    def step() -> None:
        with torch.no_grad():
            cached = [torch.cat([*map(f, work.batch[key].split(pairs))]) for f, key in encoders]
        text, image = (nn.functional.normalize(x.requires_grad_(), dim=-1) for x in cached)
        scores, own = text @ image.T * model.logit_scale.exp(), torch.arange(len(text))
        (sum(nn.functional.cross_entropy(s, own) for s in (scores, scores.T)) / 2).backward()
        del text, image, scores
        for (encode, key), whole in zip(encoders, cached, strict=True):
            for part, seed in zip(
                work.batch[key].split(pairs), whole.grad.split(pairs), strict=True
            ):
                encode(part).backward(seed)
        model.zero_grad(set_to_none=True)

    return step


def accumulated(work: Workload, parts: int = 4) -> meter.Step:
    """Gradient accumulation. The loss is the same only if it is a mean over equal samples."""
    columns = {name: tensor.chunk(parts) for name, tensor in work.batch.items()}
    batches = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def step() -> None:
        for batch in batches:
            (work.model(**batch).loss / len(batches)).backward()
        work.model.zero_grad(set_to_none=True)

    return step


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


def hand_tiled(work: Workload, tiles: int = 8) -> meter.Step:
    """The long-context recipe for a Llama: checkpointed blocks, a tiled MLP and a chunked loss."""

    def tiled(forward: Callable[..., torch.Tensor], x: torch.Tensor) -> torch.Tensor:
        return torch.cat([_dropped(forward, tile) for tile in x.chunk(tiles, 1)], 1)

    for block in work.blocks:
        block.mlp.forward = functools.partial(tiled, block.mlp.forward)
    checkpointed(work)
    decoder, head, ids = work.model.get_decoder(), work.model.lm_head, work.batch["input_ids"]

    def loss(hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        logits = head(hidden).flatten(0, 1)
        return nn.functional.cross_entropy(logits, labels.flatten(), reduction="sum")

    def total() -> Any:
        hidden = decoder(ids).last_hidden_state[:, :-1]
        pairs = zip(hidden.chunk(8 * tiles, 1), ids[:, 1:].chunk(8 * tiles, 1), strict=True)
        return sum(_dropped(loss, *pair) for pair in pairs)

    def step() -> None:
        (total() / ids[:, 1:].numel()).backward()
        work.model.zero_grad(set_to_none=True)

    return step


def hand_chunked(work: Workload, chunks: int = 32) -> meter.Step:
    """`preference` with checkpointed blocks, and its loss rewritten to make few logits at once."""
    checkpointed(work)
    policy, ids = work.model.policy, work.batch["input_ids"]
    cap = policy.config.final_logit_softcapping

    def per_token(hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        scores = ((policy.lm_head(hidden) / cap).tanh() * cap).log_softmax(-1)
        picked = scores.gather(-1, labels[..., None])[..., 0]
        return torch.stack([picked, -(scores.exp() * scores).sum(-1)])

    def step() -> None:
        hidden = policy.model(ids).last_hidden_state[:, :-1]
        pairs = zip(hidden.chunk(chunks, 1), ids[:, 1:].chunk(chunks, 1), strict=True)
        del hidden
        found = torch.cat([_dropped(per_token, *pair) for pair in pairs], -1)
        workloads.preference_loss(*found, work.batch["weights"]).backward()
        work.model.zero_grad(set_to_none=True)

    return step


def by_hand(work: Workload) -> meter.Step:
    """Only for the workloads in `BY_HAND`."""
    return hand_chunked(work) if isinstance(work.model, workloads.Preference) else hand_tiled(work)


_dropped = functools.partial(checkpoint, use_reentrant=False)
BY_HAND = ("llama", "llama_vocab", "llama_long", "preference")
SETTINGS: dict[str, Callable[[Workload], meter.Step]] = {
    **{f"checkpoint {s:.0%}": functools.partial(checkpointed, share=s) for s in (0.5, 0.75, 1)},
    "selective attention": functools.partial(checkpointed, keep=ATTENTION),
    "selective heavy": functools.partial(checkpointed, keep=HEAVY),
    **{f"inductor budget {b}": functools.partial(compiled, budget=b) for b in (1.0, 0.5, 0.2)},
    "inductor checkpoint 100%": compiled_blocks,
    "by hand": by_hand,
    "accumulation": accumulated,
    "GradCache": gradient_cache,
}
"""Each changes the workload that it is given. Measure a compiled one before making the next."""
