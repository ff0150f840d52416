"""What models do on CUDA besides calling operators: kernels of their own, streams and graphs."""

from __future__ import annotations

import functools
import importlib.util

import torch
import transformers as hf
from torch import Tensor, nn

import autoremat
from gpu_checks import twins
from gpu_checks.common import MIB, Checks, Figures, Inapplicable, Setup, alone

import meter
import mock_gpu
from mock_gpu import kit


def feature_checks(setup: Setup) -> Checks:
    yield "a kernel writes its input", alone(_raw_kernel)
    yield "Liger", alone(_liger)
    yield "routed experts", alone(_experts)
    yield "cuDNN's LSTM", alone(_lstm)
    yield "a wait for a stream", alone(_stream_wait)
    yield "CUDA graph", alone(_cuda_graph)
    yield "offload", alone(_offload, False)
    yield "offload on the tape", alone(_offload, True)
    yield "parked weights", alone(_parked)


def _need(package: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise Inapplicable(f"{package} is not installed")


def _raw_kernel() -> Figures:
    _need("triton")
    from gpu_checks.raw_kernel import Scaled

    def build() -> nn.Module:
        return kit.Net(kit.block(256, Scaled()) for _ in range(3)).cuda()

    kit.warm_up()
    return twins.compare(build, [twins.tensor(4096, 256)] * 2, "60%")


def _offload(on_tape: bool) -> Figures:
    """Layers so wide that a copy takes about as long as a product, and so can hide behind one."""

    def peek(*_: object) -> None:
        torch.zeros(1).data_ptr()

    def build() -> nn.Module:
        model = kit.Net(
            m for _ in range(12) for m in (nn.Linear(4096, 4096, device="cuda"), nn.Tanh())
        )
        model.layers[2:].requires_grad_(False)
        if on_tape:
            model.layers.register_forward_pre_hook(peek)
        return model

    kit.warm_up()
    losses = [twins.tensor(8192, 4096) for _ in range(3)]
    model = kit.optimize(twins.seeded(build), 1000, exact=True, offload="2GiB")
    figures, found = twins.planned(model, losses)
    report, plain = autoremat.report(model), twins.seeded(build)
    staged = torch.empty(report.host_peak, dtype=torch.uint8, pin_memory=True)
    sent = torch.empty_like(staged, device="cuda")

    def copy() -> None:
        staged.copy_(sent, non_blocking=True)
        sent.copy_(staged, non_blocking=True)

    steps = {
        "plain": lambda: losses[0](plain).backward(),
        "ours": lambda: losses[0](model).backward(),
        "copies": copy,
    }
    times = meter.race(steps, 5, "cuda")
    figures |= {
        "host MiB": report.host_peak / MIB,
        "times": {"share of copying hidden": 1 - (times["ours"] - 1) / times["copies"]},
    }
    figures["values"] = twins.agreement(found, twins.plainly(build, losses))
    return twins.requiring(figures, report.host_peak > 0)


def _parked() -> Figures:
    """The budget is two thirds of the weights."""

    def build() -> nn.Module:
        model = kit.Net(m for _ in range(24) for m in (nn.Linear(4096, 4096), nn.Tanh()))
        model.layers[2:].requires_grad_(False)
        return model

    kit.warm_up()
    losses = [twins.tensor(4096, 4096) for _ in range(3)]
    model = kit.optimize(autoremat.park(twins.seeded(build), "cuda"), 1000, exact=True)
    figures, found = twins.planned(model, losses)
    plain = twins.seeded(build).cuda()
    steps = {
        "plain": lambda: losses[0](plain).backward(),
        "ours": lambda: losses[0](model).backward(),
    }
    predicted = 1 + autoremat.report(model).overhead
    figures["times"] = {
        "over resident": meter.race(steps, 5, "cuda")["ours"],
        "predicted": predicted,
    }
    figures["values"] = twins.agreement(found, twins.plainly(lambda: build().cuda(), losses))
    return figures


def _liger() -> Figures:
    _need("liger_kernel")
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama()
    losses, checkpointed = [twins.text(2048)] * 2, kit.llama()
    checkpointed.gradient_checkpointing_enable()
    theirs = min(twins.step(checkpointed, loss_of, 0)[0] for loss_of in losses)
    model = kit.optimize(twins.seeded(kit.llama), theirs / MIB, exact=True)
    figures, found = twins.planned(model, losses)
    ours = twins.step(model, losses[0], 0)[0]
    figures |= {"MiB": ours / MIB, "checkpointed MiB": theirs / MIB}
    figures["values"] = twins.agreement(found, twins.plainly(kit.llama, losses))
    return twins.requiring(figures, ours <= theirs)


def _experts() -> Figures:
    """Measuring a grouped product or a scatter on impossible indices would end the process."""

    def build() -> nn.Module:
        config = hf.Qwen3MoeConfig(
            vocab_size=1024, hidden_size=256, num_hidden_layers=2, num_attention_heads=4,
            num_key_value_heads=2, num_experts=8, num_experts_per_tok=2, moe_intermediate_size=512,
            use_cache=False,
        )  # fmt: skip
        with torch.device("cuda"):
            return hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)

    kit.warm_up()
    figures = twins.compare(build, [twins.text(2048), twins.text(2048)], "70%")
    return twins.requiring(figures, not figures["untraced"])


