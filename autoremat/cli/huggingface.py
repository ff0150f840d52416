"""Builds a transformers model on the meta device from its configuration alone."""

from __future__ import annotations

import contextlib
import json
import re
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
import torch
from torch import nn

from autoremat.cli.console import require
from autoremat.cli.images import Images
from autoremat.devices.placement import device_of
from autoremat.values.text import format_bytes, suggestion

DEFAULT_LENGTH = 1024
_MOST_BYTES = 64 << 20
"""No configuration is larger."""
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_LEFT_OUT = (
    *("auto_map", "attn_implementation", "_attn_implementation", "configuration_files"),
    *("experts_implementation", "_experts_implementation", "quantization_config"),
)
_TASKS = ("CausalLM", "Seq2SeqLM", "MaskedLM", "ImageClassification", "ImageTextToText")
_TRAINABLE = re.compile(
    r"(CausalLM|LMHeadModel|ConditionalGeneration|MaskedLM|(Sequence|Token|Image)Classification)$"
)


def build(name: str, dtype: str | None) -> tuple[Any, dict[str, Any]]:
    """The model, unquantized, and how its configuration says that it is quantized."""
    settings = _read_config(_config_file(name))
    hf = require("transformers", "A Hugging Face model")
    hf.logging.set_verbosity_error()
    kind = settings["model_type"]
    if kind not in hf.CONFIG_MAPPING:
        hint = suggestion(kind.lower(), hf.CONFIG_MAPPING.keys())
        hint = " It asks for remote code, which is never run." if "auto_map" in settings else hint
        raise ValueError(
            f"transformers {hf.__version__} has no model type {kind!r}, which {name!r} is.{hint} "
            "Upgrade transformers, or build the model yourself and give module:function."
        )
    quantization = settings.get("quantization_config")
    settings = _without_remote_code(settings)
    try:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(settings))
            config = hf.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        text = config.get_text_config()
        config.use_cache = text.use_cache = False
        precision = getattr(torch, dtype) if dtype else config.dtype or text.dtype or torch.float32
        with torch.device("meta"):
            model = _task(hf, config).from_config(config, dtype=precision, trust_remote_code=False)
    except Exception as error:
        raise ValueError(f"Cannot build a model from {name!r}: {_one_line(error)}") from error
    return model.train(), quantization if isinstance(quantization, dict) else {}


