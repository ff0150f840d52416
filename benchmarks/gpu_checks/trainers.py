"""Stock TRL with the callback, and DDP and FSDP2 over NCCL in a group of one."""

from __future__ import annotations

import contextlib
import importlib.util
import io
import os
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks
from torch.distributed.fsdp import fully_shard

import autoremat
from gpu_checks import twins
from gpu_checks.common import MIB, Checks, Figures, Inapplicable, Setup, alone

import mock_gpu
from mock_gpu import kit

TOKENS, STEPS = 8192, 3


def trainer_checks(setup: Setup) -> Checks:
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]  # TRL refuses several.
    yield "TRL's SFT", alone(_sft, CUDA_VISIBLE_DEVICES=first, MOCK_GPUS="1")
    for kind in ("DDP", "FSDP2"):
        yield kind, alone(_ranks, kind)


def _sft() -> Figures:
    """In the peak of TRL alone, with its checkpointing and its chunked loss."""
    if not all(map(importlib.util.find_spec, ("trl", "peft"))):
        raise Inapplicable("trl or peft is not installed")
    kit.warm_up()
    theirs, plain = _train_sft([])
    ours, found = _train_sft([autoremat.integrations.TrainerCallback(theirs, time_limit=1)])
    return {
        "ok": ours <= theirs,
        "TRL's MiB": theirs / MIB,
        "our MiB": ours / MIB,
        "values": twins.agreement([found], [plain]),
    }


def _train_sft(callbacks: list[object]) -> tuple[int, list[torch.Tensor]]:
    """The highest peak, and how far the adapters have moved, by plain gradient descent."""
    import datasets
    import peft
    import trl
    import trl_step

    datasets.disable_progress_bars()
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(kit.llama(layers=2, vocabulary=32000), lora)
    rows = [{"input_ids": torch.randint(2, 32000, (TOKENS,)).tolist()} for _ in range(STEPS)]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        trainer = trl.SFTTrainer(
            model,
            args=trl.SFTConfig(output_dir=folder, max_steps=STEPS, optim="sgd", **trl_step.QUIET),
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=trl_step.tokenizer(),
            callbacks=callbacks,
        )
        peak = round(max(trl_step.train(trainer, TOKENS)) * TOKENS * 1024)
    moved = (weight for name, weight in model.named_parameters() if "lora_B" in name)  # From zero.
    return peak, [weight.detach().bfloat16().cpu() for weight in moved]


def _ranks(kind: str) -> Figures:
    """The mock has no NCCL, and gets PyTorch's group that does not communicate."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    backend, store = ("fake", FakeStore()) if mock_gpu.is_active() else ("nccl", dist.HashStore())
    kit.warm_up()
    dist.init_process_group(backend, store=store, rank=0, world_size=1)
    model: nn.Module = twins.seeded(twins.mlps)
    if kind == "DDP":
        # On the mock, DDP must not read back what it has sent: shapes, and new buckets.
        blind = {"init_sync": False, "find_unused_parameters": True} if backend == "fake" else {}
        model = nn.parallel.DistributedDataParallel(model, [0], **blind)
        if backend == "fake":
            model.register_comm_hook(None, debugging_hooks.noop_hook)
    else:
        mesh = dist.init_device_mesh("cuda", (1,))
        for module in (*model.layers, model):
            fully_shard(module, mesh=mesh)
    losses = [twins.tensor(8192, 256)] * STEPS
    figures, ours = twins.planned(kit.optimize(model, 320, exact=True), losses)
    values = twins.agreement(ours, twins.plainly(twins.mlps, losses))
    dist.destroy_process_group()
    return figures | {"backend": backend, "values": values}
