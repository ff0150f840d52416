"""A report as JSON. docs/reports.md gives the schema."""

from __future__ import annotations

import dataclasses
import json
import re
from typing import TYPE_CHECKING, Any

from autoremat.planner import files
from autoremat.reports import memory
from autoremat.reports.record import Record

if TYPE_CHECKING:
    from autoremat.reports.report import PlanReport

_SURROGATE = re.compile(r"[\ud800-\udfff]")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stored:
    """What loading reads. The rest is for other programs, and is worked out from the graph."""

    device: str
    estimated: bool
    budget: int
    predicted_peak: int
    measured_peak: int | None
    unplanned_peak: int
    overhead: float
    lower_bound: float
    saving: float
    captures: int
    solves: int
    opaque: tuple[tuple[str, str], ...]
    notes: tuple[str, ...]
    variant: tuple[str, ...]
    model: str
    weights: int | None
    optimizer_state: int | None
    graph: Record

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if isinstance(value, int | float) and not 0 <= value < 1 << 63:
                raise ValueError(f"{field.name} cannot be {value}")


_PRIVATE = "variant", "model", "weights", "optimizer_state", "graph"
PUBLIC = tuple(field.name for field in dataclasses.fields(Stored) if field.name not in _PRIVATE)
"""The fields that a `PlanReport` has under the same names."""


def write(report: PlanReport) -> str:
    ledger, peak = report._ledger, report._ledger.peak
    problem = report._problem
    is_constrained = problem.reserves or problem.caps or problem.windows or problem.pools
    document = {
        "format": "autoremat-plan",
        "version": files.VERSION if problem.link else 2 if is_constrained else 1,
        **{name: getattr(report, name) for name in PUBLIC},
        "model": report._model,
        "variant": report._variant,
        "step_seconds": ledger.step_seconds,
        "memory": vars(memory.breakdown(report)),
        **({"offload": _offload(report)} if problem.link else {}),
        "peak": {
            "operator": report._problem.ops[peak.op].name,
            "module": ledger.module(peak.op),
            "phase": peak.phase,
            "alive": [vars(group) for group in memory.alive(report)],
        },
        "layers": [
            {
                "name": layer.name,
                "kept": layer.kept,
                "recomputed": layer.dropped,
                **({"offloaded": layer.offloaded} if problem.link else {}),
                "overhead": layer.overhead,
                "reruns": dict(layer.reruns),
            }
            for layer in report.layers
        ],
        "picks": [vars(choice) for choice in ledger.choices],
        "tensors": [vars(tensor) for tensor in ledger.tensors],
        "graph": ledger.record,
    }
    # A line for each key, so that the figures can be read at the top of the file.
    lines = (f" {json.dumps(key)}: {_dumps(value)}" for key, value in document.items())
    return "{\n" + ",\n".join(lines) + "\n}"


def _offload(report: PlanReport) -> dict[str, Any]:
    simulation = report._ledger.simulation
    return {
        "host_peak": report.host_peak,
        "stall_seconds": sum(run.stall for run in simulation.runs),
        "copies": [{**c.move._asdict(), "start": c.start, "end": c.end} for c in simulation.copies],
    }


def _dumps(value: Any) -> str:
    """Within the graph, a field that has its default value is left out."""

    def fields(instance: Any) -> dict[str, Any]:
        pairs = ((field, getattr(instance, field.name)) for field in dataclasses.fields(instance))
        return {field.name: held for field, held in pairs if held != field.default}

    text = json.dumps(value, allow_nan=False, default=fields, ensure_ascii=False)
    if text.isascii():
        return text
    # A file name that is not Unicode holds lone surrogates, which strict parsers refuse.
    return json.dumps(json.loads(_SURROGATE.sub(lambda c: rf"\\u{ord(c[0]):x}", text)))