class _Lstm(nn.LSTM):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)[0]


def _lstm() -> Figures:
    """Its dropout has a state of its own, which a recomputation must not advance."""

    def build() -> nn.Module:
        pairs = (nn.Sequential(_Lstm(256, 256, 2, dropout=0.1), kit.block()) for _ in range(4))
        return kit.Net(pairs).cuda()

    kit.warm_up()
    figures = twins.compare(build, [twins.tensor(128, 32, 256)] * 2, "80%")
    return twins.requiring(figures, not figures["untraced"])


def _stream_wait() -> Figures:
    """The batch arrives late on another stream, so a step that does not wait reads zeros."""
    copies = torch.cuda.Stream()

    class Prefetching(kit.Net):
        def forward(self, x: Tensor) -> Tensor:
            torch.cuda.current_stream().wait_stream(copies)
            return super().forward(x)

    def build() -> nn.Module:
        return Prefetching(kit.block() for _ in range(4)).cuda()

    source, x = torch.randn(8192, 256, device="cuda"), torch.empty(8192, 256, device="cuda")
    waits = []

    def loss_of(model: nn.Module) -> Tensor:
        x.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(copies):
            torch.cuda._sleep(200_000_000)  # Cycles: about a tenth of a second.
            x.copy_(source)
        if not mock_gpu.is_active():
            return model(x)
        losses = []  # The mock has no values to go wrong, but it counts the waits.
        waits.append(kit.count("waits", lambda: losses.append(model(x))))
        return losses[0]

    kit.warm_up()
    return twins.requiring(twins.compare(build, [loss_of] * 3, "70%"), all(waits))


def _cuda_graph() -> Figures:
    """A planned step is captured, and then replayed on another batch."""
    build = functools.partial(kit.llama, layers=2)
    model = kit.optimize(twins.seeded(build), "70%", exact=True)
    ids = torch.randint(1024, (4, 512), device="cuda")
    mask, stream, graph = torch.ones_like(ids), torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def loss_of(model: nn.Module) -> Tensor:
        return model(input_ids=ids, labels=ids, attention_mask=mask).loss

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            loss_of(model).backward()
            model.zero_grad()
    with torch.cuda.graph(graph, stream=stream):
        loss = loss_of(model)
        loss.backward()
    ids.random_(1024)
    graph.replay()
    ours = [twins.results(model, loss)]
    return {"ok": True, "values": twins.agreement(ours, twins.plainly(build, [loss_of]))}
