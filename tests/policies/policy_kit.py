"""Transformers of several families, and a count of what really runs again in a step."""

import collections
import copy
import math

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import autoremat

import helpers
import models

LAYERS = 4
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
WATCHED = ("mm", "addmm", "attention", "softmax", "silu", "gelu", "tanh", "rsqrt", "layer_norm")


class Runs(TorchDispatchMode):
    """Counts each linear's forward by its module's name, and the `WATCHED` operators by theirs.

    A linear's forward is told from its backward by the strides of the weight that it is given.
    """

    def __init__(self, model):
        super().__init__()
        self.counts = collections.Counter()
        self._linears = {
            (module.weight.data_ptr(), weight.stride()): name
            for name, module in model.named_modules()
            if type(module).__name__ in ("Linear", "Conv1D") and hasattr(module, "weight")
            for weight in [module.weight.T if isinstance(module, nn.Linear) else module.weight]
        }

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.__name__.partition(".")[0]
        if name in ("mm", "addmm"):
            self.counts[self._linears.get((args[-1].data_ptr(), args[-1].stride()))] += 1
        elif "backward" not in name:
            self.counts.update(word for word in WATCHED[2:] if word in name)
        return op(*args, **(kwargs or {}))


def runs(model, inputs):
    with Runs(model) as counted:
        helpers.train_step(model, inputs)
    model.zero_grad()
    del counted.counts[None]
    return counted.counts


def reruns(model, plain, inputs):
    """How many more times each thing runs in a step of `model` than in one of `plain`."""
    helpers.train_step(model, inputs)
    model.zero_grad()
    return dict(runs(model, inputs) - runs(plain, inputs))


def planned(model, policy, budget=None, **options):
    """A copy of `model` that runs under `policy`."""
    options = {"time_limit": helpers.QUICK} | options
    return autoremat.optimize(copy.deepcopy(model), budget, policy=policy, **options)


def losses(model, inputs, steps=10):
    torch.manual_seed(1)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.05)
    found = []
    for _ in range(steps):
        found.append(helpers.train_step(model, inputs).item())
        optimizer.step()
        optimizer.zero_grad()
    return found


def decoder(family="Llama", layers=LAYERS, **options):
    torch.manual_seed(0)
    sizes = SIZES | {"vocab_size": 32, "num_key_value_heads": 1, "num_hidden_layers": layers}
    config = getattr(hf, f"{family}Config")(**sizes, use_cache=False, **options)
    return getattr(hf, f"{family}ForCausalLM")(config), models.tokens(2, 12, 32)


def lora():
    peft = pytest.importorskip("peft")
    model, inputs = decoder(layers=2)
    config = peft.LoraConfig(
        r=2, target_modules="all-linear", lora_dropout=0.1, init_lora_weights=False
    )
    return peft.get_peft_model(model, config), inputs


def gpt2():
    torch.manual_seed(0)
    config = hf.GPT2Config(
        vocab_size=32, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return hf.GPT2LMHeadModel(config), models.tokens(2, 12, 32) | {"use_cache": False}


def bert():
    torch.manual_seed(0)
    config = hf.BertConfig(vocab_size=32, num_hidden_layers=2, **SIZES)
    return hf.BertForMaskedLM(config), models.tokens(2, 12, 32)


def vit():
    torch.manual_seed(0)
    config = hf.ViTConfig(num_hidden_layers=2, image_size=16, patch_size=4, **SIZES)
    return hf.ViTForImageClassification(config), models.images(2, 16)


class Stanza(nn.Module):
    """A transformer block in one `forward`, whose names give nothing away."""

    def __init__(self, fused):
        super().__init__()
        self.alpha, self.beta = nn.Linear(16, 48), nn.Linear(16, 16)
        self.gamma, self.delta = nn.Linear(16, 24), nn.Linear(24, 16)
        self.first, self.second, self.fused = nn.LayerNorm(16), nn.LayerNorm(16), fused

    def forward(self, x):
        q, k, v = self.alpha(self.first(x)).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        if self.fused:
            mixed = functional.scaled_dot_product_attention(q, k, v)
        else:
            mixed = (q @ k.mT / math.sqrt(8)).softmax(-1) @ v
        x = x + self.beta(mixed.transpose(1, 2).flatten(2))
        return x + self.delta(functional.gelu(self.gamma(self.second(x))))


class Poem(nn.Module):
    def __init__(self, layers, fused, run):
        super().__init__()
        self.opening, self.closing, self.run = nn.Linear(4, 16), nn.Linear(16, 2), run
        self.verses = nn.ModuleList(Stanza(fused) for _ in range(layers))

    def forward(self, x):
        x = self.opening(x)
        for verse in self.verses:
            x = self.run(verse, x)
        return self.closing(x).square().mean()


def called(verse, x):
    return verse(x)


def poem(layers=LAYERS, fused=True, run=called, length=12):
    torch.manual_seed(0)
    return Poem(layers, fused, run), (torch.randn(2, length, 4),)
