"""Decides whether a model's wide outputs are left out of its graph, to come back as recipes."""

from __future__ import annotations

from typing import Any

from autoremat.ir.graph import Head
from autoremat.passes.capture.captures import Captures, Match
from autoremat.passes.lowering.lower import RECIPES
from autoremat.planning.job import Job
from autoremat.planning.menu import Menu
from autoremat.planning.programs import joint_at
from autoremat.planning.tracing import captured


def without_wide_outputs(
    match: Match, captures: Captures, args: tuple[Any, ...], kwargs: dict[str, Any], job: Job
) -> Match:
    """`match`, or else a new capture of the call. Later calls then go the same way."""
    options, capture, sizes = job.options, match.capture, match.binding.sizes
    is_allowed = not (options.exact or job.runs_as_written) and options.outputs is None
    if captures.defers or not is_allowed or not capture.heads:
        return match
    if not job.history.deferrals.get(capture, sizes, lambda: _helps(match, job)):
        return match
    captures.defer()
    return captured(captures, args, kwargs, options, job.history, job.device)


def _helps(match: Match, job: Job) -> bool:
    if job.options.plan is not None:
        return any(reserve.cause == RECIPES for reserve in job.options.plan._problem.reserves)
    capture = match.capture
    graph = joint_at(capture, capture.seeds, match.binding.sizes)

    def is_in_the_way(head: Head, room: int) -> bool:
        rows = graph.values[graph.outputs[head.output]].spec.numel // head.width
        return head.is_in_the_way(rows, head.inner, head.width, room, head.output in graph.tangents)

    if not any(is_in_the_way(head, 0) for head in capture.heads):
        return False
    menu = Menu(graph, job)
    room = menu.room.step or 0
    return room < menu.unplanned_peak and any(is_in_the_way(head, room) for head in capture.heads)
