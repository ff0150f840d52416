"""A linear layer and its cross-entropy, holding `chunk` rows of logits at a time.

The matrix products are torch's on every device. What is done to a chunk between them is a
`Rows`: the plain one here, or Triton's.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from autoremat import compat
from autoremat.kernels.layout import blocks, wide


class Rows:
    """The work on one chunk. Each method may overwrite `logits`."""

    def softmax(
        self, logits: Tensor, labels: Tensor, scales: Tensor | None, losses: Tensor, lse: Tensor
    ) -> None:
        """Fill `losses` and `lse`; given `scales`, leave the scaled gradient in `logits`."""
        for rows, block in _widened(logits, write_back=scales is not None):
            target = labels[rows, None]
            top = block.amax(1, keepdim=True)
            picked = block.sub_(top).gather(1, target)
            total = block.exp_().sum(1, keepdim=True)
            log_total = total.log()
            torch.sub(log_total, picked, out=losses[rows, None])
            torch.add(log_total, top, out=lse[rows, None])
            if scales is not None:
                block.scatter_(1, target, picked.exp_().sub_(total))
                block.mul_(scales[rows, None] / total)

    def gradient(self, logits: Tensor, labels: Tensor, scales: Tensor, lse: Tensor) -> None:
        """Leave the scaled gradient in `logits`."""
        for rows, block in _widened(logits, write_back=True):
            target = labels[rows, None]
            block.sub_(lse[rows, None]).exp_().scatter_(1, target, 0.0)
            # Minus the other classes' share: `p - 1` would magnify the rounding of `lse`.
            block.scatter_(1, target, block.sum(1, keepdim=True).neg_())
            block.mul_(scales[rows, None])

    def accumulate(self, total: Tensor, left: Tensor, right: Tensor, scratch: Tensor) -> None:
        """Add a product of 16-bit matrices to an fp32 total."""
        torch.mm(left, right, out=scratch)
        # In parts, since the CPU widens a whole operand before it adds.
        for part, term in zip(total.chunk(8), scratch.chunk(8), strict=True):
            part.add_(term)


PLAIN = Rows()


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    ignore_index: int,
    chunk: int,
    work: Rows = PLAIN,
) -> tuple[Tensor, Tensor, Tensor]:
    labels, live = _targets(x, weight, labels, ignore_index, chunk)
    losses, lse = _per_row(x), _per_row(x)
    for rows, logits in _chunks(x, weight, bias, chunk):
        work.softmax(logits, labels[rows], None, losses[rows], lse[rows])
    return *_totals(losses, live), lse


def linear_cross_entropy_backward(
    scale: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    lse: Tensor,
    ignore_index: int,
    chunk: int,
    wanted: Sequence[bool],
    work: Rows = PLAIN,
) -> list[Tensor]:
    labels, live = _targets(x, weight, labels, ignore_index, chunk)
    # Selected, not multiplied: with no live label the mean's scale is not finite.
    scales = torch.where(live, scale.to(lse.dtype), 0.0)
    lse = lse.contiguous()
    gradients = _Gradients(x, weight, bias, wanted, chunk)
    for rows, logits in _chunks(x, weight, bias, chunk):
        work.gradient(logits, labels[rows], scales[rows], lse[rows])
        gradients.add(rows, logits, work)
    return gradients.finish()


def linear_cross_entropy_and_gradients(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    ignore_index: int,
    chunk: int,
    wanted: Sequence[bool],
    work: Rows = PLAIN,
) -> list[Tensor]:
    labels, live = _targets(x, weight, labels, ignore_index, chunk)
    losses, lse = _per_row(x), _per_row(x)
    scales = live.to(lse.dtype)
    gradients = _Gradients(x, weight, bias, wanted, chunk)
    for rows, logits in _chunks(x, weight, bias, chunk):
        work.softmax(logits, labels[rows], scales[rows], losses[rows], lse[rows])
        gradients.add(rows, logits, work)
    return [*_totals(losses, live), *gradients.finish()]


def empty_gradients(
    x: Tensor, weight: Tensor, bias: Tensor | None, wanted: Sequence[bool]
) -> list[Tensor | None]:
    if wanted[2] and bias is None:
        raise ValueError("The gradient of the bias is wanted, but no bias was given.")
    return [
        tensor.new_empty(tensor.shape) if want and tensor is not None else None
        for tensor, want in zip((x, weight, bias), wanted, strict=True)
    ]


class _Gradients:
    """The gradients of (x, weight, bias), built from the logits' gradient chunk by chunk."""

    def __init__(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, wanted: Sequence[bool], chunk: int
    ) -> None:
        self.x, self.weight = x, weight
        self.of_x, self.of_weight, self.of_bias = empty_gradients(x, weight, bias, wanted)
        # A 16-bit running sum would drop late chunks' terms, so it is rounded once, at the end.
        self.weight_total = self.bias_total = None
        if self.of_weight is not None and chunk < len(x) and x.dtype != wide(x.dtype):
            self.weight_total = weight.new_zeros(weight.shape, dtype=wide(x.dtype))
        if self.of_weight is not None and not len(x):
            self.of_weight.zero_()
        if self.of_bias is not None:
            self.bias_total = torch.zeros_like(self.of_bias, dtype=wide(x.dtype))

    def add(self, rows: slice, grad: Tensor, work: Rows) -> None:
        if self.of_x is not None:
            torch.mm(grad, self.weight, out=self.of_x[rows])
        if self.bias_total is not None:
            self.bias_total.add_(grad.sum(0))
        if self.of_weight is None:
            return
        if self.weight_total is not None:
            work.accumulate(self.weight_total, grad.T, self.x[rows], self.of_weight)
        elif rows.start:
            self.of_weight.addmm_(grad.T, self.x[rows])
        else:
            torch.mm(grad.T, self.x[rows], out=self.of_weight)

    def finish(self) -> list[Tensor]:
        for result, total in ((self.of_weight, self.weight_total), (self.of_bias, self.bias_total)):
            if result is not None and total is not None:
                result.copy_(total)
        return [grad for grad in (self.of_x, self.of_weight, self.of_bias) if grad is not None]


