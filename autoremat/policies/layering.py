"""Which layers the per-layer options of a policy reach, with or without a pipeline."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from autoremat.policies.policy import Policy, items, spelled


@dataclass(frozen=True)
class _Chunk:
    layers: range
    """Positions among the layers that the model has."""
    turn: int
    """Its place among the chunks of its rank."""


class Layering:
    def __init__(self, policy: Policy, count: int) -> None:
        """The model has `count` layers."""
        self._policy = policy
        self._chunks, first, total = _chunks(policy, count)
        skipped = items(policy.no_recompute_layers)
        if skipped and skipped[-1] >= total:
            raise ValueError(
                f"{spelled('no_recompute_layers', skipped)} names layer {skipped[-1]}, but the "
                f"model's layers are 0 to {total - 1}."
            )
        self.skipped = [layer for layer in range(count) if first + layer in skipped]
        """The layers in `no_recompute_layers`."""

    def regions(self) -> list[list[int]]:
        """The layers of each region."""
        method, size = self._policy.recompute_method, self._policy.recompute_num_layers or 1
        groups: list[range] = []
        for chunk in self._chunks:
            layers = chunk.layers[:size] if method == "block" else chunk.layers
            step = size if method == "uniform" else 1
            groups += [layers[start : start + step] for start in range(0, len(layers), step)]
        runs = (itertools.groupby(group, self.skipped.__contains__) for group in groups)
        return [list(run) for is_skipped, run in itertools.chain(*runs) if not is_skipped]

    def refined(self, count: int) -> list[int]:
        """The layers in which an operator with this count is kept."""
        layers = [layer for chunk in self._chunks for layer in chunk.layers]
        layout = self._policy.pipeline
        if count == -1:
            return layers
        if layout is None or layout.pp * layout.vpp == 1:
            return layers[:count]
        late = (chunk for chunk in self._chunks if chunk.turn >= layout.vpp - count)
        return [layer for chunk in late for layer in chunk.layers]


def _chunks(policy: Policy, count: int) -> tuple[list[_Chunk], int, int]:
    """The model's chunks, the number of its first layer, and how many the whole pipeline has."""
    layout, own = policy.pipeline, policy.pipeline_chunk
    if layout is None:
        return [_Chunk(range(count), 0)], 0, count
    inner = layout.blocks or range(1, layout.layers - 1)
    # A layout may number an embedding and a head among its layers.
    for blocks in (inner,) if layout.method == "layer" else (range(layout.layers), inner):
        edges = [min(max(edge - blocks.start, 0), len(blocks)) for edge in layout.boundaries]
        spans = list(enumerate(itertools.pairwise(edges)))
        spans = spans if own is None else [spans[own]]
        first, stop = spans[0][1][0], spans[-1][1][1]
        if stop - first == count:
            chunks = [_Chunk(range(a - first, b - first), c // layout.pp) for c, (a, b) in spans]
            return chunks, first, len(blocks)
    what = f"pipeline={layout!r}" if own is None else f"chunk {own} of pipeline={layout!r}"
    fix = "If the model is one stage, say which with pipeline_chunk=." if own is None else ""
    raise ValueError(f"The model has {count} layers, which does not match {what}. {fix}".strip())
