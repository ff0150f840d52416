"""Keeps a tensor that is the same on all ranks of a group as one shard on each.

The graph gets two operators after the tensor is made: one cuts the shard, and one gathers the
tensor that everything later reads. In the forward the gather costs nothing, as the whole tensor is
still at hand. So the solver can keep the tensor, keep the shard and gather again, or recompute.

Nothing is taken on trust. A tensor counts as replicated only if every rank computes it by the same
operators from collectives' results and from inputs whose bytes are the same.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from autoremat import compat, devices
from autoremat.compat import dtensors
from autoremat.ir import collectives, operators
from autoremat.ir.edit import Editor
from autoremat.ir.graph import JointGraph
from autoremat.ir.uses import Uses
from autoremat.passes.variants.changes import Reshard
from autoremat.passes.variants.stash import Stash
from autoremat.planner.constraints import Window
from autoremat.planner.problem import Problem
from autoremat.values.costed import Pick

_REPLICATING = (collectives.all_reduce, collectives.all_gather, collectives.broadcast)
_MOST_COPIED, _COLUMNS = 1 << 20, 1024


@dataclass(frozen=True)
class Derivation:
    """How a storage is computed. Equal digests on two ranks mean equal contents."""

    digest: str
    sources: frozenset[int]
    """The positions of the inputs that they depend on."""


@dataclass(frozen=True)
class Replicas:
    """The storages that can be kept as shards, by name."""

    group: str
    size: int
    index: int
    derivations: Mapping[str, Derivation]

    def find(self, uses: Uses) -> Iterator[Stash]:
        roots = (self._after_residual(uses, node) for node in uses.calls(collectives.all_reduce))
        for root in dict.fromkeys(filter(None, roots)):
            last = max(uses.position[node] for node in (root, *uses.writers[root]))
            later = (node for node in uses.joint.forward[last + 1 :] if node.op != "placeholder")
            following, value = next(later, None), uses.joint.values[root]
            is_whole = value.spec.is_dense and value.nbytes == value.spec.nbytes > 0
            is_returned = any(uses.root(node) is root for node in uses.returned)
            if following and is_whole and not is_returned and value.spec.numel % self.size == 0:
                pack, unpack = (functools.partial(f, root) for f in (self._cut, self._gather))
                yield Stash(root, pack, unpack, following, following, Reshard)

    def _after_residual(self, uses: Uses, node: fx.Node) -> fx.Node | None:
        """The tensor that an all-reduce's result becomes once its bias and residual are added."""
        while len(readers := uses.readers[node]) == 1 and readers[0].name in self.derivations:
            if uses.spec(readers[0]).numel != uses.spec(node).numel:
                break
            node = readers[0]
        return node if node.name in self.derivations else None

    def _cut(self, root: fx.Node, editor: Editor) -> fx.Node:
        pick = Pick("resharded", f"cut to 1/{self.size}")
        return editor.call(collectives.shard, root, self.index, self.size, self.group, pick=pick)

    def _gather(self, root: fx.Node, editor: Editor, shard: fx.Node) -> fx.Node:
        spec, pick = editor.spec(root), Pick("resharded", f"gathered from 1/{self.size}")
        layout = [*spec.shape], [*spec.stride]
        return editor.call(collectives.unshard, shard, *layout, self.group, pick=pick)


def derivations(joint: JointGraph, checksum: Callable[[int], str | None]) -> dict[str, Derivation]:
    """By name, for the forward's storages that may be the same on every rank of its one group.

    `checksum` stands for the input at a position, and is None for one that is a rank's own.
    """
    contents: dict[fx.Node, Derivation | None] = {}
    describe = functools.partial(_describe, joint)
    for position, node in enumerate(joint.inputs):
        digest = checksum(position)
        contents[node] = None if digest is None else Derivation(digest, frozenset([position]))
    for number, node in enumerate(n for n in joint.forward if n in joint.computations):
        computation = joint.computations[node]
        values = [joint.values[n] for n in node.all_input_nodes if n in joint.values]
        used = [contents.get(value.root) for value in values]
        known = [derivation for derivation in used if derivation is not None]
        is_own = computation.generator or operators.is_shared(node.target)
        derivation = None
        if node.target in _REPLICATING:
            derivation = Derivation(f"collective {number}", frozenset())
        elif len(known) == len(used) and not is_own:
            arguments = fx.node.map_aggregate((node.args, node.kwargs), describe)
            text = repr((str(node.target), arguments, [r.digest for r in known]))
            sources = frozenset[int]().union(*(r.sources for r in known))
            derivation = Derivation(_digest(text.encode()), sources)
        for index, root in enumerate((*computation.results, *computation.writes)):
            digest = f"{derivation.digest}.{index}" if derivation else ""
            contents[root] = derivation and dataclasses.replace(derivation, digest=digest)
    return {root.name: derivation for root, derivation in contents.items() if derivation}


def _describe(joint: JointGraph, argument: Any) -> Any:
    """An operator's argument without the index of its device, as each rank has its own."""
    if isinstance(argument, fx.Node) and argument in joint.values:
        return repr(joint.values[argument].spec._replace(device=torch.device("meta")))
    return argument.type if isinstance(argument, torch.device) else argument


def checksum(tensor: torch.Tensor) -> str | None:
    """Of the tensor's bytes. None if it is a shard, which no other rank has."""
    if dtensors.is_shard(tensor):
        return None
    with compat.real_tensors(), torch.no_grad():
        local = dtensors.local(tensor).detach()
        if not local.is_contiguous() and local.nbytes > _MOST_COPIED:
            return None
        data = local.resolve_conj().resolve_neg().reshape(-1).contiguous().view(torch.uint8)
        parts = [data]
        is_large = data.device != devices.HOST and len(data) > _MOST_COPIED
        if is_large and data.storage_offset() % 4 == 0:
            # The sums of rows and of columns, so that little has to leave the GPU.
            count = len(data) - len(data) % (4 * _COLUMNS)
            words = data[:count].view(torch.int32).view(-1, _COLUMNS)
            parts = [words.sum(0, dtype=torch.int32), words.sum(1, dtype=torch.int32), data[count:]]
        # Copies, since a stream takes memory that NumPy has seen for memory that it may write to.
        return "".join(_digest(part.to(devices.HOST, copy=True).numpy().data) for part in parts)


def _digest(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def with_free_first_gathers(problem: Problem) -> Problem:
    """Take the first run of each gather off the step's time, since only a rerun communicates.

    That time comes off the backward's operators, which never run twice and so sway no choice.
    """
    free = sum(op.cost for op in problem.ops if op.name == "unshard")
    backward = problem.ops[problem.boundary :]
    scale = max(1 - free / (sum(op.cost for op in backward) or 1), 0.0)
    cheaper = (dataclasses.replace(op, cost=op.cost * scale) for op in backward)
    ops = (*problem.ops[: problem.boundary], *cheaper)
    return dataclasses.replace(problem, ops=ops) if free else problem


def windows(problem: Problem) -> list[Window]:
    """In the forward the whole tensor waits for its gather, which must therefore come next."""
    cuts = [number for number, op in enumerate(problem.ops) if op.name == "shard"]
    spans = tuple(zip([0, *(cut + 1 for cut in cuts)], [*cuts, None], strict=True))
    cause = "while a tensor is being cut into shards"
    return [Window(tuple(range(problem.boundary)), spans, cause)] if cuts else []
