"""Memory a token of Llama-3-8B's shape with LoRA, beside what people stack by hand.

    python tests/mock_gpu benchmarks/long_context.py 524288 --offload 160GiB --kib 110
    python tests/mock_gpu benchmarks/long_context.py 65536 --by-hand checkpoint liger tiled offload

The peak is the allocator's. On the mock GPU, added time is an estimate from the H100's data sheet.
"""

from __future__ import annotations

import argparse
import contextlib
import time

import peft
import torch
import transformers as hf

import autoremat

import meter

GIB = 2**30


def llama(layers: int, by_hand: list[str]) -> torch.nn.Module:
    if "liger" in by_hand:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(swiglu="tiled" not in by_hand)
    if "tiled" in by_hand:
        from liger_kernel.transformers import LigerTiledSwiGLUMLP

        hf.models.llama.modeling_llama.LlamaMLP = LigerTiledSwiGLUMLP
    config = hf.LlamaConfig(
        vocab_size=128256, hidden_size=4096, intermediate_size=14336, num_hidden_layers=layers,
        num_attention_heads=32, num_key_value_heads=8, max_position_embeddings=1 << 21,
        use_cache=False,
    )  # fmt: skip
    with torch.device("cuda"):
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model = peft.get_peft_model(model, peft.LoraConfig(r=32, target_modules="all-linear"))
    if "checkpoint" in by_hand:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return model.train()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tokens", type=int)
    parser.add_argument("--budget", default="auto")
    parser.add_argument("--kib", type=float, help="the budget for each token, in its place")
    parser.add_argument("--offload", default=False, metavar="SIZE")
    parser.add_argument(
        "--by-hand", nargs="+", default=[], choices=["checkpoint", "liger", "tiled", "offload"]
    )
    parser.add_argument("--outputs", nargs="+", metavar="KEY")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--save", metavar="PLAN.json")
    args = parser.parse_args()
    model = llama(args.layers, args.by_hand)
    ids = torch.zeros(1, args.tokens, dtype=torch.long, device="cuda")
    if not args.by_hand:
        budget = int(args.kib * 1024 * args.tokens) if args.kib else args.budget
        autoremat.optimize(model, budget, offload=args.offload, outputs=args.outputs)

    def step() -> None:
        on_host = torch.autograd.graph.save_on_cpu(pin_memory=True)
        with on_host if "offload" in args.by_hand else contextlib.nullcontext():
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(input_ids=ids, labels=ids).loss
            loss.backward()
        model.zero_grad()

    for number in (1,) if args.by_hand else (1, 2):
        start, busy = time.perf_counter(), time.process_time()
        peak = meter.peak(step, "cuda")
        print(
            f"step {number}: {peak / GIB:.2f} GiB, {peak / args.tokens / 1024:.1f} KiB a token, in "
            f"{time.perf_counter() - start:.0f} s ({time.process_time() - busy:.0f} s of CPU)",
            flush=True,
        )
        if number == 1 and not args.by_hand:
            print(report := autoremat.report(model), flush=True)
            if args.save:
                report.save(args.save)


if __name__ == "__main__":
    main()
