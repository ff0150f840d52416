"""The models and calls behind the fixtures. Pickles name these classes, so they keep their names.

It uses public names only, and so runs under any release.
"""

import dataclasses
import inspect
import io
import pickle
import pickletools
import types
import zipfile
from importlib import import_module
from pathlib import Path

import click
import torch
from torch import nn
from torch.nn import functional

import autoremat
from autoremat.distributed import PipelineLayout

FIXTURES = Path(__file__).parent / "fixtures"
WIDTH = 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).tanh().sin())


class Stack(nn.Module):
    """Its output is not a scalar."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(4))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


class Scalar(Stack):
    def forward(self, x):
        return super().forward(x).pow(2).mean()


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(257) + 0.5)

    def forward(self, x):
        x = x * self.scale
        for _ in range(8):
            x = functional.dropout(x, 0.3) + 0.25
        return x.sum()


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.head = nn.Linear(WIDTH, 2), nn.Linear(2, 1009, bias=False)

    def forward(self, x):
        return functional.cross_entropy(self.head(self.mix(x).tanh()), x.argmax(1))


def build(kind):
    torch.manual_seed(0)
    return kind()


def batch(kind):
    width = 257 if kind is Masked else WIDTH
    return torch.randn(512, width, generator=torch.Generator().manual_seed(1))


def squared(model, x):
    output = model(x)
    return output.pow(2).mean() if output.dim() else output


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def example(batch=512):
    """For the command line."""
    return build(Scalar), (torch.zeros(batch, WIDTH),)


PLANS = {
    "plain": (Scalar, "60%", {"exact": True}),
    "outside-loss": (Stack, "70%", {"exact": True}),
    "masks": (Masked, "50%", {"exact": True}),
    "head": (Head, "40%", {}),
    "policy": (Scalar, None, {"exact": True, "policy": autoremat.Policy(recompute="layers.1")}),
}
"""The model, the budget and the options of `optimize` for each `plan-NAME.json`."""

COMMANDS = {
    "plan": "plan --budget 60% --exact --hardware a100 --time-limit 1 --json",
    "frontier": "frontier --points 3 --exact --hardware a100 --time-limit 0.3 --json",
    "max-batch": "max-batch --budget 64KiB --exact --hardware a100 --time-limit 0.2 --json",
}


def command_line(name):
    command, *options = COMMANDS[name].split()
    return [command, "released_kit:example", *options]


class Training:
    """All that a checkpoint holds: tied 16-bit weights, their masters, and what steps them."""

    layout = PipelineLayout(layers=4, pp=1)

    def __init__(self, seed):
        torch.manual_seed(seed)
        self.model = Scalar().bfloat16()
        self.model.layers[3].up.weight = self.model.layers[0].up.weight
        self.masters = {p: p.detach().float() for p in self.model.parameters()}
        self.optimizer = torch.optim.AdamW(list(self.masters.values()), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.5)
        self.data = torch.Generator().manual_seed(seed)
        self.state = {
            "optimizer": self.optimizer,
            "scheduler": self.scheduler,
            "master_weights": self.masters,
            "generators": {"data": self.data},
        }

    def step(self):
        self.model(torch.randn(4, WIDTH, generator=self.data).bfloat16()).backward()
        for parameter, master in self.masters.items():
            master.grad, parameter.grad = parameter.grad.float(), None
        self.optimizer.step()
        self.scheduler.step()
        for parameter, master in self.masters.items():
            parameter.data.copy_(master)

    def facts(self):
        return {
            "model": dict(self.model.state_dict()),
            "masters": list(self.masters.values()),
            "optimizer": self.optimizer.state_dict()["state"],
            "rates": [self.optimizer.param_groups[0]["lr"], self.scheduler.last_epoch],
            "data": self.data.get_state(),
        }


def saved(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def names_in(data):
    """The classes and functions of autoremat that a `torch.save` file names."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        [name] = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        codes = pickletools.genops(archive.read(name))
        named = (text for code, text, _ in codes if code.code == pickle.GLOBAL.decode())
        return {text.replace(" ", ":") for text in named if text.startswith("autoremat")}


def resolve(name):
    module, _, attributes = name.partition(":")
    found = import_module(module)
    for attribute in attributes.split("."):
        found = getattr(found, attribute)
    return found


def parameters(function):
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in found
        if not p.name.startswith("_")
    ]


def members(kind):
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    own = {name for name in dir(kind) if not any(hasattr(b, name) for b in (Exception, tuple))}
    return sorted(name for name in own | {field.name for field in fields} if name[0] != "_")


def describe(value):
    """What a caller can rely on."""
    if not isinstance(value, type):
        return {"parameters": parameters(value)}
    methods = {name: getattr(value, name, None) for name in members(value)}
    kinds = types.FunctionType | types.MethodType
    return {
        "parameters": parameters(value),
        "bases": [base.__name__ for base in value.__mro__ if base.__module__ == "builtins"],
        "members": {n: parameters(m) if isinstance(m, kinds) else None for n, m in methods.items()},
    }


def flags(command, path="autoremat"):
    """Each command's arguments and options, with their defaults and choices."""
    found = {path: {}}
    for parameter in command.params:
        default = parameter.default if isinstance(parameter.default, str | int | float) else None
        for spelling in (*parameter.opts, *parameter.secondary_opts):
            found[path][spelling] = {
                "default": default or None,
                "required": parameter.required,
                "values": 0 if getattr(parameter, "is_flag", False) else parameter.nargs,
                "choices": list(getattr(parameter.type, "choices", ())),
            }
    for name in command.list_commands(None) if isinstance(command, click.Group) else ():
        found |= flags(command.get_command(None, name), f"{path} {name}")
    return found
