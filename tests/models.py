"""Small models, each returned with a batch."""

import functools

import torch
import transformers as hf
from torch import nn


def tokens(batch=2, length=64, vocab=128):
    ids = torch.randint(3, vocab, (batch, length))
    return {"input_ids": ids, "labels": ids}


def images(batch=4, side=32):
    return {"pixel_values": torch.randn(batch, 3, side, side), "labels": torch.arange(batch) % 2}


def mlp(depth=6, width=32, rows=256, dropout=0.0):
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Dropout(dropout)) for _ in range(depth)
    ]
    return nn.Sequential(*blocks, nn.Linear(width, 2)), (torch.randn(rows, width),)


def llama(layers=4, **options):
    torch.manual_seed(0)
    config = hf.LlamaConfig(
        **{
            "vocab_size": 128,
            "hidden_size": 32,
            "intermediate_size": 88,
            "num_hidden_layers": layers,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "use_cache": False,
        }
        | options
    )
    return hf.LlamaForCausalLM(config), tokens(4)


def gpt2():
    torch.manual_seed(0)
    config = hf.GPT2Config(
        vocab_size=128, n_embd=32, n_layer=4, n_head=4, bos_token_id=0, eos_token_id=0
    )
    return hf.GPT2LMHeadModel(config), tokens(4) | {"use_cache": False}


def vit():
    torch.manual_seed(0)
    config = hf.ViTConfig(
        hidden_size=32,
        num_hidden_layers=4,
        num_attention_heads=2,
        intermediate_size=96,
        image_size=32,
        patch_size=4,
    )
    return hf.ViTForImageClassification(config), images(8)


def resnet():
    torch.manual_seed(0)
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[3, 3])
    return hf.ResNetForImageClassification(config), images(8, 64)


def t5():
    torch.manual_seed(0)
    config = hf.T5Config(
        vocab_size=128, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4, use_cache=False
    )
    config.decoder_start_token_id = 0
    return hf.T5ForConditionalGeneration(config), tokens(4)


def bart():
    torch.manual_seed(0)
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 64}
    sides = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
    config = hf.BartConfig(vocab_size=128, d_model=32, max_position_embeddings=64, **sides)
    return hf.BartForConditionalGeneration(config), tokens(4)


def bert():
    torch.manual_seed(0)
    config = hf.BertConfig(
        vocab_size=128,
        hidden_size=32,
        num_hidden_layers=3,
        num_attention_heads=4,
        intermediate_size=64,
    )
    return hf.BertModel(config), {"input_ids": tokens(4)["input_ids"]}


def unet():
    from shapes import UNet

    torch.manual_seed(0)
    labels = torch.randint(2, (4, 32, 32))
    return UNet(width=4, depth=2), {"images": torch.randn(4, 3, 32, 32), "labels": labels}


class Dense(nn.Module):
    """Every layer reads the concatenation of all before it."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.BatchNorm2d(c), nn.ReLU(inplace=True), nn.Conv2d(c, 4, 3, padding=1))
            for c in range(4, 36, 4)
        )

    def forward(self, x):
        features = [x]
        for layer in self.layers:
            features.append(layer(torch.cat(features, 1)))
        return features[-1].square().mean()


def dense():
    torch.manual_seed(0)
    return Dense(), (torch.randn(8, 4, 24, 24),)


class Shared(nn.Module):
    """One block, run six times."""

    def __init__(self):
        super().__init__()
        self.block = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)

    def forward(self, x):
        for _ in range(6):
            x = self.block(x)
        return (x[..., 0] * x[..., 1]).mean()


def shared():
    torch.manual_seed(0)
    return Shared(), (torch.randn(4, 48, 32),)


class Wrapped(nn.Module):
    """Four hidden layers around `body(self, x)`, for testing one construct in a model."""

    def __init__(self, body, **attributes):
        super().__init__()
        torch.manual_seed(0)
        self.before = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 32), nn.GELU())
        self.after = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 2))
        self.body = body
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.after(self.body(self, self.before(x))).square().mean()


@functools.cache
def rows(count=128):
    return (torch.randn(count, 16, generator=torch.Generator().manual_seed(count)),)


def to_the_tape(x):
    """Scales `x`, and asks for an address as a raw kernel would, which no stream can wait with."""
    torch.zeros(1).data_ptr()
    return x / x.abs().max().item()
