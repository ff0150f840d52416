"""Capture alone, without a plan."""

from autoremat import devices
from autoremat.planning import tracing
from autoremat.planning.job import History, Job
from autoremat.planning.options import Options
from autoremat.stream.request import Request
from autoremat.values.budgets import parse


class Tracing:
    """Call it as the model: it finds or makes the capture for that call, and runs nothing."""

    def __init__(self, model):
        device = devices.of(next(model.parameters()).device)
        self._job = Job(model, Options(limit=parse("min")), device, History())
        self._tracing, self.latest = tracing.Tracing(), None

    @property
    def captures(self):
        return self._job.history.captures

    def __call__(self, *args, **kwargs):
        model = self._job.model
        request = Request(model, model.forward, args, kwargs)
        self.latest = self._tracing.dry_run(request, self._job, has_recipes=False)
        return self.latest.match
