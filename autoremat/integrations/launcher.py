"""`autoremat run`: becomes a Python that runs the script, and that starts this module first.

So the exit status, signals and tracebacks are Python's own, and the processes that the script
starts are covered too. Nothing heavy is imported until the script itself calls a module.
"""

from __future__ import annotations

import atexit
import functools
import importlib.abc
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import threading
import uuid
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

from autoremat import integrations
from autoremat.values.budgets import Budget
from autoremat.values.text import format_bytes

if TYPE_CHECKING:
    from autoremat.integrations.steps import Steps

_VARIABLE = "AUTOREMAT_RUN"
_UNSEEN = (
    "no training step was seen, so the budget had no effect. A step is a call of a "
    "torch.nn.Module that needs gradients."
)


def launch(arguments: Sequence[str], settings: Mapping[str, Any]) -> NoReturn:
    """`settings` has the command's budget, total, report and park, and `optimize`'s options."""
    sign = Path(tempfile.gettempdir(), f"autoremat-{uuid.uuid4().hex}")
    paths = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        _VARIABLE: json.dumps({**settings, "sign": str(sign), "is_first": True}),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }
    command = [sys.executable, *arguments]
    if os.name == "nt":  # There exec returns to the shell at once.
        sys.exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)


def start() -> None:
    if _VARIABLE not in os.environ:
        return
    settings = json.loads(os.environ[_VARIABLE])
    os.environ[_VARIABLE] = json.dumps(settings | {"is_first": False})
    run = _Run(settings)
    hooks: dict[str, Callable[[ModuleType], None]] = {
        "torch": run.await_a_call,
        "transformers.trainer": functools.partial(run.add_callback, "TrainerCallback"),
        "lightning.pytorch": functools.partial(run.add_callback, "LightningCallback"),
        "pytorch_lightning": functools.partial(run.add_callback, "LightningCallback"),
    }
    for name in hooks.keys() & sys.modules.keys():
        hooks.pop(name)(sys.modules[name])
    sys.meta_path.insert(0, _AfterImport(hooks))
    atexit.register(run.end)


class _Run:
    """The budget's hooks in one process of the script, and what that prints at its end."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._budget = Budget(total=settings["total"]) if settings["total"] else settings["budget"]
        self._options, self._folder = settings["options"], settings["report"]
        self._parks = settings["park"]
        self._first = os.getpid() if settings["is_first"] else None
        self._sign = Path(settings["sign"])
        """A file that tells the first process of a step in one that it has started."""
        self._plain: Steps | None = None
        self._has_seen = False

    def await_a_call(self, torch: ModuleType) -> None:
        """The import of torch may be part of another, so the rest of autoremat has to wait."""
        call = torch.nn.Module.__call__

        def first_call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            weights = [*module.parameters()]
            is_trained = torch.is_grad_enabled() and any(w.requires_grad for w in weights)
            is_main = threading.current_thread() is threading.main_thread()
            if self._plain is None and (is_trained or (weights and is_main)):
                if vars(torch.nn.Module)["__call__"] is first_call:
                    torch.nn.Module.__call__ = call
                torch.compiler.disable(self._watch)()
            return call(module, *args, **kwargs)

        torch.nn.Module.__call__ = first_call
        if self._parks:
            from autoremat.compat import MOVES

            for name in MOVES:
                setattr(torch.nn.Module, name, _with_park(getattr(torch.nn.Module, name)))

    def add_callback(self, name: str, framework: ModuleType) -> None:
        initialize = framework.Trainer.__init__

        @functools.wraps(initialize)
        def __init__(trainer: Any, /, *args: Any, **kwargs: Any) -> None:
            initialize(trainer, *args, **kwargs)
            self._listen()
            callback = getattr(integrations, name)(self._budget, **self._options)
            callback.gives_way = True
            getattr(trainer, "callback_handler", trainer).callbacks.append(callback)

        framework.Trainer.__init__ = __init__

    def end(self) -> None:
        if self._plain is not None and self._plain.is_first_rank:
            self._plain.finish(self._folder)
            if report := self._plain.report():
                count, budget = self._plain.count, format_bytes(report.budget)
                peak = format_bytes(report.measured_peak or report.predicted_peak)
                _say(
                    f"{count} step{'s' * (count > 1)} with a budget of {budget}. "
                    f"Peak {peak}, of {format_bytes(report.unplanned_peak)} without autoremat."
                )
        if os.getpid() == self._first:
            if not (self._has_seen or self._sign.exists()):
                _say(_UNSEEN)
            self._sign.unlink(missing_ok=True)

    def _watch(self) -> None:
        from autoremat.integrations import steps, watching

        self._listen()
        self._plain = steps.Steps(self._budget, self._options)
        watching.other_calls_go_to(self._plain.call)

    def _listen(self) -> None:
        from autoremat.integrations import steps

        steps.on_first_step.add(self._saw_a_step)

    def _saw_a_step(self) -> None:
        self._has_seen = True
        if os.getpid() != self._first:
            self._sign.touch()


class _AfterImport(importlib.abc.MetaPathFinder):
    """Calls each hook once, with its module, when that has been imported."""

    def __init__(self, hooks: dict[str, Callable[[ModuleType], None]]) -> None:
        self._hooks = hooks

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        hook = self._hooks.pop(name, None)
        if hook is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._hooks[name] = hook  # Libraries also look for a module without importing it.
        if spec is None or spec.loader is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name and name in self._hooks:
                del self._hooks[name]
                hook(module)

        loader.exec_module = exec_module
        return spec


def _with_park(move: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(move)
    def moved(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        from autoremat.api.parking import moving_with_park

        return moving_with_park(move, module, *args, **kwargs)

    return moved


def _say(message: str) -> None:
    print(f"autoremat: {message}", file=sys.stderr)
