"""Capture alone, without a plan."""

from autoremat import devices
from autoremat.passes.capture.captures import Captures


class Tracing:
    """Call it as the model: it finds or makes the capture for that call, and runs nothing."""

    def __init__(self, model):
        self.region, self.captures = Captures(model, model.forward), 0
        self._place = next(model.parameters()).device
        self._probe = devices.of(self._place).probe()

    def __call__(self, *args, **kwargs):
        match = self.region.find(args, kwargs)
        if match is None:
            match = self.region.capture(args, kwargs, self._probe, self._place)
            self.captures += 1
        return match
