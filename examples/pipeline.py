"""A pipeline under 1F1B with one budget for every rank. Early stages recompute more than late ones.

    torchrun --standalone --nproc-per-node 4 examples/pipeline.py

It uses NCCL if every rank has a GPU, and else gloo. It exits non-zero unless the losses are exactly
those of the same run without autoremat.
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import autoremat
from autoremat.distributed import PipelineLayout

VOCABULARY, WIDTH, BLOCKS, MICRO_BATCHES, STEPS = 64, 64, 8, 8, 3
BUDGET = "6MiB"


def make_layer(index):
    torch.manual_seed(index)
    if index == 0:
        return nn.Embedding(VOCABULARY, WIDTH)
    if index == BLOCKS + 1:
        return nn.Linear(WIDTH, VOCABULARY)
    return nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, "gelu", batch_first=True)


def loss_fn(logits, targets):
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def train(module, device):
    stage = PipelineStage(module, dist.get_rank(), dist.get_world_size(), device)
    schedule = Schedule1F1B(stage, MICRO_BATCHES, loss_fn)
    optimizer = torch.optim.AdamW(module.parameters(), lr=1e-3)
    data = torch.Generator().manual_seed(0)
    ids = torch.randint(VOCABULARY, (4 * MICRO_BATCHES, 64), generator=data).to(device)
    history = []
    for _ in range(STEPS):
        losses = []
        if stage.is_last:
            # Otherwise the schedule holds every micro-batch's logits to the end of the step.
            schedule.step(target=ids, losses=losses, return_outputs=False)
            history.append(torch.stack(losses).mean().item())
        else:
            schedule.step(*([ids] if stage.is_first else []))
        optimizer.step()
        optimizer.zero_grad()
    return history


def main():
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpus else "cpu")
    if has_gpus:
        torch.cuda.set_device(device)
        torch.use_deterministic_algorithms(True, warn_only=True)
    dist.init_process_group("nccl" if has_gpus else "gloo")
    layout = PipelineLayout(layers=BLOCKS + 2, pp=dist.get_world_size(), method="layer")
    [indices] = layout.chunks(dist.get_rank())

    def build():
        return nn.Sequential(*map(make_layer, indices)).to(device)

    # CUDA's allocator rounds up and cuBLAS needs workspace, which a model this small would feel.
    module = autoremat.optimize(build(), "64MiB" if has_gpus else BUDGET, exact=True, time_limit=2)
    losses, plain = train(module, device), train(build(), device)
    report = autoremat.report(module)
    print(
        f"stage {dist.get_rank()}: peak {report.predicted_peak / 2**20:.1f} MiB of "
        f"{report.unplanned_peak / 2**20:.1f} unplanned, {report.overhead:.1%} more time"
        + (f"\nlosses:      {losses}\nwithout it:  {plain}" if losses else "")
        + "\n",
        end="",
    )
    dist.destroy_process_group()
    if losses != plain:
        raise SystemExit("The losses differ.")


if __name__ == "__main__":
    main()
