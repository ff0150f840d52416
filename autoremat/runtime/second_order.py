"""A backward pass that no program can run, such as one with `create_graph=True`.

A program's backward is no graph that autograd could differentiate. So the piece's calls are made
once more, on the tape, and every later backward pass goes through that graph. It takes each pass
in one go, and so adds gradients up in the order of plain PyTorch.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from autoremat import compat
from autoremat.compat import live
from autoremat.devices import HOST, randomness
from autoremat.passes.capture.exits import modified_error
from autoremat.passes.capture.piece import Piece, Ref, replay
from autoremat.passes.emit.rewrite import Program
from autoremat.stream.request import new_branch
from autoremat.values.errors import CaptureError

Gradient = torch.Tensor | None
OnTape = Callable[[Callable[[], Any], CaptureError], Any]
"""Runs a function on the tape, for the given reason."""

_SECOND_ORDER = (
    "This step has run as a captured graph, which cannot be differentiated twice because {}. Run "
    "the step again: from now on steps run on the tape, which can."
)
_OVERWRITTEN = (
    "This step {}, so its forward has to run again, but it has overwritten a large buffer that it "
    "had read. Run the step again: from now on steps run on the tape, which needs no second run."
)
_LARGEST_COPY = 1 << 20
_MOVE_STATISTICS = "batch_norm", "instance_norm"


def second_order_error(reason: str) -> RuntimeError:
    return RuntimeError(_SECOND_ORDER.format(reason))


class Replay:
    """What it takes to run a piece again. Make it just before the piece runs."""

    def __init__(
        self, piece: Piece, outputs: Sequence[Ref], program: Program, on_tape: OnTape
    ) -> None:
        self.piece, self._refs, self._on_tape = piece, outputs, on_tape
        self._inputs = list(piece.inputs)
        self._draws = [(g, randomness.save(g)) for g in set(program.generators.values())]
        named = enumerate(zip(program.inputs, piece.inputs, strict=False))
        written = {-1 - at: tensor for at, (name, tensor) in named if name in program.written}
        read = _read(piece) if written else set()
        self._written = [
            (t, _earlier(t, piece) if ref in read else t) for ref, t in written.items()
        ]
        """Each with its earlier values: itself where they do not matter, and None if lost."""
        self.versions: Sequence[int] = ()
        """Of the inputs, when the piece ran."""
        self._outputs: list[Gradient] = []
        self._waiting: list[tuple[torch.Tensor, torch.Tensor]] = []
        """The gradients that have come for the results of earlier passes."""

    @property
    def has_run(self) -> bool:
        return bool(self._outputs)

    def run(
        self, differentiable: Sequence[bool], why: CaptureError, is_on_tape: bool = False
    ) -> list[torch.Tensor]:
        piece, written = self.piece, {id(tensor) for tensor, _ in self._written}
        for tensor, version in zip(piece.inputs, self.versions, strict=True):
            if id(tensor) not in written and compat.version(tensor) != version:
                raise modified_error(tensor, version)
        if any(earlier is None for _, earlier in self._written):
            raise RuntimeError(_OVERWRITTEN.format(why.reason))
        values = {r: new_branch(t) if t.grad_fn else t for r, t in piece.input_values().items()}
        self._inputs = [*values.values()]
        wanted = [ref for ref, is_so in zip(self._refs, differentiable, strict=True) if is_so]

        def forward() -> list[torch.Tensor]:
            with self._rewound():
                return [*replay(piece.calls, values, piece.extras, wanted).values()]

        again = iter(made := forward() if is_on_tape else self._on_tape(forward, why))
        self._outputs = [next(again) if is_so else None for is_so in differentiable]
        return made

    def differentiate(
        self, seeds: Sequence[Gradient], anchor: Callable[[], torch.Tensor]
    ) -> list[Gradient]:
        """The gradient of each input. `anchor` gives an output of the node that is asking."""
        given = zip(self._outputs, seeds, strict=True)
        pairs = [(root, seed) for root, seed in given if root is not None and seed is not None]
        pairs += self._waiting
        self._waiting.clear()
        outer, nests = [seed for _, seed in pairs], torch.is_grad_enabled()
        inner = [s.detach().requires_grad_(s.requires_grad) for s in outer] if nests else outer
        wanted = [t for t in self._inputs if t.requires_grad and live.is_wanted(t)]
        if not pairs or not wanted:
            return [None] * len(self._inputs)
        with compat.without_tensor_hooks(wanted):  # They run when the outer pass goes on.
            found = torch.autograd.grad(
                [root for root, _ in pairs],
                wanted,
                inner,
                retain_graph=compat.backward_retains_graph(),
                create_graph=nests,
                allow_unused=True,
            )
        results = {id(t): gradient for t, gradient in zip(wanted, found, strict=True)}
        nested = {key: g for key, g in results.items() if g is not None and g.requires_grad}
        if nested:
            handed = _Handed.apply((self._waiting, [*nested.values()], inner), anchor(), *outer)
            results |= dict(zip(nested, handed, strict=True))
        return [results.get(id(tensor)) for tensor in self._inputs]

    @contextlib.contextmanager
    def _rewound(self) -> Iterator[None]:
        """Meanwhile the generators and the overwritten inputs are as they were before the piece."""
        with contextlib.ExitStack() as stack:
            for generator, state in self._draws:
                stack.enter_context(randomness.kept(generator))
                generator.set_state(state.get_state())
            for tensor, earlier in self._written:
                data = compat.unversioned(tensor)
                stack.callback(data.copy_, data.clone())
                data.copy_(earlier)  # type: ignore[arg-type]
            stack.callback(torch.clear_autocast_cache)
            yield


def _read(piece: Piece) -> set[Ref]:
    """The owners of the memory that its results may depend on. A norm's statistics are not."""
    owners, found = piece.storages(), set()
    for call in piece.calls:
        signature = call.signature
        is_norm = getattr(signature.func, "__name__", "") in _MOVE_STATISTICS
        for n, ref in enumerate(call.operands):
            if n not in signature.writes or (signature.fresh and not is_norm):
                found.add(owners.get(ref, ref))
    return found


