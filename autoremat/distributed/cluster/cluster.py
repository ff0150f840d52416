"""`plan(mesh=)`: each rank's plan for a cluster, made in one process."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping

from torch import nn

from autoremat.compat import dtensors, fsdp
from autoremat.distributed.cluster import offline
from autoremat.distributed.cluster.rank_model import Degrees, RankModel
from autoremat.distributed.pipelines.pipeline import Pipeline, Stage, parameter_positions
from autoremat.distributed.pipelines.schedules import rank_schedule
from autoremat.distributed.pipelines.step_memory import actions_of_1f1b
from autoremat.distributed.ranks.setting import RankSetting
from autoremat.passes.lowering.lower import lower
from autoremat.planning.options import Inputs, Options, check_model
from autoremat.reports import PlanReport
from autoremat.values.budgets import BudgetError
from autoremat.values.layout import check_count
from autoremat.values.text import format_bytes

_NAMES = {"dp": "dp", "fsdp": "dp", "dp_shard": "dp", "tp": "tp", "pp": "pp"}


def plan(
    model: nn.Module, options: Options, inputs: Inputs, mesh: object, stage: int | None
) -> PlanReport:
    degrees = _checked(model, mesh)
    if stage is not None and (type(stage) is not int or not 0 <= stage < degrees.pp):
        raise ValueError(f"stage must be from 0 to {degrees.pp - 1}, not {stage!r}.")
    reports, errors = {}, []
    for index in range(degrees.pp) if stage is None else [stage]:
        try:
            reports[index] = _stage(model, options, inputs, degrees, index)
        except BudgetError as error:
            errors.append(BudgetError(f"On stage {index}: {error}", error.minimum))
    if errors:
        raise max(errors, key=lambda error: error.minimum)
    shown = max(reports, key=lambda index: (reports[index].overhead, reports[index].predicted_peak))
    notes = [
        f"This is a rank of stage {shown}, with dp={degrees.dp} (sharded), tp={degrees.tp} and "
        f"pp={degrees.pp} (1F1B). The model was split on paper, and communication is estimated."
    ]
    notes += [
        f"stage {index}: peak {format_bytes(report.predicted_peak)} of "
        f"{format_bytes(report.unplanned_peak)} unplanned, added time {report.overhead:.1%}"
        for index, report in reports.items()
        if len(reports) > 1
    ]
    report = reports[shown]
    return dataclasses.replace(report, estimated=True, notes=(*report.notes, *notes))


def rank(
    model: nn.Module, options: Options, inputs: Inputs, mesh: object
) -> tuple[nn.Module, Callable[[Inputs], offline.Example]]:
    """A rank's part of the model, and what captures a call of it. There can be no pipeline."""
    degrees = _checked(model, mesh)
    if degrees.pp > 1:
        raise ValueError(
            "The largest size cannot be searched for in a pipeline, whose stages share out their "
            "memory by the budget. Leave pp out, or plan each size."
        )
    part = RankModel(model, options, inputs, degrees, 0)
    return part.model, part.example


def _checked(model: nn.Module, mesh: object) -> Degrees:
    check_model(model)
    if not isinstance(mesh, Mapping):
        raise TypeError(
            'mesh= names the size of each dimension, as in {"dp": 8, "tp": 8, "pp": 4}, and '
            f"stage= needs it too. Got {mesh!r}."
        )
    sizes = {}
    for name, size in mesh.items():
        if name not in _NAMES or _NAMES[name] in sizes:
            raise ValueError(
                f"mesh= has the dimension {name!r}. It takes one each of dp (sharded data "
                "parallelism), tp and pp. Replicas do not change a rank's plan, so leave them out."
            )
        check_count(name, size)
        sizes[_NAMES[name]] = size
    if fsdp.states_in(model) or any(map(dtensors.is_distributed, model.parameters())):
        raise ValueError("mesh= splits a whole model, but this one is sharded. Leave mesh= out.")
    return Degrees(**sizes)


def _stage(
    model: nn.Module, options: Options, inputs: Inputs, degrees: Degrees, index: int
) -> PlanReport:
    part = RankModel(model, options, inputs, degrees, index)
    example = part.example(inputs)
    capture, setting = example.match.capture, example.job.setting
    assert isinstance(setting, RankSetting)
    if degrees.pp == 1:
        return offline.reported(example.plan())
    # Enough micro-batches for every stage to reach its steady state.
    actions = actions_of_1f1b(index, degrees.pp, degrees.pp + 3)
    schedule = rank_schedule(actions, degrees.pp, False, holds_sends=False)
    pipeline = Pipeline(schedule, {index: part.model})
    stage = Stage(pipeline, index, parameter_positions(example.match.binding.tensors))
    chunk = setting.chunk(lower(capture.joint(capture.seeds), example.job.device), stage)
    pipeline.register(index, part, options.limit, chunk)
    shared = None if example.job.runs_as_written else stage
    report = offline.reported(example.plan(setting=dataclasses.replace(setting, stage=shared)))
    pipeline.plans[index] = lambda: report
    return pipeline.reported(report, is_compiled=False)
