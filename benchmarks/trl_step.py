"""Memory a token of TRL's own training step, for a public model's shape with LoRA.

    python tests/mock_gpu benchmarks/trl_step.py sft 65536
    python tests/mock_gpu benchmarks/trl_step.py sft 65536 --by-hand offload liger
    python tests/mock_gpu benchmarks/trl_step.py sft 65536 --kib 120 --offload 64GiB

The first runs TRL with its defaults, and the last adds `TrainerCallback`. A figure is the
allocator's peak in one `training_step`, above what was held before it. The exit status is 1 if any
step goes over `--kib`.
"""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import datasets
import peft
import tokenizers
import torch
import transformers as hf
import trl

import autoremat

import meter

WORDS = ["<pad>", "<eos>", "w"]
PROMPT = 8
"""Tokens that DPO's two sequences share."""
QUIET = {
    "per_device_train_batch_size": 1, "max_length": None, "bf16": True, "disable_tqdm": True,
    "dataloader_pin_memory": False, "logging_strategy": "no", "save_strategy": "no",
    "report_to": [],
}  # fmt: skip
MODELS = {
    "llama-3-8b": (hf.LlamaConfig, {
        "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
    }),
    "llama-3-70b": (hf.LlamaConfig, {
        "vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672,
        "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8,
    }),
    "qwen3-8b": (hf.Qwen3Config, {
        "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 12288,
        "num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8,
    }),
    "gemma-3-4b": (hf.Gemma3TextConfig, {
        "vocab_size": 262208, "hidden_size": 2560, "intermediate_size": 10240,
        "num_hidden_layers": 34, "num_attention_heads": 8, "num_key_value_heads": 4,
        "sliding_window": 1024,
    }),
    "qwen3-30b-a3b": (hf.Qwen3MoeConfig, {
        "vocab_size": 151936, "hidden_size": 2048, "moe_intermediate_size": 768, "head_dim": 128,
        "num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4,
        "num_experts": 128, "num_experts_per_tok": 8,
    }),
}  # fmt: skip


def build_model(args: argparse.Namespace) -> torch.nn.Module:
    if "liger" in args.by_hand:
        from liger_kernel import transformers as liger

        # TRL has a chunked loss of its own.
        liger.apply_liger_kernel_to_llama(swiglu=False, fused_linear_cross_entropy=False)
        hf.models.llama.modeling_llama.LlamaMLP = liger.LigerTiledSwiGLUMLP
    kind, sizes = MODELS[args.model]
    config = kind(
        **sizes | ({"num_hidden_layers": args.layers} if args.layers else {}),
        use_cache=False, max_position_embeddings=1 << 21,
        pad_token_id=WORDS.index("<pad>"), eos_token_id=WORDS.index("<eos>"),
    )  # fmt: skip
    lora = peft.LoraConfig(r=args.rank, target_modules="all-linear", task_type="CAUSAL_LM")
    with torch.device("meta" if args.park else "cuda"):
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        if not args.park:
            return peft.get_peft_model(model, lora)
    # The weights' pages are never touched, so they take no memory.
    return autoremat.park(peft.get_peft_model(model.to_empty(device="cpu"), lora), "cuda")


def tokenizer() -> hf.PreTrainedTokenizerFast:
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def example(kind: str, tokens: int) -> dict[str, Any]:
    """One row of data that makes a batch of `tokens` tokens."""
    if kind == "sft":
        return {"input_ids": [WORDS.index("w")] * tokens}
    answer = "w " * (tokens // 2 - PROMPT - 1)  # TRL ends each answer with <eos>.
    return {"prompt": "w " * PROMPT, "chosen": answer, "rejected": answer}


def build_trainer(args: argparse.Namespace, folder: str) -> hf.Trainer:
    is_sft = args.kind == "sft"
    config = (trl.SFTConfig if is_sft else trl.DPOConfig)(
        output_dir=folder,
        max_steps=args.steps,
        activation_checkpointing_kwargs={
            "use_reentrant": False,
            "offload": "offload" in args.by_hand,
            "every_n_layers": args.every,
        },
        **QUIET,
    )
    trainer = (trl.SFTTrainer if is_sft else trl.DPOTrainer)(
        build_model(args),
        args=config,
        train_dataset=datasets.Dataset.from_list([example(args.kind, args.tokens)] * args.steps),
        processing_class=tokenizer(),
    )
    if args.kib or args.budget:
        budget = args.budget or int(args.kib * 1024 * args.tokens)
        trainer.add_callback(autoremat.integrations.TrainerCallback(budget, offload=args.offload))
    return trainer


@contextlib.contextmanager
def labelled_rows(rows: int) -> Iterator[None]:
    """TRL's loss head asks the device how many rows have a label, which the mock must be told."""
    try:
        count = ctypes.c_long.in_dll(ctypes.CDLL(None), "mock_count")
    except ValueError:  # A real card counts them.
        count = ctypes.c_long()
    count.value = rows
    try:
        yield
    finally:
        count.value = 0


def train(trainer: hf.Trainer, tokens: int) -> list[float]:
    """Prints and returns each step's peak, in KiB a token."""
    training_step, peaks = trainer.training_step, []

    def metered(*args: Any, **kwargs: Any) -> torch.Tensor:
        losses, start = [], time.process_time()
        with labelled_rows(tokens - 2):
            peak = meter.peak(lambda: losses.append(training_step(*args, **kwargs)), "cuda")
        peaks.append(peak / tokens / 1024)
        busy = time.process_time() - start
        print(f"step {len(peaks)}: {peaks[-1]:.1f} KiB a token, {busy:.2f} s of CPU", flush=True)
        return losses[0]

    trainer.training_step = metered
    trainer.train()
    return peaks


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kind", choices=["sft", "dpo"])
    parser.add_argument("tokens", type=int, help="in a batch; for DPO, in both sequences together")
    parser.add_argument("--kib", type=float, help="add the callback, with this budget a token")
    parser.add_argument("--budget", help='add the callback, with a budget such as "min"')
    parser.add_argument("--park", action="store_true")
    parser.add_argument("--rank", type=int, default=32, help="LoRA's")
    parser.add_argument("--offload", default=False, metavar="SIZE", help="the callback's offload=")
    parser.add_argument(
        "--by-hand",
        nargs="+",
        default=[],
        choices=["offload", "liger"],
        help="offload the checkpoints; use Liger's kernels and its tiled MLP",
    )
    parser.add_argument("--every", type=int, default=1, help="checkpoint only every n-th layer")
    parser.add_argument("--model", choices=MODELS, default="llama-3-8b")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        highest = max(train(trainer := build_trainer(args, folder), args.tokens))
    budget = ""
    if args.kib or args.budget:
        added = autoremat.report(trainer.model).overhead
        budget = f" (budget {args.kib or args.budget}), for a predicted {added:.1%} of added time"
    print(f"{args.kind} at {args.tokens} tokens: {highest:.1f} KiB a token{budget}")
    return int(bool(args.kib) and highest > args.kib)


if __name__ == "__main__":
    sys.exit(main())
