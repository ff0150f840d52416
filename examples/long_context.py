"""Trains LoRA adapters on one very long sequence, with tiles, recomputation and offload.

    python examples/long_context.py                                   # a toy, on any machine
    python examples/long_context.py --size 8b --tokens 524288 --offload 160GiB

The weights and the tokens are random. For real ones, load the model with `from_pretrained`.
"""

import argparse

import peft
import torch
import transformers as hf

import autoremat

SIZES = {  # Vocabulary, width, the MLP's width, layers, heads, and heads of keys.
    "toy": (4096, 64, 256, 4, 4, 1),
    "8b": (128256, 4096, 14336, 32, 32, 8),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--size", choices=SIZES, default="toy")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--budget", help='by default "auto" on a GPU, and "8%%" on the CPU')
    parser.add_argument("--offload", default=True, help="the most host memory to use")
    parser.add_argument("--steps", type=int, default=2)
    args = parser.parse_args()

    has_gpu = torch.cuda.is_available()
    vocabulary, width, inner, layers, heads, key_heads = SIZES[args.size]
    config = hf.LlamaConfig(
        vocab_size=vocabulary, hidden_size=width, intermediate_size=inner, num_hidden_layers=layers,
        num_attention_heads=heads, num_key_value_heads=key_heads,
        max_position_embeddings=args.tokens, use_cache=False,
    )  # fmt: skip
    with torch.device("cuda" if has_gpu else "cpu"):
        dtype = torch.bfloat16 if has_gpu else torch.float32
        model = hf.AutoModelForCausalLM.from_config(config, dtype=dtype)
        model = peft.get_peft_model(model, peft.LoraConfig(r=32, target_modules="all-linear"))
        ids = torch.randint(vocabulary, (1, args.tokens))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)

    budget = args.budget or ("auto" if has_gpu else "8%")
    autoremat.optimize(model.train(), budget, offload=args.offload, optimizer=optimizer)

    for step in range(args.steps):
        with torch.autocast("cuda", torch.bfloat16, enabled=has_gpu):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1}: loss {loss.item():.4f}")
    print(autoremat.report(model))


if __name__ == "__main__":
    main()
