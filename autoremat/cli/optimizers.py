"""The optimizers whose state the command line can count. None of them is stepped on the model."""

from __future__ import annotations

from torch import nn, optim

from autoremat.cli.console import require


def of(model: nn.Module, name: str) -> optim.Optimizer:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    if not weights:
        raise ValueError("The model has no parameter that needs a gradient. Unfreeze some.")
    if name == "adamw8bit":
        return require("bitsandbytes", "--optimizer adamw8bit").optim.AdamW8bit(weights)
    if name == "muon":
        return _Muon(model, weights)
    kind = {"adamw": optim.AdamW, "adafactor": optim.Adafactor}.get(name, optim.SGD)
    return optim.SGD(weights, momentum=0.9) if name == "momentum" else kind(weights)


class _Muon(optim.Optimizer):
    """As Muon is used: on the hidden matrices, with AdamW for embeddings, the head and vectors."""

    def __init__(self, model: nn.Module, weights: list[nn.Parameter]) -> None:
        ends = [m for m in model.modules() if isinstance(m, nn.Embedding)]
        ends += filter(None, [getattr(model, "get_output_embeddings", lambda: None)()])
        outer = {weight for module in ends for weight in module.parameters()}
        hidden = {weight for weight in weights if weight.dim() > 1 and weight not in outer}
        # Muon's state is momentum's, which takes the stacked matrices of experts too.
        groups = (
            {"params": [weight for weight in weights if weight in hidden], "momentum": 0.95},
            {"params": [weight for weight in weights if weight not in hidden]},
        )
        super().__init__([group for group in groups if group["params"]], {})
