"""A small model in stages, and views of its state that share no code with autoremat's."""

import hashlib
import json
from pathlib import Path

import torch
from click.testing import CliRunner
from torch import nn

from autoremat.cli import main
from autoremat.distributed import PipelineLayout, save_checkpoint

WIDTH, VOCABULARY = 4, 7
TIED = [("embed.weight", "head.weight")]


class Block(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index = index
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.register_buffer("count", torch.randint(1000, ()))

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Chunk(nn.Module):
    """The blocks `indices` of `total`, numbered from 0, and any end of the model."""

    def __init__(self, indices, total, tie=True):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH) if 0 in indices else None
        self.layers = nn.ModuleList(Block(index) for index in indices)
        self.norm = nn.LayerNorm(WIDTH) if total - 1 in indices else None
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False) if self.norm else None
        if tie and self.embed and self.head:
            self.head.weight = self.embed.weight

    def forward(self, x):
        for module in filter(None, [self.embed, *self.layers, self.norm, self.head]):
            x = module(x)
        return x


class Rank:
    """One rank's training state, with weight decay off for vectors."""

    def __init__(self, layout, rank=0, *, seed=0, mixed=False, tie=True, shard=None):
        torch.manual_seed(seed)
        self.layout, self.rank = layout, rank
        self.chunks = [Chunk(chunk, layout.layers, tie) for chunk in layout.chunks(rank)]
        self.whole = nn.ModuleList(self.chunks) if layout.vpp > 1 else self.chunks[0]
        self.whole.to(torch.bfloat16 if mixed else torch.float32)
        for chunk in self.chunks if shard else ():
            shard(chunk)
        self.masters = {p: p.detach().float() for p in self.whole.parameters()} if mixed else {}
        stepped = [self.masters.get(p, p) for p in self.whole.parameters()]
        groups = [
            {"params": [p for p in stepped if p.dim() > 1], "lr": 0.1},
            {"params": [p for p in stepped if p.dim() == 1], "lr": 0.03, "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 9)
        self.data = torch.Generator().manual_seed(seed)

    @classmethod
    def trained(cls, layers, **options):
        self = cls(PipelineLayout(layers=layers, pp=1), **options)
        self.train(2)
        return self

    def train(self, steps):
        losses = []
        for _ in range(steps):
            tokens = torch.randint(VOCABULARY, (6,), generator=self.data)
            loss = nn.functional.cross_entropy(self.whole(tokens), tokens.roll(1))
            loss.backward()
            for parameter, master in self.masters.items():
                master.grad = parameter.grad.float()
            self.optimizer.step()
            self.scheduler.step()
            self.whole.zero_grad()
            for parameter, master in self.masters.items():
                parameter.data.copy_(master)
            losses.append(loss.item())
        return losses

    @property
    def state(self):
        return {
            "optimizer": self.optimizer,
            "scheduler": self.scheduler,
            "master_weights": self.masters,
            "generators": {"data": self.data},
            "rank": self.rank,
        }

    def save(self, path, **options):
        save_checkpoint(path, self.chunks, self.layout, **{"step": 2, **self.state, **options})
        return path

    def take(self, path):
        """Load a per-rank file with nothing but torch."""
        saved = torch.load(path, weights_only=True)
        models = saved["model"] if self.layout.vpp > 1 else [saved["model"]]
        for chunk, model in zip(self.chunks, models, strict=True):
            chunk.load_state_dict(model)
        for name, parameter in self.whole.named_parameters() if self.masters else ():
            self.masters[parameter].copy_(saved["master"][name])
        self.optimizer.load_state_dict(saved["optimizer"])
        self.scheduler.load_state_dict(saved["scheduler"])
        self.data.set_state(saved["generators"]["data"])
        return saved["step"]

    def facts(self):
        """Every value, named after the index that each block itself knows."""
        facts = {"scheduler": self.scheduler.state_dict(), "data": self.data.get_state()}
        for index, group in enumerate(self.optimizer.param_groups):
            facts[f"group {index}"] = {k: v for k, v in group.items() if "param" not in k}
        for chunk in self.chunks:
            owners = {f"block {block.index}": block for block in chunk.layers}
            owners |= {n: m for n, m in chunk.named_children() if n != "layers"}
            for owner, module in owners.items():
                for name, tensor in module.state_dict(keep_vars=True).items():
                    stepped = self.masters.get(tensor, tensor)
                    state = self.optimizer.state.get(stepped, {})
                    facts[f"{owner} {name}"] = [tensor, stepped, state]
        return bits(facts)

    def differences(self, expected):
        return [name for name, value in self.facts().items() if value != expected[name]]


def bits(value):
    if isinstance(value, torch.Tensor):
        value = value.full_tensor() if hasattr(value, "full_tensor") else value
        data = value.detach().reshape(-1).view(torch.uint8).numpy().tobytes()
        return (value.dtype, tuple(value.shape), data)
    if isinstance(value, dict):
        return {key: bits(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [bits(item) for item in value]
    return value


def digests(folder):
    files = (path for path in sorted(Path(folder).rglob("*")) if path.is_file())
    return {str(path): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def flip(path, position, bit=6):
    data = bytearray(path.read_bytes())
    data[position] ^= 1 << bit
    path.write_bytes(data)


def as_version_1(folder):
    """Version 1 wrote the same files, and no checksums."""
    manifest = json.loads((folder / "autoremat.json").read_text())
    del manifest["checksums"], manifest["sha256"]
    (folder / "autoremat.json").write_text(json.dumps(manifest | {"version": 1}))
    return folder


def command(*arguments):
    return CliRunner().invoke(main, ["checkpoint", *map(str, arguments)], catch_exceptions=False)


def convert(source, destination, *options):
    result = command("convert", source, destination, *options)
    assert result.exit_code == 0, result.output
    return destination


def refusal(*arguments):
    result = command(*arguments)
    assert result.exit_code != 0, result.output
    return result.output
