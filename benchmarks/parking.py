"""Parked weights: Llama-3-70B's shape with LoRA on a 24 GB card, and a process's own memory.

    MOCK_MIB=24564 python tests/mock_gpu benchmarks/parking.py step 65536
    python benchmarks/parking.py curve 1024 4096 16384
    python benchmarks/parking.py values
    python benchmarks/parking.py process

`step` trains in a plain loop, on weights whose pages are never touched. `curve` estimates what
fetching adds on an RTX 4090. The other two train on the CPU, with the weights in a file.
"""

from __future__ import annotations

import argparse
import json
import math
import multiprocessing
import re
import time
from pathlib import Path
from typing import Any

import peft
import torch
import transformers as hf

import autoremat
from autoremat.devices.homes import residents
from autoremat.values.hardware import find

import meter
import shapes
import workloads

GIB, MIB = 2**30, 2**20
LORA = {"r": 16, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}


def step(args: argparse.Namespace) -> None:
    model = shapes.llama3(args.layers, large=True)[0].to_empty(device="cpu")
    model = autoremat.park(peft.get_peft_model(model, peft.LoraConfig(**LORA)), "cuda").train()
    optimizer = torch.optim.AdamW(weight for weight in model.parameters() if weight.requires_grad)
    autoremat.optimize(model, "auto", optimizer=optimizer, offload=args.offload)
    ids = torch.zeros(1, args.tokens, dtype=torch.long, device="cuda")
    for number in (1, 2):
        start = time.process_time()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        most, busy = torch.cuda.max_memory_allocated() / GIB, time.process_time() - start
        print(f"step {number}: {most:.2f} GiB in all, {busy:.0f} s of CPU", flush=True)
    print(autoremat.report(model))


def curve(args: argparse.Namespace) -> None:
    """By layers, each block is checkpointed and is fetched for its forward and for its backward."""
    print("| Tokens | Fetched | Waiting adds | Step | By layers | By layers, one ahead |")
    print("|--:|--:|--:|--:|--:|--:|")
    model = peft.get_peft_model(shapes.llama3(args.layers, large=True)[0], peft.LoraConfig(**LORA))
    optimizer = torch.optim.AdamW(weight for weight in model.parameters() if weight.requires_grad)
    model, card = autoremat.park(model, "meta"), find("rtx4090")
    for tokens in args.tokens:
        ids = torch.zeros(1, tokens, dtype=torch.long)
        options = {"hardware": card, "optimizer": optimizer, "outputs": ["loss"]}
        report = autoremat.plan(model, "auto", {"input_ids": ids, "labels": ids}, **options)
        accounts = report._ledger
        resident = math.fsum(accounts.curve.seconds) - accounts.stall_seconds
        fetched = accounts.size(*(copy.move.storage for copy in accounts.simulation.fetches))
        plain, each_way = accounts.record.unplanned, accounts.size(*accounts.weights) / card.link
        forward = math.fsum(plain.seconds[: plain.boundary])
        passes = forward, math.fsum(plain.seconds)  # The backward runs the forward again.
        ahead = sum(max(each_way, seconds) for seconds in passes)
        steps = resident + accounts.stall_seconds, sum(passes) + 2 * each_way, ahead
        cells = (
            f"{tokens:,}",
            f"{fetched / GIB:.0f} GiB",
            f"{accounts.stall_seconds / resident:.1%}",
        )
        print("|", " | ".join([*cells, *(f"{s:.1f} s" for s in steps)]), "|", flush=True)


def values(args: argparse.Namespace) -> None:
    """Three steps each. A peak includes the weights that the step before has left in memory."""

    def real() -> tuple[torch.nn.Module, dict[str, Any]]:
        torch.manual_seed(0)
        model = hf.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        ids = hf.AutoTokenizer.from_pretrained(args.model)(__doc__, return_tensors="pt").input_ids
        lora = peft.LoraConfig(**LORA, init_lora_weights=False, lora_dropout=0.05)
        return peft.get_peft_model(model, lora).train(), {"input_ids": ids, "labels": ids}

    def long() -> tuple[torch.nn.Module, dict[str, Any]]:
        work = workloads.build("llama_long")
        return work.model, work.batch

    def results(model: torch.nn.Module, batch: dict[str, Any]) -> tuple[int, list[torch.Tensor]]:
        def run() -> None:
            (loss := model(**batch).loss).backward()
            found.append(loss.detach())

        torch.manual_seed(1)
        found: list[torch.Tensor] = []
        peak = residents(torch.device("cpu")).nbytes + meter.peak(run)
        found += (weight.grad for weight in model.parameters() if weight.requires_grad)
        model.zero_grad()
        return peak, found

    for name, build, mib in (("llama_long", long, 420), (args.model, real, 256)):
        _, expected = results(*build())
        model, batch = build()
        autoremat.optimize(autoremat.park(model, "cpu"), mib * MIB, exact=True, outputs=["loss"])
        peaks, found = zip(*(results(model, batch) for _ in range(3)), strict=True)
        is_same = all(all(map(torch.equal, each, expected)) for each in found)
        parked = json.loads(autoremat.report(model).to_json())["parked"]
        print(
            name, "identical" if is_same else "DIFFERS", parked, f"budget {mib} MiB, peaks", end=" "
        )
        print(*(f"{peak / MIB:.1f}" for peak in peaks), flush=True)
        residents(torch.device("cpu")).trim(0)


def process(args: argparse.Namespace) -> None:
    """Each model is in a new process. The small one shows what Python and its libraries take."""
    for layers in (1, args.layers):
        child = multiprocessing.get_context("spawn").Process(target=_train, args=(layers, args.mib))
        child.start()
        child.join()


def _train(layers: int, mib: int) -> None:
    config = hf.LlamaConfig(
        vocab_size=4096, hidden_size=1024, intermediate_size=4096, num_hidden_layers=layers,
        num_attention_heads=16, use_cache=False,
    )  # fmt: skip
    model = peft.get_peft_model(hf.LlamaForCausalLM(config), peft.LoraConfig(**LORA | {"r": 2}))
    weights = sum(weight.nbytes for weight in model.parameters()) / MIB
    autoremat.optimize(autoremat.park(model, "cpu"), mib * MIB, exact=True)
    ids, before = torch.randint(4096, (1, 128)), _status("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # The highest so far is forgotten.
    for _ in range(3):
        model(input_ids=ids, labels=ids).loss.backward()
        model.zero_grad()
    highest = _status("VmHWM")
    peak = meter.peak(lambda: model(input_ids=ids, labels=ids).loss.backward()) / MIB
    print(
        f"{weights:.0f} MiB of weights, a budget of {mib}: the process has {before} MiB once they "
        f"are parked and at most {highest} in three steps. A step's tensors take {peak:.0f}."
    )


def _status(key: str) -> int:
    return int(re.findall(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) // 1024


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    parsers = {run: commands.add_parser(run.__name__) for run in (step, curve, values, process)}
    for run, each in parsers.items():
        each.set_defaults(run=run)
        each.add_argument("--layers", type=int, default=24 if run is process else 80)
    parsers[step].add_argument("tokens", type=int)
    parsers[step].add_argument("--offload", default=False, metavar="SIZE")
    parsers[curve].add_argument("tokens", type=int, nargs="+")
    parsers[values].add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parsers[process].add_argument("--mib", type=int, default=256, help="the budget")
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