def _targets(
    x: Tensor, weight: Tensor, labels: Tensor, ignore_index: int, chunk: int
) -> tuple[Tensor, Tensor]:
    """Labels that are safe to index with, and which rows count."""
    if chunk < 1:
        raise ValueError(f"chunk must be at least one row, not {chunk}.")
    if x.dim() != 2 or weight.shape[1:] != x.shape[1:] or labels.shape != x.shape[:1]:
        raise ValueError(
            "Expected x[N, H], weight[V, H] and labels[N], but got "
            f"{list(x.shape)}, {list(weight.shape)} and {list(labels.shape)}."
        )
    if labels.dtype not in (torch.int64, torch.uint8):
        raise RuntimeError(f"expected target dtype to be Long or Byte, but got {labels.dtype}")
    labels = labels.long()
    live = labels != ignore_index
    safe = labels.clamp(0, len(weight) - 1)
    bad = (safe != labels).logical_and_(live)
    if labels.device.type != "cpu":
        # As in eager: a device-side assertion, which does not make the host wait.
        compat.assert_on_device(bad.any().logical_not_(), "Target is out of bounds.")
    elif bad.any():
        raise IndexError(f"Target {int(labels[bad][0])} is out of bounds.")
    return safe, live


def _chunks(
    x: Tensor, weight: Tensor, bias: Tensor | None, chunk: int
) -> Iterator[tuple[slice, Tensor]]:
    buffer = x.new_empty(min(chunk, len(x)), len(weight))
    for start in range(0, len(x), chunk):
        rows = slice(start, start + chunk)
        logits = buffer[: len(x) - start]
        if bias is None:
            torch.mm(x[rows], weight.T, out=logits)
        else:
            torch.addmm(bias, x[rows], weight.T, out=logits)
        yield rows, logits


def _widened(logits: Tensor, write_back: bool) -> Iterator[tuple[slice, Tensor]]:
    """The chunk in fp32 or wider: itself, or copies of a quarter at a time."""
    if logits.dtype == wide(logits.dtype):
        yield slice(None), logits
        return
    step = blocks(len(logits), 4)
    buffer = logits.new_empty(step, logits.shape[1], dtype=wide(logits.dtype))
    for start in range(0, len(logits), step):
        rows = slice(start, start + step)
        block = buffer[: len(logits) - start].copy_(logits[rows])
        yield rows, block
        if write_back:
            logits[rows] = block


def _per_row(x: Tensor) -> Tensor:
    return x.new_empty(len(x), dtype=wide(x.dtype))


def _totals(losses: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
    return torch.where(live, losses, 0.0).sum(), live.sum().to(losses.dtype)
