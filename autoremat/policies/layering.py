"""Which layers the per-layer options of a policy reach, with or without a pipeline."""

from __future__ import annotations

import itertools

from autoremat.policies.policy import Policy, items, spelled


class Layering:
    """A policy's options, applied to a model that has `count` layers."""

    def __init__(self, policy: Policy, count: int) -> None:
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
        for chunk in self._chunks.values():
            layers = chunk[:size] if method == "block" else chunk
            step = size if method == "uniform" else 1
            groups += [layers[start : start + step] for start in range(0, len(layers), step)]
        runs = (itertools.groupby(group, self.skipped.__contains__) for group in groups)
        return [list(run) for is_skipped, run in itertools.chain(*runs) if not is_skipped]

    def refined(self, count: int) -> list[int]:
        """The layers in which an operator with this count is kept."""
        layers, layout = [*itertools.chain(*self._chunks.values())], self._policy.pipeline
        if count == -1:
            return layers
        if layout is None or layout.pp * layout.vpp == 1:
            return layers[:count]
        first = (layout.vpp - count) * layout.pp
        return [layer for c, chunk in self._chunks.items() if c >= first for layer in chunk]


def _chunks(policy: Policy, count: int) -> tuple[dict[int, range], int, int]:
    """The model's layers by chunk, the number of its first, and how many the pipeline has."""
    layout, own = policy.pipeline, policy.pipeline_chunk
    if layout is None:
        return {0: range(count)}, 0, count
    inner = layout.blocks or range(1, layout.layers - 1)
    # A layout may number an embedding and a head among its layers.
    for blocks in (inner,) if layout.method == "layer" else (range(layout.layers), inner):
        edges = [min(max(edge - blocks.start, 0), len(blocks)) for edge in layout.boundaries]
        spans = list(enumerate(itertools.pairwise(edges)))
        spans = spans if own is None else [spans[own]]
        first, stop = spans[0][1][0], spans[-1][1][1]
        if stop - first == count:
            return {c: range(a - first, b - first) for c, (a, b) in spans}, first, len(blocks)
    what = f"pipeline={layout!r}" if own is None else f"chunk {own} of pipeline={layout!r}"
    fix = "If the model is one stage, say which with pipeline_chunk=." if own is None else ""
    raise ValueError(f"The model has {count} layers, which does not match {what}. {fix}".strip())
