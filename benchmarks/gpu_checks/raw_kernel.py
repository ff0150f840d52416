"""A kernel that writes into its input behind the dispatcher's back, as Liger's rotary does."""

import torch
import triton
import triton.language as tl

FACTOR, BLOCK = 1.25, 1024


@triton.jit
def _scale(x, count, FACTOR: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    tl.store(x + offsets, tl.load(x + offsets, inside) * FACTOR, inside)


class _ScaleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        _scale[(triton.cdiv(x.numel(), BLOCK),)](x, x.numel(), FACTOR, BLOCK)
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return grad * FACTOR


class Scaled(torch.nn.Module):
    """What follows the kernel is cheap and large, so a plan wants to recompute it."""

    def forward(self, x):
        return _ScaleInPlace.apply(x).tanh().sin().square()
