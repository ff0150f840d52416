"""Meters and small models for tests on CUDA. Only `counter` and `count` need the mock."""

import contextlib
import ctypes
import gc

import torch
from torch import nn

import autoremat

import mock_gpu

MIB = 2**20
_padding = False


def counter(name):
    """One of the variables in README.md. Read or set its `value`."""
    return ctypes.c_long.in_dll(ctypes.CDLL(None), f"mock_{name}")


def count(name, work):
    """How far `work()` advances a counter."""
    before = counter(name).value
    work()
    return counter(name).value - before


@contextlib.contextmanager
def masks_have_padding():
    """`text_step` pads its masks, and on the mock `mask.all()` reads as false."""
    global _padding
    read = counter("bool") if mock_gpu.is_active() else ctypes.c_long()
    _padding, read.value = True, 0
    try:
        yield
    finally:
        _padding, read.value = False, 1


def peak(work, device=0):
    """The most MiB that `work()` holds above the start, even if it resets the peak statistics."""
    gc.collect()
    torch.cuda.init()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    torch.cuda.memory._record_memory_history(context=None, clear_history=True)
    try:
        work()
        history = torch.cuda.memory._snapshot()["device_traces"][device]
    finally:
        torch.cuda.memory._record_memory_history(None)
    # The history has the bytes asked for. Only the statistics have the allocator's rounding.
    held, most = 0, torch.cuda.max_memory_allocated(device) - before
    for event in history:
        held += {"alloc": 1, "free_requested": -1}.get(event["action"], 0) * event["size"]
        most = max(most, held)
    return most / MIB


def optimize(model, budget, **options):
    """With a short time limit. A number is MiB."""
    budget = budget if isinstance(budget, str) else int(budget * MIB)
    return autoremat.optimize(model, budget, **{"time_limit": 1} | options)


def llama(layers=4, width=512, vocabulary=1024, **settings):
    """In bf16, with heads of 64 and two queries to a key."""
    import transformers as hf

    config = hf.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        num_key_value_heads=width // 128,
        max_position_embeddings=2**16,
        use_cache=False,
        **settings,
    )
    with torch.device("cuda"):
        return hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def text_step(model, length, rows=4, masked=False):
    """A language model's step on one batch, as a function that leaves no gradients."""
    ids = torch.randint(model.config.vocab_size, (rows, length), device="cuda")
    batch = {"input_ids": ids, "labels": ids}
    if masked:
        batch["attention_mask"] = torch.ones_like(ids)
        if _padding:
            batch["attention_mask"][0, length // 2 :] = 0

    def step():
        model(**batch).loss.backward()
        model.zero_grad()

    return step


class Net(nn.Module):
    """Runs its layers in order, and returns a loss."""

    def __init__(self, layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x):
        return self.layers(x).square().mean()


def block(width=256, *extra):
    """An MLP, with `extra` modules at its widest."""
    return nn.Sequential(
        nn.Linear(width, 4 * width), nn.GELU(), *extra, nn.Linear(4 * width, width)
    )


def step_of(model, *inputs):
    """As `text_step`, for a model that returns its loss."""

    def step():
        model(*inputs).backward()
        model.zero_grad()

    return step


def warm_up():
    """Has cuBLAS allocate its workspaces, for this thread and for autograd's."""
    model, x = Net([block()]).cuda(), torch.zeros(8, 256, device="cuda")
    loss = model(x)
    loss.register_hook(lambda _: model.layers(x).new_ones(()))  # cuBLASLt may have its own.
    loss.backward()
