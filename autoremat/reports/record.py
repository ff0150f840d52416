"""All that a report knows of its step. A plan file holds it, so a loaded plan lacks nothing."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, FiniteFloat

from autoremat.planner.problem import Problem, Schedule
from autoremat.reports import blockwise
from autoremat.values.costed import CostedGraph, Label, Pick

_IN_RANGE = Field(ge=0, lt=1 << 63)
"""Checked when a file is read."""


@dataclass(frozen=True)
class Point:
    """A peak in bytes, and the time that it adds as a share of the unplanned step's."""

    peak: Annotated[int, _IN_RANGE]
    overhead: FiniteFloat


@dataclass(frozen=True)
class Curve:
    """Memory over a step: for each run of an operator, its time and the most that is held."""

    seconds: tuple[Annotated[FiniteFloat, _IN_RANGE], ...]
    held: tuple[Annotated[int, _IN_RANGE], ...]
    boundary: int
    """The run that starts the backward pass."""

    def __post_init__(self) -> None:
        if not 0 <= self.boundary < len(self.seconds) == len(self.held):
            raise ValueError("a curve needs a time for each size, and a boundary among them")


@dataclass(frozen=True)
class Record:
    """The labelled graph and its schedule: the `graph` of a plan file."""

    problem: Problem
    schedule: Schedule
    places: tuple[tuple[str, str], ...]
    """Each distinct module and source line."""
    op_places: tuple[int, ...]
    labels: tuple[Label | None, ...]
    """By storage number."""
    picks: dict[int, Pick]
    outputs: tuple[int, ...]
    gradients: tuple[int, ...]
    unplanned: Curve
    checkpointing: Point | None
    """With every block checkpointed, if the model has blocks."""

    def __post_init__(self) -> None:
        ops, storages = range(len(self.problem.ops)), range(len(self.problem.storages))
        if len(self.op_places) != len(ops) or len(self.labels) != len(storages):
            raise ValueError("there must be a place for each operator and a label for each storage")
        ranges = {"op_places": range(len(self.places)), "picks": ops}
        for field, valid in (ranges | {"outputs": storages, "gradients": storages}).items():
            if not all(number in valid for number in getattr(self, field)):
                raise ValueError(f"{field} holds a number that is out of range")

    @classmethod
    def of(cls, graph: CostedGraph, schedule: Schedule) -> Record:
        traced = graph.traced or graph
        rival, step = blockwise.simulated(traced), traced.eager.step_cost or 1.0
        places: dict[tuple[str, str], int] = {}
        numbers = [places.setdefault((o.module, o.source), len(places)) for o in graph.origins]
        return cls(
            problem=graph.problem,
            schedule=schedule,
            places=tuple(places),
            op_places=tuple(numbers),
            labels=graph.tensors,
            picks=dict(graph.picks),
            outputs=tuple(sorted(graph.outputs)),
            gradients=tuple(sorted(graph.gradients)),
            unplanned=Curve(
                tuple(op.cost for op in traced.eager.ops),
                tuple(run.during for run in traced.unplanned.runs),
                traced.eager.boundary,
            ),
            checkpointing=Point(rival.peak, rival.added_cost / step) if rival else None,
        )
