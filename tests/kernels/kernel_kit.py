"""Runs one test on the references, in Triton's interpreter, and on a GPU."""

import contextlib
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

from autoremat.kernels import dispatch

from mock_gpu.plugin import has_real_card

ROOT = Path(__file__).parents[2]
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
# Not the marker `real_gpu`, which would start a process for each of these many small tests.
NO_GPU = pytest.mark.skipif(not has_real_card(), reason="compares values, so it needs a real card")
BACKENDS = ["interpreter"] if INTERPRETING else ["reference", pytest.param("cuda", marks=NO_GPU)]
each_float = pytest.mark.parametrize("dtype", dispatch.FLOATS, ids=str)


@contextlib.contextmanager
def backend(name):
    """Makes tensors on the backend's device, and turns a fallback into a failure."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("error", dispatch.KernelWarning)
        if name == "interpreter":
            stack.enter_context(dispatch.interpreted())
        if name == "cuda":
            stack.enter_context(torch.device("cuda"))
        yield


def python(*args, **environment):
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **environment}
    done = subprocess.run(
        [sys.executable, *args], cwd=ROOT, env=env, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
    return done.stdout
