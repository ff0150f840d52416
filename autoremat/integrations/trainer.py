"""The callback for transformers' Trainer, and so for TRL and the tools built on them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import transformers
from torch import nn

from autoremat.integrations.callback import Callback
from autoremat.integrations.steps import Steps


class TrainerCallback(Callback, transformers.TrainerCallback):
    """Keeps each training step within `budget`. The options are those of `autoremat.optimize`."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer = _running_trainer()
        own = {trainer.model_wrapped, *trainer.model.modules()}
        others = [v for v in vars(trainer).values() if isinstance(v, nn.Module) and v not in own]
        others = [other for other in others if next(other.parameters(), None) is not None]
        callbacks = trainer.callback_handler.callbacks
        steps = self._start(callbacks, trainer.model, [trainer.optimizer], others)
        if steps is not None:
            # With adapters, TRL's reference is the model itself, and the attribute is None.
            steps.is_whole = bool(others) or hasattr(trainer, "ref_model")
            self._wrap(trainer, "training_step", steps.loop)  # Not all trainers use the next.
            self._wrap(trainer, "prediction_step", steps.loop)
            self._wrap(trainer, "compute_loss", steps.loss)
            self._wrap(trainer, "log", functools.partial(_log, steps))

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if steps := self._stop():
            steps.finish(args.output_dir if args.should_save else None)


def _log(steps: Steps, log: Callable[..., Any], /, logs: Any, *args: Any, **kwargs: Any) -> Any:
    """Not `on_log`, which the history and the reporting callbacks have already been through."""
    if "loss" in logs:
        logs.update(steps.metrics())
    return log(logs, *args, **kwargs)


def _running_trainer() -> Any:
    """A callback is told of everything but its Trainer."""
    frame = inspect.currentframe()
    while frame is not None:
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and isinstance(found := frame.f_locals.get("self"), transformers.Trainer):
            return found
        frame = frame.f_back
    raise RuntimeError(
        "TrainerCallback works only in a transformers.Trainer. In a loop of your own, call "
        "autoremat.optimize."
    )
