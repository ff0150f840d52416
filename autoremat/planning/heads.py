"""Decides whether a model's wide outputs are left out of its graph, to come back as recipes."""

from __future__ import annotations

from autoremat.ir.graph import Head
from autoremat.passes.capture.captures import Match
from autoremat.passes.lowering.reserves import RECIPES
from autoremat.planning.candidates import Candidates
from autoremat.planning.job import Job
from autoremat.planning.programs import joint_at


def may_defer(job: Job) -> bool:
    return not (job.options.exact or job.runs_as_written) and job.options.outputs is None


def should_defer(match: Match, job: Job) -> bool:
    """Whether the results of the capture's heads are in the way of the budget."""
    key = match.binding.sizes, job.history.seeds_of(match.capture)
    return job.history.deferrals.get(match.capture, key, lambda: _helps(match, job))


def _helps(match: Match, job: Job) -> bool:
    if job.options.plan is not None:
        return any(reserve.cause == RECIPES for reserve in job.options.plan._problem.reserves)
    capture = match.capture
    graph = joint_at(capture, job.history.seeds_of(capture), match.binding.sizes)

    def is_in_the_way(head: Head, room: int) -> bool:
        rows = graph.values[graph.outputs[head.output]].spec.numel // head.width
        return head.is_in_the_way(rows, head.inner, head.width, room, head.output in graph.tangents)

    if not any(is_in_the_way(head, 0) for head in capture.heads):
        return False
    candidates = Candidates(graph, job)
    room = candidates.room.step or 0
    is_tight = room < candidates.unplanned_peak or job.is_one_of_several or not graph.tangents
    return is_tight and any(is_in_the_way(head, room) for head in capture.heads)
