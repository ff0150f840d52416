"""Whole training steps: budgets, exactness, generator replay and the race."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator

import kernel_cases as cases
import torch
import transformers as hf
from torch import Tensor

import autoremat
from gpu_checks.common import MIB, Checks, Figures, Setup

import alternatives
import meter
from workloads import Workload


def llama(setup: Setup, large: bool = False) -> Workload:
    """With `large`, the shape of Llama 3.2 1B."""
    real = (128256, 2048, 16, 32) if large else (32000, 512, 4, 8)
    classes, width, layers, heads = setup.size(real, (256, 16, 2, 4))
    config = hf.LlamaConfig(
        vocab_size=classes, hidden_size=width, intermediate_size=4 * width,
        num_hidden_layers=layers, num_attention_heads=heads, num_key_value_heads=heads // 4,
        tie_word_embeddings=True, use_cache=False,
    )  # fmt: skip
    with _seeded_on(setup.device):
        model = hf.LlamaForCausalLM(config).to(torch.bfloat16)
        ids = torch.randint(classes, setup.size((setup.tokens // 2048, 2048), (4, 64)))
    return Workload(model, {"input_ids": ids, "labels": ids}, list(model.model.layers))


def gpt2(setup: Setup) -> Workload:
    classes, width, layers, length = setup.size((4099, 512, 4, 512), (1031, 16, 2, 32))
    config = hf.GPT2Config(
        vocab_size=classes, n_embd=width, n_layer=layers, n_head=4, n_positions=length,
        bos_token_id=0, eos_token_id=0, use_cache=False,
    )  # fmt: skip
    with _seeded_on(setup.device):
        model, ids = hf.GPT2LMHeadModel(config), torch.randint(classes, (8, length))
    return Workload(model, {"input_ids": ids, "labels": ids}, list(model.transformer.h))


def convnet(setup: Setup) -> Workload:
    width, depth, side = setup.size((128, 3, 224), (8, 1, 32))
    config = hf.ResNetConfig(
        embedding_size=width // 2, hidden_sizes=[width, 2 * width], depths=[depth] * 2, num_labels=9
    )
    with _seeded_on(setup.device):
        batch = {"pixel_values": torch.randn(16, 3, side, side), "labels": torch.randint(9, (16,))}
        return Workload(hf.ResNetForImageClassification(config), batch, [])


def _seeded_on(device: str) -> torch.device:
    torch.manual_seed(0)
    return torch.device(device)


def training_checks(setup: Setup) -> Checks:
    yield "generator replay, gpt2", functools.partial(_replay, setup)
    for build in setup.size((gpt2, llama, convnet), (convnet,)):
        yield f"exact, {build.__name__}", functools.partial(_training, setup, build, exact=True)
    for build in setup.size((gpt2, llama), (gpt2,)):
        yield f"fused, {build.__name__}", functools.partial(_training, setup, build)
    if setup.compile:
        yield "compiled, gpt2", functools.partial(_training, setup, gpt2, compile=True)


def _training(setup: Setup, build: Callable[[Setup], Workload], **options: bool) -> Figures:
    work, plain = build(setup), build(setup)
    with _deterministic() if options.get("exact") else contextlib.nullcontext():
        budget = _optimize(setup, work, "50%", **options)
        values = _compare(work, plain, setup)
        allocated, reserved = _memory(work, setup)
        plain_allocated, plain_reserved = _memory(plain, setup)
    rounding = 1e-4 if next(work.model.parameters()).dtype == torch.float32 else 5e-2
    close = values["identical"] if options.get("exact") else values["error"] <= rounding
    same_draws = values.pop("same generator")  # Its state is on the host, so the mock has it too.
    figures = {
        "ok": allocated <= budget and reserved <= plain_reserved and same_draws,
        "same generator": same_draws,
        "values": {"right": close, **values},
        "budget MiB": budget / MIB,
        "allocated MiB": allocated / MIB,
        "eager allocated MiB": plain_allocated / MIB,
    }
    if setup.device == "cuda":
        figures |= {"reserved MiB": reserved / MIB, "eager reserved MiB": plain_reserved / MIB}
    return figures


def _replay(setup: Setup) -> Figures:
    """Every layer runs twice, dropout included, and must draw the same numbers both times."""
    work, plain = gpt2(setup), gpt2(setup)
    with _deterministic():
        policy = autoremat.Policy(recompute_granularity="full")
        autoremat.optimize(work.model, None, policy=policy, exact=True, outputs=["loss"])
        values = _compare(work, plain, setup)
        reruns = _dropouts(work) - _dropouts(plain)
    same_draws = values.pop("same generator")
    return {
        "ok": same_draws and reruns > 0,
        "same generator": same_draws,
        "dropouts rerun": reruns,
        "values": {"right": values["identical"], **values},
    }


def _optimize(setup: Setup, work: Workload, budget: str | int, **options: bool) -> int:
    """Plan for `budget`, or else for the least that works, and return it in bytes."""
    optimize = functools.partial(
        autoremat.optimize, work.model, example_inputs=work.batch, outputs=["loss"],
        time_limit=setup.size(3, 0.1), **options,
    )  # fmt: skip
    try:
        optimize(budget)
    except autoremat.BudgetError as error:
        optimize(error.minimum)
    return autoremat.report(work.model).budget


def _compare(work: Workload, plain: Workload, setup: Setup) -> Figures:
    def outcome(work: Workload) -> tuple[list[Tensor], Tensor]:
        torch.manual_seed(1)
        loss = work.model(**work.batch).loss
        loss.backward()
        grads = [parameter.grad for parameter in work.model.parameters()]
        work.model.zero_grad()
        generator = torch.cuda if setup.device == "cuda" else torch
        return [loss.detach(), *grads, *work.model.buffers()], generator.get_rng_state()

    (ours, our_state), (theirs, their_state) = outcome(work), outcome(plain)
    return {
        "identical": all(map(torch.equal, ours, theirs)),
        "error": cases.worst_error(ours, [tensor.double() for tensor in theirs]),
        "same generator": torch.equal(our_state, their_state),
    }


def _memory(work: Workload, setup: Setup) -> tuple[int, int]:
    """Peak bytes allocated and reserved by a warm step that starts with nothing cached."""
    step = alternatives.stepper(work.model, work.batch)
    if setup.device != "cuda":
        return meter.peak(step), 0
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    return meter.peak(step, "cuda"), torch.cuda.max_memory_reserved() - before


def _dropouts(work: Workload) -> int:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as run:
        alternatives.stepper(work.model, work.batch)()
    names = [event.name() for event in run.profiler.kineto_results.events()]
    return names.count("aten::bernoulli_") + names.count("aten::native_dropout")


@contextlib.contextmanager
def _deterministic() -> Iterator[None]:
    """Plain PyTorch does not repeat its own attention and convolution gradients without this."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def race_checks(setup: Setup) -> Checks:
    names = ["checkpoint 100%"]
    if setup.compile:
        names += ["inductor checkpoint 100%", "inductor budget 0.5"]
    for name in names + setup.size(["selective attention", "selective heavy"], []):
        yield name, functools.partial(_race, setup, name)


def _race(setup: Setup, name: str) -> Figures:
    """Peaks and times are shares of eager's. Only a missed budget fails, not a lost race."""
    plain, other, work = (llama(setup, large=True) for _ in range(3))
    steps = {
        "eager": alternatives.stepper(plain.model, plain.batch),
        "their": alternatives.SETTINGS[name](other),
    }

    def peak(step: meter.Step) -> int:
        step()
        return meter.peak(step, setup.device)

    base, theirs = peak(steps["eager"]), peak(steps["their"])
    budget = _optimize(setup, work, theirs, compile="inductor" in name)
    steps["our"] = alternatives.stepper(work.model, work.batch)
    ours = peak(steps["our"])
    times = meter.race(steps, setup.size(5, 1), setup.device)
    return {
        "ok": ours <= budget,
        "eager MiB": base / MIB,
        "their peak": theirs / base,
        "our peak": ours / base,
        "times": {"their time": times["their"], "our time": times["our"]},
    }
