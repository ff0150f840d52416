"""The callback for Lightning, under either of the names that it is installed as."""

from __future__ import annotations

import importlib
import importlib.util
from typing import Any

from torch import nn

from autoremat.integrations.callback import Callback


def _base() -> Any:
    """Each of the two packages refuses a callback that is not of its own class."""
    names = ("lightning.pytorch", "pytorch_lightning")
    found = [name for name in names if importlib.util.find_spec(name.partition(".")[0])]
    bases = tuple(importlib.import_module(name).Callback for name in found or ["lightning"])
    return type("Callback", bases, {})


class LightningCallback(Callback, _base()):  # type: ignore[misc]
    """Keeps each training step within `budget`. The options are those of `autoremat.optimize`."""

    def on_train_start(self, trainer: Any, module: Any) -> None:
        steps = self._start(trainer.callbacks, module, trainer.optimizers)
        if steps is not None:
            steps.is_whole = _has_several_parts(module)
            wrapper = steps.loss if module.automatic_optimization else steps.loop
            self._wrap(trainer.strategy, "training_step", wrapper)
            self._wrap(trainer.strategy, "backward", steps.loop)
            self._wrap(trainer.strategy, "validation_step", steps.loss)

    def on_sanity_check_start(self, trainer: Any, module: Any) -> None:
        self.on_train_start(trainer, module)

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any, **__: Any) -> None:
        if self._steps is not None and not trainer.barebones:
            module.log_dict(self._steps.metrics(), batch_size=1)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        folder = trainer.log_dir  # Every rank has to ask, as it is broadcast.
        if steps := self._stop():
            steps.finish(folder if trainer.is_global_zero and "://" not in str(folder) else None)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._stop()


def _has_several_parts(module: nn.Module) -> bool:
    """A guess, which the first step corrects."""
    parts = [weights for child in module.children() if (weights := [*child.parameters()])]
    has_frozen_part = not all(any(weight.requires_grad for weight in part) for part in parts)
    definer = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    return len(parts) > 1 and (has_frozen_part or definer.__name__ == "LightningModule")
