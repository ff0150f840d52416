"""Starts the launcher in each Python process under `autoremat run`, spawned ranks too."""

import importlib.machinery
import importlib.util
import os
import sys


def _start() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
    try:
        if hidden is not None and hidden.loader is not None:
            sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(hidden)
            hidden.loader.exec_module(module)
    finally:
        # A script may start another Python, which need not have this autoremat or any.
        found = importlib.util.find_spec("autoremat")
        if found is not None and found.origin is not None:
            importlib.import_module("autoremat.integrations.launcher").start()


if __name__ == "sitecustomize":
    _start()
