"""The command line's predictions beside the CUDA allocator's counts.

    python benchmarks/sizing.py [--shapes llama qwen3-qlora] [--layers 2] [--real]

Each shape has a real model's widths. The command line plans it with no GPU. Then another process
builds it on the mock H100, or with --real on this machine's card, and trains it under the same
budget. Peaks are the step's, and "held" is the weights with the optimizer's state.
"""

from __future__ import annotations

import argparse
import gc
import json
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from click.testing import CliRunner

import autoremat
from autoremat.cli import main as command

MOCK = Path(__file__).parent.parent / "tests" / "mock_gpu"
BUDGETS = ("50%", "min")


def _decoder(kind: str, vocab: int, width: int, inner: int, heads: int, kv: int) -> dict[str, Any]:
    return {
        "model_type": kind,
        "vocab_size": vocab,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv,
        "max_position_embeddings": 32768,
        "dtype": "bfloat16",
    }


_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
SHAPES: dict[str, dict[str, Any]] = {
    "llama": {"config": _decoder("llama", 128256, 4096, 14336, 32, 8), "batch": 2, "seq": 8192},
    "qwen3-qlora": {
        "config": _decoder("qwen3", 151936, 4096, 12288, 32, 8),
        "batch": 1,
        "seq": 16384,
        "lora": 16,
        "quantize": "nf4",
    },
    "gemma3-lora": {
        "config": _decoder("gemma3_text", 262208, 2560, 10240, 8, 4) | {"sliding_window": 1024},
        "batch": 2,
        "seq": 8192,
        "lora": 16,
    },
    "qwen3-moe": {
        "config": _decoder("qwen3_moe", 151936, 2048, 6144, 32, 4) | _EXPERTS | {"head_dim": 128},
        "batch": 4,
        "seq": 8192,
    },
    "gpt2-autocast": {
        "config": {"model_type": "gpt2", "n_embd": 1600, "n_head": 25},
        "batch": 32,
        "seq": 1024,
        "autocast": "bfloat16",
    },
    "bert": {
        "config": {"model_type": "bert", "hidden_size": 1024, "intermediate_size": 4096}
        | {"num_attention_heads": 16},
        "batch": 64,
        "seq": 512,
    },
    "mistral-int8": {
        "config": _decoder("mistral", 32768, 4096, 14336, 32, 8) | {"sliding_window": None},
        "batch": 2,
        "seq": 8192,
        "lora": 16,
        "quantize": "int8",
    },
}


def predicted(shape: dict[str, Any], path: Path, budgets: Sequence[str]) -> dict[str, int]:
    path.write_text(json.dumps(shape["config"]))
    flags = [f"--{name}={value}" for name, value in shape.items() if name != "config"]
    found = {}
    for budget in budgets or ["100%"]:
        line = ["plan", str(path), "--budget", budget, "--time-limit", "2", "--json", *flags]
        result = CliRunner().invoke(command, line, catch_exceptions=False)
        if result.exit_code:
            sys.exit(result.stderr)
        plan = json.loads(result.stdout)
        found[budget] = plan["predicted_peak"]
    held = plan["memory"]["weights"] + plan["memory"]["optimizer_state"]
    return {"held": held, "plain": plan["unplanned_peak"]} | {b: found[b] for b in budgets}


def quantize(model: torch.nn.Module, kind: str) -> None:
    """As loading it with bitsandbytes would."""
    import bitsandbytes as bnb

    for name, old in list(model.model.layers.named_modules()):
        if isinstance(old, torch.nn.Linear):
            sizes = old.in_features, old.out_features, False
            with torch.device("meta"):
                new = (
                    bnb.nn.Linear4bit(*sizes, model.dtype, quant_type="nf4")
                    if kind == "nf4"
                    else bnb.nn.Linear8bitLt(*sizes, has_fp16_weights=False)
                )
            extra = {"quant_type": "nf4", "module": new} if kind == "nf4" else {}
            new.weight = type(new.weight)(old.weight.data, requires_grad=False, **extra).to("cuda")
            model.model.layers.set_submodule(name, new)
    model.is_loaded_in_4bit, model.is_loaded_in_8bit = kind == "nf4", kind == "int8"


def built(shape: dict[str, Any]) -> torch.nn.Module:
    """As a user's script would have it, with none of the command line's code."""
    config = hf.AutoConfig.for_model(**shape["config"], use_cache=False)
    task = hf.AutoModelForMaskedLM if config.model_type == "bert" else hf.AutoModelForCausalLM
    with torch.device("cuda"):
        model = task.from_config(config)
    if kind := shape.get("quantize"):
        quantize(model, kind)
    if rank := shape.get("lora"):
        import peft

        config = peft.LoraConfig(r=rank, target_modules="all-linear", task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, config)
    return model.train()


def counted(shape: dict[str, Any], budgets: Sequence[str]) -> dict[str, int]:
    gc.collect()
    torch.cuda.empty_cache()
    before, model = torch.cuda.memory_allocated(), built(shape)
    ids = torch.full((shape["batch"], shape["seq"]), 2, device="cuda")
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, fused=True)

    def step() -> int:
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_allocated()
        with torch.autocast("cuda", torch.bfloat16, enabled="autocast" in shape):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        peak = torch.cuda.max_memory_allocated() - start
        optimizer.step()
        optimizer.zero_grad()
        return peak

    found = {"plain": step()}
    gc.collect()
    found["held"] = torch.cuda.memory_allocated() - before - ids.nbytes
    for budget in budgets:
        autoremat.optimize(model, budget, outputs=["loss"], time_limit=2)
        step()  # Measuring the operators resets the allocator's statistics.
        found[budget] = step()
        autoremat.restore(model)
    return found


def start_libraries() -> None:
    """Their workspaces are part of what the command line leaves for the CUDA context."""
    square = torch.ones(64, 64, device="cuda", requires_grad=True)
    torch.addmm(square[0], square, square @ square).sum().backward()


def _budgets(shape: dict[str, Any]) -> Sequence[str]:
    """The command line promises no plan for 8-bit layers, which cannot be traced."""
    return () if shape.get("quantize") == "int8" else BUDGETS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--real", action="store_true")
    parser.add_argument("--predictions", help=argparse.SUPPRESS)
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    shapes = {name: SHAPES[name] for name in given.shapes}
    for shape in shapes.values():
        shape["config"]["num_hidden_layers"] = given.layers
    if given.predictions is None:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "config.json")
            found = {name: predicted(s, path, _budgets(s)) for name, s in shapes.items()}
        python = [sys.executable] if given.real else [sys.executable, str(MOCK)]
        sys.exit(subprocess.call([*python, *sys.argv, "--predictions", json.dumps(found)]))
    start_libraries()
    print(f"{'shape':<15}{'figure':<7}{'predicted MiB':>14}{'counted MiB':>13}{'above':>9}")
    for name, figures in json.loads(given.predictions).items():
        real = counted(shapes[name], _budgets(shapes[name]))
        for figure, size in figures.items():
            sizes = f"{size / 2**20:>14.0f}{real[figure] / 2**20:>13.0f}"
            print(f"{name:<15}{figure:<7}{sizes}{size / real[figure] - 1:>+9.2%}", flush=True)


if __name__ == "__main__":
    main()
