"""The models and calls behind `fixtures/3796a70/`. Pickles name these classes, so the names stay.

It uses public names only, and so runs under any later release.
"""

import released_kit
import torch
from released_kit import WIDTH
from torch import nn
from torch.nn import functional

FIXTURES = released_kit.FIXTURES / "3796a70"
VOCABULARY = 1009
X = released_kit.batch(released_kit.Stack)
IDS = torch.randint(VOCABULARY, (4, 128), generator=torch.Generator().manual_seed(1))


class Wide(nn.Module):
    """Nearly all of its memory is one MLP's inner activations, which only tiles can shrink."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 32 * WIDTH), nn.Linear(32 * WIDTH, WIDTH)

    def forward(self, x):
        return self.down(self.up(x).tanh()).pow(2).mean()


class Deep(nn.Sequential):
    """Its budget is so near the least peak that the solver offloads."""

    def __init__(self):
        super().__init__(*(m for _ in range(8) for m in (nn.Linear(WIDTH, WIDTH), nn.Tanh())))


class Logits(nn.Module):
    """Returns logits that are larger than its budget."""

    def __init__(self):
        super().__init__()
        self.mix, self.head = nn.Linear(WIDTH, 4), nn.Linear(4, VOCABULARY, bias=False)

    def forward(self, x):
        return self.head(self.mix(x).tanh())


def llama():
    import transformers as hf

    config = hf.LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=16, intermediate_size=64, num_hidden_layers=2,
        num_attention_heads=2, num_key_value_heads=1, use_cache=False,
    )  # fmt: skip
    return hf.LlamaForCausalLM(config).train()


def squared(model, x=X):
    return released_kit.squared(model, x)


def smoothed(model):
    return functional.cross_entropy(model(X), IDS.flatten(), label_smoothing=0.1)


def next_token(model):
    return model(input_ids=IDS, labels=IDS).loss


PLANS = {
    "tiles": (Wide, squared, "400KiB", {}),
    "offload": (Deep, squared, 98400, {"exact": True, "offload": "1MiB"}),
    "recipe": (Logits, smoothed, "1500KiB", {}),
    "llama": (llama, next_token, "1500KiB", {}),
}
"""The model, its loss, the budget and the options of `optimize` for each `plan-NAME.json`."""

CALLBACK = {"exact": True, "time_limit": 0.5, "offload": "1MiB"}
"""The options of the pickled callbacks."""