def _earlier(tensor: torch.Tensor, piece: Piece) -> torch.Tensor | None:
    """A copy. A small one is kept outside the allocator that the budget is for."""
    tensor, kinds = tensor.detach(), piece.input_kinds
    if 0 < tensor.nbytes <= _LARGEST_COPY and live.is_dense(tensor) and not compat.in_cuda_graph():
        if tensor.device != HOST:
            return tensor.to(HOST, non_blocking=True)
        copy = torch.frombuffer(bytearray(tensor.nbytes), dtype=tensor.dtype)
        return copy.view(tensor.shape).copy_(tensor)
    # Only a leaf among the arguments makes a second order likely enough to pay for a large one.
    is_likely = any(k.is_leaf and k.requires_grad and not k.is_weight for k in kinds)
    return tensor.clone() if is_likely or not tensor.nbytes else None


class _Handed(torch.autograd.Function):
    """Keeps the gradients of its results for the program's node, which comes later in a pass."""

    @staticmethod
    def forward(ctx: Any, inner: Any, *_: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.waiting, ctx.results, ctx.seeds = inner
        ctx.set_materialize_grads(False)
        return tuple(result.detach() for result in ctx.results)

    @staticmethod
    def backward(ctx: Any, *gradients: Gradient) -> tuple[Gradient, ...]:
        pairs = [(r, g) for r, g in zip(ctx.results, gradients, strict=True) if g is not None]
        ctx.waiting += pairs
        seeds = [seed for seed in ctx.seeds if seed.requires_grad] if pairs else []
        if seeds and torch.is_grad_enabled():
            raise second_order_error("a third derivative passes through its loss")
        roots, given = zip(*pairs, strict=True) if seeds else ((), ())
        found = torch.autograd.grad(roots, seeds, given, True, allow_unused=True) if seeds else ()
        by_seed = dict(zip(map(id, seeds), found, strict=True))
        return None, None, *(by_seed.get(id(seed)) for seed in ctx.seeds)
