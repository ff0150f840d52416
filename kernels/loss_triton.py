"""The loss head's softmax and its gradient in Triton, in place, one program to a row."""

# Triton reads a kernel's annotations as argument types, so only constants have them.
# mypy: allow-untyped-defs

import contextlib
import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from autoremat.kernels import loss

BLOCK = 4096


@triton.jit
def _write_gradient(row, label, shift, factor, CLASSES: tl.constexpr, BLOCK: tl.constexpr):
    """Overwrite `row` with `factor * exp(row - shift)`, and its label with minus the others."""
    others = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, CLASSES, BLOCK):
        column = start + tl.arange(0, BLOCK)
        inside = column < CLASSES
        logits = tl.load(row + column, mask=inside, other=float("-inf")).to(tl.float32)
        share = tl.where(column == label, 0.0, tl.exp(logits - shift))
        others += share
        tl.store(row + column, (share * factor).to(row.dtype.element_ty), mask=inside)
    own = -tl.sum(others, 0) * factor
    # Another thread has just written a zero there.
    tl.debug_barrier()
    tl.store(row + label, own.to(row.dtype.element_ty))


@triton.jit
def softmax_kernel(logits, labels, scales, losses, lse, CLASSES: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64)
    row = logits + index * CLASSES
    label = tl.load(labels + index).to(tl.int32)
    picked = tl.load(row + label).to(tl.float32)
    # The lowest finite value, so that a block of masked (-inf) classes adds nothing.
    top = tl.full((), -3.4028234e38, tl.float32)
    total = tl.full((), 0.0, tl.float32)
    for start in range(0, CLASSES, BLOCK):
        column = start + tl.arange(0, BLOCK)
        block = tl.load(row + column, mask=column < CLASSES, other=float("-inf")).to(tl.float32)
        higher = tl.maximum(top, tl.max(block, 0))
        total = total * tl.exp(top - higher) + tl.sum(tl.exp(block - higher), 0)
        top = higher
    log_total = tl.log(total)
    tl.store(losses + index, log_total - (picked - top))
    tl.store(lse + index, log_total + top)
    if scales is not None:
        _write_gradient(row, label, top, tl.load(scales + index) / total, CLASSES, BLOCK)


@triton.jit
def gradient_kernel(logits, labels, scales, lse, CLASSES: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64)
    label = tl.load(labels + index).to(tl.int32)
    shift, factor = tl.load(lse + index), tl.load(scales + index)
    _write_gradient(logits + index * CLASSES, label, shift, factor, CLASSES, BLOCK)


class _Rows(loss.Rows):
    """The work on one chunk, by the kernels above."""

    def softmax(
        self, logits: Tensor, labels: Tensor, scales: Tensor | None, losses: Tensor, lse: Tensor
    ) -> None:
        rows, classes = logits.shape
        softmax_kernel[(rows,)](logits, labels, scales, losses, lse, classes, BLOCK, num_warps=8)

    def gradient(self, logits: Tensor, labels: Tensor, scales: Tensor, lse: Tensor) -> None:
        rows, classes = logits.shape
        gradient_kernel[(rows,)](logits, labels, scales, lse, classes, BLOCK, num_warps=8)

    def accumulate(self, total: Tensor, left: Tensor, right: Tensor, scratch: Tensor) -> None:
        if total.is_cuda:
            # Some builds of torch refuse an fp32 addend here, before they compute anything.
            with contextlib.suppress(RuntimeError):
                torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
                return
        super().accumulate(total, left, right, scratch)


linear_cross_entropy = functools.partial(loss.linear_cross_entropy, work=_Rows())
linear_cross_entropy_backward = functools.partial(loss.linear_cross_entropy_backward, work=_Rows())
linear_cross_entropy_and_gradients = functools.partial(
    loss.linear_cross_entropy_and_gradients, work=_Rows()
)
