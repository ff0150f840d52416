"""Train at pp=2, save, and resume under three other pipeline layouts.

    python examples/pipeline_resume.py

It starts its own ranks on the CPU, and exits non-zero unless every resumed run continues with
exactly the losses of the run that was not interrupted.
"""

import datetime
import json
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B

from autoremat.distributed import PipelineLayout, load_checkpoint, save_checkpoint

VOCABULARY, WIDTH, HEADS, LENGTH, BLOCKS = 64, 32, 4, 16, 10
LAYERS = BLOCKS + 2
MICRO_BATCHES, MICRO_BATCH = 4, 2
SAVE_AT, STEPS = 4, 8
TIED = ("0.weight", f"{LAYERS - 1}.weight")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        # With a generator of its own, a block draws the same dropout masks on any rank.
        self.generator = torch.Generator().manual_seed(torch.initial_seed())

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        hidden = F.gelu(self.up(self.norm2(x)))
        keep = torch.rand(hidden.shape, generator=self.generator) > 0.1
        return x + self.down(hidden * keep / 0.9)


def make_layer(index, seed):
    torch.manual_seed(seed + index)
    if 0 < index < LAYERS - 1:
        return Block()
    ends = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
    layer = ends[index > 0]
    nn.init.normal_(layer.weight, std=0.05, generator=torch.Generator().manual_seed(seed))
    return layer


def loss_fn(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def make_step(chunks, layout, rank):
    """A function that runs all micro-batches and returns their losses on the last rank."""

    def alone(tokens, targets):
        pairs = zip(tokens.chunk(MICRO_BATCHES), targets.chunk(MICRO_BATCHES), strict=True)
        losses = [loss_fn(chunks[0](x), y) for x, y in pairs]
        for loss in losses:
            loss.backward()
        return losses

    if layout.pp == 1:
        return alone
    count = layout.pp * layout.vpp
    # Given the shapes, a stage runs no trial forward pass, which would draw dropout masks.
    shapes = [
        torch.zeros(MICRO_BATCH, LENGTH, dtype=torch.long),
        *[torch.zeros(MICRO_BATCH, LENGTH, WIDTH, requires_grad=True)] * (count - 1),
        torch.zeros(MICRO_BATCH, LENGTH, VOCABULARY, requires_grad=True),
    ]
    stages = [
        PipelineStage(chunk, c, count, torch.device("cpu"), shapes[c], shapes[c + 1])
        for c, chunk in zip(range(rank, count, layout.pp), chunks, strict=True)
    ]
    kind, given = (ScheduleInterleaved1F1B, stages) if layout.vpp > 1 else (Schedule1F1B, stages[0])
    schedule = kind(given, MICRO_BATCHES, loss_fn=loss_fn, scale_grads=False)

    def pipelined(tokens, targets):
        losses = []
        schedule.step(*([tokens] if rank == 0 else []), target=targets, losses=losses)
        return losses

    return pipelined


def sum_tied_gradients(layers):
    copies = [layers[index].weight for index in (0, LAYERS - 1) if index in layers]
    total = sum((copy.grad for copy in copies), torch.zeros(VOCABULARY, WIDTH))
    dist.all_reduce(total)
    for copy in copies:
        copy.grad = total.clone()


def train(rank, layout, folder, resume):
    # A resumed run starts from other seeds, so all that it gets right comes from the checkpoint.
    seed = 1000 if resume else 0
    layers = {i: make_layer(i, seed) for chunk in layout.chunks(rank) for i in chunk}
    chunks = [nn.Sequential(*(layers[i] for i in chunk)) for chunk in layout.chunks(rank)]
    optimizer = torch.optim.AdamW(nn.ModuleList(chunks).parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    generators = {f"dropout {i}": m.generator for i, m in layers.items() if isinstance(m, Block)}
    generators["data"] = torch.Generator().manual_seed(seed)
    state = {"optimizer": optimizer, "scheduler": scheduler, "generators": generators}

    start = load_checkpoint(folder / "checkpoint", chunks, layout, **state) if resume else 0

    run, losses = make_step(chunks, layout, rank), []
    for step in range(start, STEPS):
        if step == SAVE_AT and not resume:
            save_checkpoint(folder / "checkpoint", chunks, layout, step=step, tied=[TIED], **state)
        first = torch.randint(16, (MICRO_BATCHES * MICRO_BATCH, 1), generator=generators["data"])
        text = (first + torch.arange(LENGTH + 1)) % VOCABULARY
        losses.append(sum(loss.item() for loss in run(text[:, :-1].contiguous(), text[:, 1:])))
        sum_tied_gradients(layers)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return [loss / MICRO_BATCHES for loss in losses]


def run_rank(rank, layout, folder, resume):
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    store = dist.FileStore(str(folder / f"store-{layout.pp}-{layout.vpp}"), layout.pp)
    patience = datetime.timedelta(minutes=2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=layout.pp, timeout=patience)
    losses = train(rank, layout, folder, resume)
    if rank == layout.pp - 1:
        (folder / "losses.json").write_text(json.dumps(losses))
    dist.barrier()
    dist.destroy_process_group()


def launch(layout, folder, resume):
    arguments = (layout, folder, resume)
    torch.multiprocessing.start_processes(run_rank, arguments, layout.pp, start_method="forkserver")
    return json.loads((folder / "losses.json").read_text())


def main():
    # New ranks are forked from a server that has imported these once.
    multiprocessing.set_forkserver_preload(["torch.distributed.pipelining", "torch._dynamo"])
    resumed = {
        "pp=2, vpp=2": PipelineLayout(layers=LAYERS, pp=2, vpp=2, method="layer"),
        "pp=4": PipelineLayout(layers=LAYERS, pp=4),
        "one process": PipelineLayout(layers=LAYERS, pp=1),
    }
    mismatches = 0
    with tempfile.TemporaryDirectory() as name:
        expected = launch(PipelineLayout(layers=LAYERS, pp=2), Path(name), False)[SAVE_AT:]
        print(f"Losses after the checkpoint at step {SAVE_AT}")
        print(f"{'pp=2, uninterrupted':20}", *(f"{loss:.7f}" for loss in expected))
        for label, layout in resumed.items():
            losses = launch(layout, Path(name), True)
            verdict = "identical" if losses == expected else "MISMATCH"
            print(f"{label:20}", *(f"{loss:.7f}" for loss in losses), verdict)
            mismatches += losses != expected
    return 1 if mismatches else 0


if __name__ == "__main__":
    sys.exit(main())
