"""Public architectures at small configurations, each with a way to draw batches for it.

The libraries' own defaults stay as they are, dropout and caches included. Only sizes are set.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

Batch = dict[str, Any] | tuple[Any, ...]
Draw = Callable[[int], Batch]
"""Makes a random batch. The larger its argument, the smaller the batch: 0 is full size."""
Built = tuple[nn.Module, Draw]

VOCABULARY = 128
LAYERS = 4


@dataclass(frozen=True)
class Architecture:
    name: str
    library: str
    """The package that has to be installed."""
    build: Callable[[], Built]
    outputs: tuple[str, ...] | None = None


def _tokens(less: int, batch: int = 4, length: int = 64) -> dict[str, Any]:
    """Padded, with some labels left out."""
    ids = torch.randint(4, VOCABULARY, (batch, length - 5 * less))
    mask = torch.ones_like(ids)
    mask[0, -int(torch.randint(1, 9, ())) :] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def _images(less: int, side: int = 32) -> dict[str, Any]:
    batch = 8 - less
    return {"pixel_values": torch.randn(batch, 3, side, side), "labels": torch.randint(2, (batch,))}


def _transformers(head: str, kind: str, batch: Draw, sizes: dict[str, Any]) -> Built:
    import transformers

    config = transformers.AutoConfig.for_model(kind, **sizes)
    return getattr(transformers, f"AutoModel{head}").from_config(config), batch


def _both_sides(**sizes: int) -> dict[str, int]:
    return {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}


_WORDS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_BODY = {"hidden_size": 32, "num_hidden_layers": LAYERS, "num_attention_heads": 4}
_ENCODER = _BODY | {"intermediate_size": 96}
_LLAMA = _ENCODER | {"num_key_value_heads": 2, "head_dim": 8}
_SPARSE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_BART = {"d_model": 32, **_both_sides(layers=2, attention_heads=4, ffn_dim=96)}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 96, "num_layers": 2, "num_heads": 4}
_T5 |= {"decoder_start_token_id": 0}
_PATCHES = _ENCODER | {"image_size": 32, "patch_size": 4}

_WORDY = ("qwen2", "gemma", "cohere")
"""Their logits hold most of the memory, so they are run with `outputs=["loss"]`."""
_DECODERS: dict[str, dict[str, Any]] = {
    "llama": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": 16},
    "qwen3": _LLAMA,
    "gemma2": _LLAMA | {"sliding_window": 16},
    "gemma3_text": _LLAMA | {"sliding_window": 16},
    "phi3": _LLAMA,
    "olmo2": _LLAMA,
    **dict.fromkeys(_WORDY, _LLAMA | {"vocab_size": 4096}),
    "gpt2": _BODY,
    "gpt_neox": _ENCODER,
    "gptj": _BODY | {"rotary_dim": 4},
    "opt": _BODY | {"ffn_dim": 96, "word_embed_proj_dim": 32},
    "bloom": _BODY,
    "falcon": _BODY,
    "mixtral": _LLAMA | {"num_local_experts": 4},
    "qwen3_moe": _LLAMA | _SPARSE,
    "mamba2": {"hidden_size": 32, "num_hidden_layers": LAYERS, "num_heads": 8, "head_dim": 8}
    | {"n_groups": 1, "state_size": 8, "chunk_size": 16},
}
_MASKED: dict[str, dict[str, Any]] = {
    "bert": _ENCODER,
    "roberta": _ENCODER,
    "albert": _ENCODER | {"embedding_size": 16},
    "distilbert": _BODY | {"hidden_dim": 96},
    "deberta-v2": _ENCODER | {"relative_attention": True, "position_buckets": 16},
    "modernbert": _ENCODER | {"cls_token_id": 1, "sep_token_id": 2, "local_attention": 16},
    "longformer": _ENCODER | {"attention_window": 16},
}
_TRANSLATORS: dict[str, dict[str, Any]] = {
    "t5": _T5,
    "bart": _BART | {"max_position_embeddings": 64},
    "switch_transformers": _T5
    | {"num_decoder_layers": 2, "num_experts": 4}
    | {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
}
_CLASSIFIERS: dict[str, tuple[int, dict[str, Any]]] = {
    "vit": (32, _PATCHES),
    "dinov2": (32, _BODY | {"image_size": 32, "patch_size": 4}),
    "swin": (
        64,
        {"image_size": 64, "embed_dim": 16, "depths": [2, 2], "num_heads": [2, 2]}
        | {"window_size": 4},
    ),
    "resnet": (64, {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [3, 3]}),
    "convnext": (64, {"num_stages": 2, "hidden_sizes": [16, 32], "depths": [3, 3]}),
}


def _speech(less: int) -> dict[str, Any]:
    return {"input_features": torch.randn(4, 16, 128), "labels": _tokens(less, 4, 32)["labels"]}


def _waves(less: int) -> dict[str, Any]:
    return {
        "input_values": torch.randn(4, 1600 - 90 * less),
        "labels": torch.randint(1, 32, (4, 8)),
    }


def _captions(less: int) -> dict[str, Any]:
    ids = _tokens(less, 8 - less, 32)["input_ids"]
    return {"input_ids": ids, "pixel_values": _images(less)["pixel_values"], "return_loss": True}


def _from_transformers() -> dict[str, tuple[str, Draw, dict[str, Any]]]:
    texts = {"ForCausalLM": _DECODERS, "ForMaskedLM": _MASKED, "ForSeq2SeqLM": _TRANSLATORS}
    found: dict[str, tuple[str, Draw, dict[str, Any]]] = {
        kind: (head, _tokens, _WORDS | sizes)
        for head, kinds in texts.items()
        for kind, sizes in kinds.items()
    }
    for kind, (side, sizes) in _CLASSIFIERS.items():
        found[kind] = "ForImageClassification", functools.partial(_images, side=side), sizes
    whisper = {"num_mel_bins": 16, "max_source_positions": 64, "max_target_positions": 32}
    whisper |= {"decoder_start_token_id": 1}
    found["whisper"] = "ForSpeechSeq2Seq", _speech, _WORDS | _BART | whisper
    features = {"conv_dim": (16, 16), "conv_stride": (5, 4), "conv_kernel": (10, 4)}
    positions = {"num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 2}
    found["wav2vec2"] = "ForCTC", _waves, _ENCODER | features | positions
    found["clip"] = "", _captions, {"text_config": _WORDS | _ENCODER, "vision_config": _PATCHES}
    return found


_TIMM: dict[str, tuple[int, dict[str, Any]]] = {
    "resnet": (64, {"model_name": "test_resnet"}),
    "efficientnet": (64, {"model_name": "test_efficientnet"}),
    "nfnet": (64, {"model_name": "test_nfnet"}),
    "mobilenetv3": (96, {"model_name": "mobilenetv3_small_050"}),
    "convnext": (64, {"model_name": "convnext_atto", "dims": (16, 16, 32, 32)}),
    "vit": (128, {"model_name": "test_vit", "img_size": 128, "drop_path_rate": 0.1}),
    "xcit": (128, {"model_name": "xcit_nano_12_p16_224", "embed_dim": 32, "depth": LAYERS}),
    "swinv2": (
        64,
        {"model_name": "swinv2_tiny_window8_256", "img_size": 64, "embed_dim": 16}
        | {"depths": (2, 2), "num_heads": (2, 2), "window_size": 4},
    ),
    "densenet": (64, {"model_name": "densenet121", "growth_rate": 8, "block_config": (6, 6)}),
}


def _timm(side: int, sizes: dict[str, Any]) -> Built:
    import timm

    model = timm.create_model(num_classes=10, **sizes)
    return model, lambda less: (torch.randn(8 - less, 3, side, side),)


def _noisy(channels: int, side: int, batch: int) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randn(batch, channels, side, side), torch.randint(1000, (batch,))


def _unet() -> Built:
    from diffusers import UNet2DModel

    model = UNet2DModel(
        block_out_channels=(8, 16),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
    )
    return model, lambda less: _noisy(3, 32, 4 - less)


def _conditional_unet() -> Built:
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        block_out_channels=(8, 16),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=16,
        attention_head_dim=2,
    )
    return model, lambda less: (*_noisy(4, 16, 4), torch.randn(4, 8 - less, 16))


def _autoencoder() -> Built:
    from diffusers import AutoencoderKL

    model = AutoencoderKL(
        block_out_channels=(8, 16),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=4,
    )
    return model, lambda less: {
        "sample": torch.randn(4, 3, 32, 32 - 4 * less),
        "sample_posterior": True,
    }


def _dit() -> Built:
    from diffusers import DiTTransformer2DModel

    model = DiTTransformer2DModel(
        num_attention_heads=2,
        attention_head_dim=16,
        num_layers=LAYERS,
        sample_size=16,
        num_embeds_ada_norm=10,
    )
    return model, lambda less: (*_noisy(4, 16, 8 - less), torch.randint(10, (8 - less,)))


def _flux() -> Built:
    from diffusers import FluxTransformer2DModel

    model = FluxTransformer2DModel(
        in_channels=4,
        num_layers=2,
        num_single_layers=2,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=16,
        pooled_projection_dim=16,
        axes_dims_rope=(4, 4, 8),
    )
    return model, lambda less: {
        "hidden_states": torch.randn(4, 96 - less, 4),
        "encoder_hidden_states": torch.randn(4, 16, 16),
        "pooled_projections": torch.randn(4, 16),
        "timestep": torch.rand(4),
        "img_ids": torch.rand(96 - less, 3),
        "txt_ids": torch.rand(16, 3),
    }


def _transformer() -> Built:
    model = nn.Transformer(32, 4, 2, 2, 96, batch_first=True)
    mask = model.generate_square_subsequent_mask(48)
    return model, lambda less: (torch.randn(4, 64 - less, 32), torch.randn(4, 48, 32), None, mask)


def _recurrent(kind: type[nn.RNNBase]) -> Built:
    return kind(32, 32, LAYERS, dropout=0.1), lambda less: (torch.randn(12, 64 - less, 32),)


def _convolutions() -> Built:
    def block() -> nn.Module:
        return nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True))

    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2)
    model = nn.Sequential(*(block() for _ in range(8)), *head)
    return model, lambda less: (torch.randn(8, 8, 32 - less, 32),)


def _everything() -> list[Architecture]:
    partial = functools.partial
    builders: dict[str, dict[str, Callable[[], Built]]] = {
        "transformers": {
            kind: partial(_transformers, head, kind, batch, sizes)
            for kind, (head, batch, sizes) in _from_transformers().items()
        },
        "timm": {name: partial(_timm, *sizes) for name, sizes in _TIMM.items()},
        "diffusers": {
            "unet": _unet,
            "conditional_unet": _conditional_unet,
            "autoencoder_kl": _autoencoder,
            "dit": _dit,
            "flux": _flux,
        },
        "torch": {
            "transformer": _transformer,
            "lstm": partial(_recurrent, nn.LSTM),
            "gru": partial(_recurrent, nn.GRU),
            "conv_batchnorm": _convolutions,
        },
    }
    return [
        Architecture(f"{library}/{name}", library, build, ("loss",) if name in _WORDY else None)
        for library, named in builders.items()
        for name, build in named.items()
    ]


ARCHITECTURES = {architecture.name: architecture for architecture in _everything()}
