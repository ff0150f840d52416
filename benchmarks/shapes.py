"""Full-size models on the meta device, for planning without weights."""

from __future__ import annotations

from typing import Any

import torch
import transformers as hf
from torch import nn

Case = tuple[nn.Module, dict[str, Any]]


def _tokens(batch: int, length: int) -> dict[str, Any]:
    ids = torch.zeros(batch, length, dtype=torch.long)
    return {"input_ids": ids, "labels": ids}


def llama3(layers: int = 32, large: bool = False, vocab: int = 128256) -> Case:
    """Llama-3-8B's widths, or with `large` the 70B's, in bf16 on 2 x 8192 tokens."""
    config = hf.LlamaConfig(
        vocab_size=vocab,
        hidden_size=8192 if large else 4096,
        intermediate_size=28672 if large else 14336,
        num_hidden_layers=layers,
        num_attention_heads=64 if large else 32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        use_cache=False,
    )
    with torch.device("meta"):
        return hf.LlamaForCausalLM(config).to(torch.bfloat16), _tokens(2, 8192)


def gpt2() -> Case:
    with torch.device("meta"):
        model = hf.GPT2LMHeadModel(hf.GPT2Config(use_cache=False, vocab_size=4096))
    return model.to(torch.bfloat16), _tokens(16, 1024)


def resnet50() -> Case:
    with torch.device("meta"):
        model = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000))
        images = torch.empty(128, 3, 224, 224)
    return model, {"pixel_values": images, "labels": torch.zeros(128, dtype=torch.long)}


class UNet(nn.Module):
    """The usual U-Net: two convolutions a level, and skip connections by concatenation."""

    def __init__(self, width: int = 64, depth: int = 4) -> None:
        super().__init__()
        widths = [width << level for level in range(depth + 1)]
        self.down = nn.ModuleList(map(_level, [3, *widths], widths))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, 2) for w in widths[-2::-1])
        self.up = nn.ModuleList(_level(2 * w, w) for w in widths[-2::-1])
        self.head = nn.Conv2d(width, 2, 1)

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        skips = [self.down[0](images)]
        for level in self.down[1:]:
            skips.append(level(nn.functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for grow, level in zip(self.grow, self.up, strict=True):
            x = level(torch.cat([skips.pop(), grow(x)], 1))
        return {"loss": nn.functional.cross_entropy(self.head(x), labels)}


def _level(inputs: int, outputs: int) -> nn.Module:
    def unit(channels: int) -> list[nn.Module]:
        convolution = nn.Conv2d(channels, outputs, 3, padding=1, bias=False)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]

    return nn.Sequential(*unit(inputs), *unit(outputs))


def unet() -> Case:
    with torch.device("meta"):
        labels = torch.empty(16, 256, 256, dtype=torch.long)
        return UNet(), {"images": torch.empty(16, 3, 256, 256), "labels": labels}