def _without_remote_code(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings without what can name code on the hub, at any depth."""
    return {
        key: _without_remote_code(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if key not in _LEFT_OUT
    }


def positions(model: Any) -> tuple[int | None, bool]:
    """How many tokens the model is made for, and whether it has a weight for each of them."""
    most = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if not isinstance(most, int) or most < 1:
        return None, False
    tables = (m for m in model.modules() if isinstance(m, nn.Embedding))
    for table in (table for table in tables if table is not model.get_input_embeddings()):
        if most <= table.num_embeddings <= most + 2:
            # RoBERTa counts positions from the one after its padding.
            return most - (0 if table.padding_idx is None else table.padding_idx + 1), True
    return most, False


def trl_bytes(model: Any, has_tiles_of_heads: bool) -> int:
    """For each token, what a step under TRL holds besides the model's own.

    That is the routers' logits, for the loss that balances experts. And tiles of heads there take
    in the output's projection, whose sum is in fp32.
    """
    config = model.config.get_text_config()
    experts = getattr(config, "num_experts", None) or getattr(config, "num_local_experts", 0)
    is_balanced = experts and getattr(config, "router_aux_loss_coef", 0)
    logits = 4 * experts * config.num_hidden_layers if is_balanced else 0
    width = getattr(config, "hidden_size", 0) if has_tiles_of_heads else 0
    return int(logits + width * model.dtype.itemsize)


def batches(
    model: Any, batch: int, seq: int | None, images: Images | None = None
) -> tuple[Callable[..., dict[str, Any]], str]:
    """What makes inputs with labels and may be given other sizes, and what one sample is."""
    config, kind = model.config.get_text_config(), type(model).__name__
    weight = next(model.parameters())
    # Ids stay real, since models read them.
    device = None if weight.is_meta else weight.device

    def integers(*shape: int) -> torch.Tensor:
        return torch.ones(shape, dtype=torch.long, device=device)

    def classes(size: int) -> torch.Tensor:
        return integers(size) - 1 if config.num_labels > 1 else integers(size).to(weight.dtype)

    if model.main_input_name == "pixel_values" and kind.endswith("ImageClassification"):
        if seq is not None:
            raise click.UsageError(f"--seq would have no effect: {kind} takes images.")
        side = getattr(config, "image_size", 224)
        height, width = (side, side) if isinstance(side, int) else side
        image = getattr(config, "num_channels", 3), height, width
        return lambda batch=batch: {
            "pixel_values": weight.new_zeros(batch, *image),
            "labels": classes(batch),
        }, f"{height} x {width} pixels"
    if model.main_input_name != "input_ids":
        raise ValueError(f"Cannot make up inputs for {kind}. Give module:function instead.")
    most, _ = positions(model)
    least = images.least_length if images else 1
    length = seq or min(most or DEFAULT_LENGTH, DEFAULT_LENGTH) + least - 1
    if length < least:
        raise click.UsageError(f"--seq {seq} has no room for the images, which take {least - 1}.")
    if most and length > most:
        warnings.warn(f"--seq {length} is more than the model's {most} positions.", stacklevel=1)

    def tokens(batch: int = batch, seq: int = length) -> dict[str, Any]:
        seq = max(seq, least)
        labels = classes(batch) if "SequenceClassification" in kind else integers(batch, seq)
        ids = integers(batch, seq) + (getattr(config, "pad_token_id", None) == 1)
        return (images.with_text(ids) if images else {"input_ids": ids}) | {"labels": labels}

    if hasattr(model.config, "vision_config") and images is None:
        warnings.warn(
            "The inputs are text alone. The vision tower's weights are counted, but not its "
            "activations or gradients: for those, give --images.",
            stacklevel=1,
        )
    return tokens, f"{length} tokens"


def add_lora(model: nn.Module, rank: int) -> None:
    peft = require("peft", "--lora")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*fan_in_fan_out")
        config = peft.LoraConfig(r=rank, target_modules="all-linear")
        # On the meta device from the start, if that is where the model is.
        is_meta = all(weight.is_meta for weight in model.parameters())
        peft.inject_adapter_in_model(config, model, low_cpu_mem_usage=is_meta)
    for weight in model.parameters():
        if weight.requires_grad and weight.element_size() < 4:
            weight.data = weight.data.float()  # As `get_peft_model` does.


@contextlib.contextmanager
def as_under_trl(model: nn.Module) -> Iterator[bool]:
    """TRL runs a 16-bit model's adapters under autocast, and casts those of a quantized one.

    Gives whether there are such adapters.
    """
    frozen = {weight.dtype for weight in model.parameters() if not weight.requires_grad}
    dtype = next((each for each in (torch.bfloat16, torch.float16) if each in frozen), None)
    adapters = [weight for name, weight in model.named_parameters() if "lora_" in name]
    if dtype is None or not adapters:
        yield False
        return
    is_cast = dtype == torch.bfloat16 and getattr(model, "is_loaded_in_4bit", False)
    before, place = [weight.data for weight in adapters], device_of(model, (), {}, meta_ok=True)
    for weight in adapters if is_cast else ():
        weight.data = weight.data.to(dtype)
    try:
        with torch.autocast(place.type, dtype):
            yield True
    finally:
        for weight, data in zip(adapters, before, strict=True):
            weight.data = data


def _config_file(name: str) -> Path:
    path = Path(name, "config.json") if Path(name).is_dir() else Path(name)
    if Path(name).is_dir() and not path.is_file():
        raise FileNotFoundError(f"The folder {name!r} has no config.json.")
    if path.exists():
        return path
    if name.endswith((".json", ".py")) or not _HUB_NAME.fullmatch(name):
        raise FileNotFoundError(
            f"{name!r} does not exist. MODEL is a Hugging Face name, a folder, a config.json "
            "or module:function."
        )
    hub = require("huggingface_hub", "A Hugging Face name")
    hub.logging.set_verbosity_error()
    hub.utils.disable_progress_bars()
    try:
        return Path(hub.hf_hub_download(name, "config.json"))
    except Exception as error:
        raise ValueError(
            f"{name!r} is not a file or folder, and its config.json could not be fetched from "
            f"Hugging Face ({_one_line(error)}). Check the name and your access, or give the "
            "path of a config.json."
        ) from error


def _read_config(path: Path) -> dict[str, Any]:
    name = repr(str(path))
    if (size := path.stat().st_size) > _MOST_BYTES:
        raise ValueError(f"{name} has {format_bytes(size)}. Give a model's config.json.")
    try:
        settings = json.loads(path.read_bytes())
    except json.JSONDecodeError as error:
        place = f"line {error.lineno} column {error.colno}"
        raise ValueError(f"{name} is not valid JSON: {error.msg}, {place}.") from None
    except (ValueError, RecursionError):
        raise ValueError(f"{name} is not JSON text in UTF-8. Give a model's config.json.") from None
    if isinstance(settings, dict) and settings.get("format") == "autoremat-plan":
        raise ValueError(f"{name} is a plan, not a model. `autoremat show` opens it.")
    if not isinstance(settings, dict) or not isinstance(settings.get("model_type"), str):
        raise ValueError(f'{name} has no "model_type", so it is not a model\'s config.json.')
    return settings


def _task(hf: Any, config: Any) -> Any:
    """The auto class of the head that the configuration names, or else of its usual one."""
    named = [name for name in config.architectures or () if _TRAINABLE.search(name)]
    tasks = *_TASKS, "SequenceClassification", "TokenClassification"
    autos = {task: getattr(hf, f"AutoModelFor{task}") for task in tasks}
    autos = {task: auto for task, auto in autos.items() if type(config) in auto._model_mapping}
    for auto in autos.values():
        if getattr(auto._model_mapping[type(config)], "__name__", None) in named:
            return auto
    for task in ("Seq2SeqLM" if config.is_encoder_decoder else "MaskedLM", *_TASKS):
        if task in autos:
            return autos[task]
    raise ValueError("it is neither a language model nor an image classifier. Give module:function")


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split("\n\n")[0].split()) or type(error).__name__
