"""Gives a model on the meta device bitsandbytes' own layers, as loading it quantized would."""

from __future__ import annotations

import logging
import warnings
from typing import Any

import torch
from torch import nn

from autoremat.cli.console import require


def named_in(settings: dict[str, Any]) -> str | None:
    """The kind that a `quantization_config` asks for, if it is one of bitsandbytes'."""
    if settings.get("quant_method", "bitsandbytes") != "bitsandbytes":
        return None
    if settings.get("load_in_4bit"):
        return "nf4"
    return "int8" if settings.get("load_in_8bit") else None


def quantize(model: Any, kind: str) -> None:
    """Every linear layer but the head. `kind` is nf4, with double quantization, or int8."""
    bnb, hf = require("bitsandbytes", "--quantize"), require("transformers", "--quantize")
    if not all(weight.is_meta for weight in model.parameters()):
        raise ValueError("--quantize is for a model on the meta device. Load this one quantized.")
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # It logs each cast to fp16.
    head = model.get_output_embeddings() or [*model.children()][-1]
    spared, dtype = set(head.modules()), model.dtype
    for name, module in list(model.named_modules()):
        if type(module) in (nn.Linear, hf.Conv1D) and module not in spared:
            weight = module.weight.detach()
            weight = weight if type(module) is nn.Linear else weight.T.contiguous()
            layer = _four_bits(bnb, weight, dtype) if kind == "nf4" else _eight_bits(bnb, weight)
            layer.bias = module.bias
            model.set_submodule(name, layer)
    # peft picks its layers by these.
    model.is_loaded_in_4bit, model.is_loaded_in_8bit = kind == "nf4", kind == "int8"
    if any(weight.dim() == 3 and "experts" in name for name, weight in model.named_parameters()):
        warnings.warn(
            "The experts' weights stay unquantized: bitsandbytes takes only linear layers.",
            stacklevel=1,
        )


def _four_bits(bnb: Any, weight: torch.Tensor, dtype: torch.dtype) -> Any:
    with torch.device("meta"):
        layer = bnb.nn.Linear4bit(*weight.shape[::-1], False, dtype, quant_type="nf4")
    tables = dict(bnb.functional.name2qmap)
    packed, layer.quant_state = bnb.functional.quantize_4bit(
        weight, compress_statistics=True, quant_type="nf4"
    )
    bnb.functional.name2qmap = tables  # It has cached one on the meta device.
    layer.weight = bnb.nn.Params4bit(
        packed, quant_state=layer.quant_state, quant_type="nf4", module=layer, bnb_quantized=True
    )
    return layer


def _eight_bits(bnb: Any, weight: torch.Tensor) -> Any:
    """With no outliers, whose number only real values tell."""

    class Linear8bitLt(bnb.nn.Linear8bitLt):
        """Takes the path that it would on CUDA, and not the host's."""

        def forward(self, x: torch.Tensor) -> Any:
            self.state.is_training = False
            return bnb.matmul(x, self.weight, bias=self.bias, state=self.state)

    with torch.device("meta"):
        layer = Linear8bitLt(*weight.shape[::-1], False, has_fp16_weights=False)
    packed = weight.to(torch.int8)
    layer.weight = bnb.nn.Int8Params(packed, requires_grad=False)
    layer.state.CB, layer.state.SCB = packed, weight.new_empty(len(weight), dtype=torch.float32)
    return layer
