"""A report as JSON. docs/reports.md gives the schema."""

from __future__ import annotations

import dataclasses
import json
import re
from typing import TYPE_CHECKING, Any

from autoremat.planner import files
from autoremat.reports import summary

if TYPE_CHECKING:
    from autoremat.reports.report import PlanReport

FIGURES = (
    *("device", "estimated", "budget", "predicted_peak", "measured_peak", "unplanned_peak"),
    *("overhead", "lower_bound", "saving", "captures", "solves", "opaque", "notes"),
)
"""The keys that are a `PlanReport`'s fields of the same names."""
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def write(report: PlanReport) -> str:
    accounts, problem = report._ledger, report._problem
    is_constrained = problem.reserves or problem.caps or problem.windows or problem.pools
    copies = accounts.simulation.copies
    offload = {
        "host_peak": report.host_peak,
        "stall_seconds": accounts.stall_seconds,
        "copies": [{**c.move._asdict(), "start": c.start, "end": c.end} for c in copies],
    }
    document = {
        "format": "autoremat-plan",
        "version": files.version_for(problem) if problem.link or is_constrained else 1,
        **{name: getattr(report, name) for name in FIGURES},
        "model": report._model,
        "variant": report._variant,
        "step_seconds": accounts.step_seconds,
        "memory": summary.memory(report),
        **({"offload": offload} if problem.link else {}),
        **({"parked": summary.parked(report)} if accounts.weights else {}),
        "peak": {**summary.peak(report), "alive": accounts.groups(accounts.alive)},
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
        "picks": [
            {
                "op": op,
                **vars(pick),
                "module": accounts.module(op),
                "phase": accounts.phase(op),
                "bytes": accounts.picked_bytes(op),
                "runs": 1 + accounts.reruns[op],
            }
            for op, pick in sorted(accounts.record.picks.items())
        ],
        "tensors": accounts.tensors,
        "graph": accounts.record,
    }
    # A line for each key, so that the figures can be read at the top of the file.
    lines = (f" {json.dumps(key)}: {_dumps(value)}" for key, value in document.items())
    return "{\n" + ",\n".join(lines) + "\n}"


def _dumps(value: Any) -> str:
    """A dataclass's field that has its default value is left out."""

    def fields(instance: Any) -> dict[str, Any]:
        pairs = ((field, getattr(instance, field.name)) for field in dataclasses.fields(instance))
        return {field.name: held for field, held in pairs if held != field.default}

    text = json.dumps(value, allow_nan=False, default=fields, ensure_ascii=False)
    if text.isascii():
        return text
    # A file name that is not Unicode holds lone surrogates, which strict parsers refuse.
    return json.dumps(json.loads(_SURROGATE.sub(lambda c: rf"\\u{ord(c[0]):x}", text)))
