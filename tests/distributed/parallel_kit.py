"""A small transformer, the ways to split it, and a comparison with plain PyTorch."""

import torch
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn import functional

import autoremat

import meter

WIDTH, HEAD, VOCABULARY, BATCH, LENGTH = 32, 8, 32, 4, 64
QUICK = {"exact": True, "time_limit": 0.3}
_MESHES = {}


def mesh_of(**sizes):
    key = tuple(sizes.items())
    if key not in _MESHES:
        _MESHES[key] = init_device_mesh("cpu", (*sizes.values(),), mesh_dim_names=(*sizes,))
    return _MESHES[key]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x):
        parts = (f(x).unflatten(2, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = functional.scaled_dot_product_attention(*parts, is_causal=True)
        return self.o(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.first, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.second, self.up = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH)
        self.drop, self.down = nn.Dropout(dropout), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        x = x + self.attention(self.first(x))
        return x + self.down(self.drop(functional.gelu(self.up(self.second(x)))))


class Transformer(nn.Module):
    """Without `is_first` it takes hidden states, and without `is_last` it returns them."""

    def __init__(self, blocks=4, is_first=True, is_last=True, dropout=0.1, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(VOCABULARY, WIDTH) if is_first else None
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(blocks))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False) if is_last else None

    def forward(self, x, labels=None, mask=None):
        x = self.embed(x) if self.embed else x
        if mask is not None and not mask.all():
            x = x * mask[..., None]
        for block in self.blocks:
            x = block(x)
        x = self.head(x) if self.head else x
        return x if labels is None else cross_entropy(x, labels)


def cross_entropy(logits, labels):
    return functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def tensor_parallel(model, mesh, sequence=False):
    between = Shard(1) if sequence else Replicate()
    plan = {f"attention.{name}": ColwiseParallel(input_layouts=between) for name in "qkv"}
    plan["up"] = ColwiseParallel(input_layouts=between)
    plan |= {name: RowwiseParallel(output_layouts=between) for name in ("attention.o", "down")}
    if sequence:
        plan |= {name: SequenceParallel() for name in ("first", "second")}
    for block in model.blocks:
        parallelize_module(block, mesh, plan)
    ends = {
        "embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=between),
        "head": ColwiseParallel(input_layouts=between, output_layouts=Replicate()),
    }
    return parallelize_module(model, mesh, {n: s for n, s in ends.items() if getattr(model, n)})


def sharded(model, mesh, **options):
    for block in model.blocks:
        fully_shard(block, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def tokens(seed, batch=BATCH, length=LENGTH):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(VOCABULARY, (batch, length), generator=generator)


def bits(tensor):
    if tensor is None:
        return None
    local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    data = local.detach().contiguous().flatten().view(torch.uint8).numpy().tobytes()
    return data, str(getattr(tensor, "placements", ""))


def language_step(replica):
    batches = [(ids, ids.roll(1, 1)) for ids in (tokens(100 * replica + n) for n in range(10))]

    def step(model, number):
        loss = model(*batches[number])
        loss.backward()
        return [loss.detach()]

    return step


def train(model, step, steps=10, metered=2):
    """The bits of every loss and gradient, and the highest of the last steps' peaks."""
    history, peaks, parameters = [], [], list(model.parameters())
    for number in range(steps):
        torch.manual_seed(number)
        losses = []
        if number < steps - metered:
            losses += step(model, number)
        else:
            peaks.append(meter.peak(lambda: losses.extend(step(model, number))))  # noqa: B023
        parameters = list(model.parameters())
        history.append([*map(bits, losses), *(bits(p.grad) for p in parameters)])
        with torch.no_grad():
            for parameter in parameters:
                if parameter.grad is not None:
                    parameter -= 0.1 * parameter.grad
                parameter.grad = None
    return history, max(peaks, default=0)


def compared(build, step, share=0.6, steps=10, **options):
    """`build(optimize)` makes the model, and calls `optimize` on what is to be optimized."""
    plain, unplanned = train(build(lambda model: model), step, steps)
    budget = int(share * unplanned)
    model = build(lambda model: autoremat.optimize(model, budget, **QUICK | options))
    ours, peak = train(model, step, steps)
    report = autoremat.report(model.modules if isinstance(model, Line) else model)
    return {
        "same": [a == b for a, b in zip(ours, plain, strict=True)],
        "sizes": (peak, report.predicted_peak, report.budget, budget),
        "unplanned": (unplanned, report.unplanned_peak),
        "overhead": report.overhead,
        "counts": (report.captures, report.solves),
        "text": str(report),
    }


def assert_alike_within_budget(ranks):
    for found in ranks:
        assert all(found["same"]), found["same"]
        assert list(found["sizes"]) == sorted(found["sizes"])


class Line:
    """One rank's stages under a schedule, with what `train` needs of a model."""

    def __init__(self, optimize, kind, group, chunks=1, blocks=2, micro_batches=8, split=None):
        rank, size = group.rank(), group.size()
        self.count, indices = size * chunks, range(rank, size * chunks, size)
        made = (Transformer(blocks, i == 0, i == self.count - 1, seed=i) for i in indices)
        self.modules = nn.ModuleList(map(split or (lambda module: module), made))
        optimize(self.modules)
        stages = [
            pipelining.PipelineStage(module, index, self.count, torch.device("cpu"), group=group)
            for module, index in zip(self.modules, indices, strict=True)
        ]
        self.is_first, self.is_last = 0 in indices, self.count - 1 in indices
        self.schedule = kind(stages if chunks > 1 else stages[0], micro_batches, cross_entropy)
        batches = (tokens(number, 2 * micro_batches) for number in range(10))
        self._batches = [(ids, ids.roll(1, 1)) for ids in batches]
        self.parameters = self.modules.parameters

    def step(self, number):
        (ids, labels), losses = self._batches[number], []
        self.schedule.step(
            *([ids] if self.is_first else []),
            **({"target": labels, "losses": losses} if self.is_last else {}),
        )
        return [loss.detach() for loss in losses]


def each_chunk(optimize):
    return lambda modules: [optimize(module) for module in modules]
