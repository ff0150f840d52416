"""Batches that change in length, padding and packing, under each kind of attention."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from gpu_checks import twins
from gpu_checks.common import Checks, Figures, Inapplicable, Setup, alone

from mock_gpu import kit

LENGTHS = (512, 384, 448, 301, 500)
MOST_CAPTURES = 4
"""The first length, any length, and each of those again where a mask is not aligned."""
llama = functools.partial(kit.llama, layers=2)


def length_checks(setup: Setup) -> Checks:
    yield "padded, cuDNN", alone(_padded, "CUDNN_ATTENTION")
    yield "padded, efficient", alone(_padded, "EFFICIENT_ATTENTION")
    yield "unpadded, cuDNN", alone(_unpadded, "CUDNN_ATTENTION")
    yield "unpadded, flash", alone(_unpadded, "FLASH_ATTENTION")
    yield "packed, with a mask", alone(_packed)
    yield "packed, variable-length", alone(_variable_length)
    yield "a new length is quiet", alone(_quiet)


def _changing(build: twins.Build, batch: Callable[[int], twins.Loss]) -> Figures:
    kit.warm_up()
    figures = twins.compare(build, [*map(batch, LENGTHS)], "70%")
    return twins.requiring(
        figures, figures["captures"] <= MOST_CAPTURES and not figures["untraced"]
    )


def _under(backend: str, batch: Callable[[int], twins.Loss]) -> Figures:
    with sdpa_kernel(getattr(SDPBackend, backend)):
        x = torch.zeros(1, 2, 128, 64, device="cuda", dtype=torch.bfloat16)
        try:
            F.scaled_dot_product_attention(x, x, x)
        except RuntimeError:
            raise Inapplicable("PyTorch lacks this attention on this card") from None
        return _changing(llama, batch)


def _unpadded(backend: str) -> Figures:
    return _under(backend, twins.text)


def _padded(backend: str) -> Figures:
    def batch(length: int) -> twins.Loss:
        ends = torch.tensor([[length], [length - 7], [length // 2], [length // 3]])
        return twins.text(length, attention_mask=(torch.arange(length) < ends).long().cuda())

    with kit.masks_have_padding():
        return _under(backend, batch)


def _packed() -> Figures:
    """transformers masks sequences off from each other where the positions start again."""

    def batch(length: int) -> twins.Loss:
        positions = torch.arange(length, device="cuda") % (length // 3 + 5)
        return twins.text(length, position_ids=positions.repeat(4, 1))

    with kit.masks_have_padding():
        return _changing(llama, batch)


class _Packed(nn.Module):
    """Calls flash attention as `flash_attention_2` does: with bounds, and the longest length."""

    def __init__(self) -> None:
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(256, 768, bias=False) for _ in range(2))
        self.mlps = nn.ModuleList(kit.block() for _ in range(2))

    def forward(self, x: Tensor, bounds: Tensor) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        longest = bounds.diff().max().item()
        for project, mlp in zip(self.projections, self.mlps, strict=True):
            query, key, value = project(x).unflatten(1, (3, 4, 64)).unbind(1)
            x = x + varlen_attn(query, key, value, bounds, bounds, longest, longest).flatten(1)
            x = x + mlp(x)
        return x.float().square().mean()


def _variable_length() -> Figures:
    def batch(length: int) -> twins.Loss:
        sizes = torch.tensor([0, 4 * length, length // 2, 3 * length, 90])
        x = torch.randn(int(sizes.sum()), 256, device="cuda", dtype=torch.bfloat16)
        bounds = sizes.cumsum(0).int().cuda()
        return lambda model: model(x, bounds)

    return _changing(lambda: _Packed().to("cuda", torch.bfloat16), batch)


def _quiet() -> Figures:
    """Planning neither resets the user's peak statistics, nor drains the device for a length."""
    plain, model = llama(), kit.optimize(llama(), "60%")
    torch.empty(2**31, dtype=torch.uint8, device="cuda")
    for length in LENGTHS[:3]:
        kit.text_step(model, length)()
    ours, theirs = (_waits(kit.text_step(each, 416)) for each in (model, plain))
    kept = torch.cuda.max_memory_allocated() >= 2**31
    return {"ok": kept and ours <= theirs + 8, "peak kept": kept, "waits": ours, "plain": theirs}


def _waits(work: Callable[[], object]) -> int:
    """PyTorch's debug mode warns of each wait for a stream, but not for the whole device."""
    with (
        warnings.catch_warnings(record=True) as caught,
        patch("torch.cuda.synchronize", wraps=torch.cuda.synchronize) as whole,
    ):
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        work()
        torch.cuda.set_sync_debug_mode("default")
    return whole.call_count + sum("called a synchronizing" in str(w.message) for w in caught)
