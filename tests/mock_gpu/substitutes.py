"""Replaces the parts of autoremat that need real times or real values.

Each module is patched as it is imported, so a process that never uses autoremat pays nothing.
"""

import atexit
import dataclasses
import importlib.machinery
import os
import shutil
import sys
import tempfile


def install():
    sys.meta_path.insert(0, _Patcher())
    if "AUTOREMAT_CACHE_DIR" not in os.environ:  # Keep the mock out of the user's cache.
        folder = os.environ["AUTOREMAT_CACHE_DIR"] = tempfile.mkdtemp(prefix="mock-gpu-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)


def data_sheet_seconds(call):
    """The project's estimate of what `call` takes on an H100."""
    import torch

    from autoremat.devices.estimate import estimate
    from autoremat.passes.variants.fuse.costs import estimated
    from autoremat.values import hardware

    card, device = hardware.find("H100"), torch.device("cuda")
    if call.shapes is None:  # Or the estimate would allocate operands on the device.
        try:
            return estimated(lambda call: estimate(call, card, device), card)(call).seconds
        except Exception:  # Whatever a meta kernel raises: the real call has just succeeded.
            pass
    return 4e-6 + 2 * sum(operand.spec.nbytes for operand in call.operands) / card.bandwidth


def _take_times_from_the_data_sheet(module):
    measure = module.measure

    def timed(call, device, *args, **kwargs):
        outcome = measure(call, device, *args, **kwargs)
        if device.type != "cuda":
            return outcome
        return dataclasses.replace(outcome, seconds=data_sheet_seconds(call))

    module.measure = timed


def _trust_the_triton_kernels(module):
    compare = module.mismatch

    def mismatch(kernel, reference, device, dtype):
        return None if device.type == "cuda" else compare(kernel, reference, device, dtype)

    module.mismatch = mismatch


_PATCHES = {
    "autoremat.devices.measure": _take_times_from_the_data_sheet,
    "autoremat.kernels.selfcheck": _trust_the_triton_kernels,
}


class _Patcher:
    def find_spec(self, name, path, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in _PATCHES else None
        if spec is not None:
            spec.loader = _PatchingLoader(name, spec.origin)
        return spec


class _PatchingLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        _PATCHES[self.name](module)
