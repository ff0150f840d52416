"""Does the slow imports once, and then forks a process for each test.

Reads one JSON request a line, and answers each with the child's exit status. It never touches
CUDA itself, so every child begins with an empty allocator and reads its own settings.
"""

import faulthandler
import gc
import importlib
import json
import os
import sys
import traceback
from pathlib import Path

import pytest
import torch

import autoremat

_PRELOADED = ("torch._dynamo", "transformers.models.llama.modeling_llama")
_HUNG_SECONDS = 600
"""A loop that waits for a value, as rejection sampling does, may never end on the mock."""


class Recorder:
    """Writes down how each phase of the test went."""

    def __init__(self, path):
        self.path = path

    def pytest_runtest_logreport(self, report):
        outcome, text = report.outcome, report.longreprtext
        if report.skipped and hasattr(report, "wasxfail"):
            outcome, text = "xfailed", report.wasxfail
        elif report.skipped:
            text = report.longrepr[2].removeprefix("Skipped: ")
        with self.path.open("a") as file:
            print(json.dumps([outcome, text]), file=file)


def run_test(arguments, settings, folder):
    folder = Path(folder)
    log = os.open(folder / "output", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    faulthandler.enable()
    faulthandler.dump_traceback_later(_HUNG_SECONDS, exit=True)
    os.environ.update(settings)
    for name in settings.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}:
        torch._C._accelerator_setAllocatorSettings(settings[name])  # torch has read it already.
    quiet = ["-qq", "-s", "--tb=short", "-rN", "-p", "no:cacheprovider", "-p", "no:faulthandler"]
    arguments = [*quiet, f"--basetemp={folder / 'tmp'}", *arguments]
    return pytest.main(arguments, plugins=[Recorder(folder / "phases")])


def serve():
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Whatever an import prints is not an answer.
    for name in _PRELOADED:
        importlib.import_module(name)
    autoremat.optimize  # noqa: B018  (The package imports its modules on first use.)
    gc.freeze()
    for line in sys.stdin:
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=answers)
            continue
        status = 1
        try:
            status = run_test(**json.loads(line))
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            os._exit(status)


if __name__ == "__main__":
    serve()
