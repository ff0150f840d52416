"""The time of `generate` under a budget, over plain PyTorch's. The exit status is 1 above 1.1.

python benchmarks/generation.py
"""

from __future__ import annotations

import argparse
import copy
import functools
import sys
import time

import torch
import transformers as hf

import autoremat

import meter


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=31)
    config = hf.LlamaConfig(
        vocab_size=512, hidden_size=64, intermediate_size=256, num_hidden_layers=8,
        num_attention_heads=4, pad_token_id=0,
    )  # fmt: skip
    plain, ids = hf.LlamaForCausalLM(config), torch.randint(1, 512, (4, 128))
    model = autoremat.optimize(copy.deepcopy(plain), "50%", time_limit=1)
    model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    settings = {"min_new_tokens": 32, "max_new_tokens": 32}
    steps = {
        name: functools.partial(each.eval().generate, ids[:1, :16], **settings)
        for name, each in (("plain", plain), ("autoremat", model))
    }
    meter.timed(steps, 2)
    seconds = meter.timed(steps, parser.parse_args().rounds, clock=time.process_time)
    print(ratio := meter.Ratio.of(seconds["autoremat"], seconds["plain"]))
    return int(ratio.median > 1.1)


if __name__ == "__main__":
    sys.exit(main())
