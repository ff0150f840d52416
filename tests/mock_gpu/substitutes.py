"""Replaces the parts of autoremat that need real times or real values.

Each module is patched as it is imported, so a process that never uses autoremat pays nothing.
"""

import atexit
import importlib.machinery
import os
import shutil
import sys
import tempfile

_LAUNCH_SECONDS = 4e-6


def install():
    sys.meta_path.insert(0, _Patcher())
    if "AUTOREMAT_CACHE_DIR" not in os.environ:  # Keep the mock out of the user's cache.
        folder = os.environ["AUTOREMAT_CACHE_DIR"] = tempfile.mkdtemp(prefix="mock-gpu-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)


def data_sheet_seconds(call, place):
    """The project's estimate of what `call` takes on an H100."""
    from autoremat.devices.absent import Absent
    from autoremat.values import hardware

    card = hardware.find("H100")
    probe = Absent(place, card).probe()
    try:
        return probe(call).seconds
    except Exception:  # Whatever a meta kernel raises: the real call has just succeeded.
        pass
    traffic = 2 * sum(operand.spec.nbytes for operand in call.operands)
    return _LAUNCH_SECONDS + traffic / card.bandwidth


def _take_times_from_the_data_sheet(module):
    from mock_gpu import kit

    known = {}

    def seconds(self, call, run):
        launches = kit.count("launches", run)  # The caller may be reading its peak.
        if call is None:  # Compiled code, which has no operator to estimate.
            return _LAUNCH_SECONDS * max(launches, 1)
        if call.signature not in known:
            known[call.signature] = data_sheet_seconds(call, self.place)
        return known[call.signature]

    module.Cuda.seconds = seconds


def _take_the_link_from_the_data_sheet(module):
    from autoremat.values import hardware

    measure = module.Pinned._measured_speed
    module.Pinned._measured_speed = lambda self: measure(self) and hardware.find("H100").link


def _trust_the_triton_kernels(module):
    compare = module.mismatch

    def mismatch(kernel, reference, device, dtype):
        return None if device.type == "cuda" else compare(kernel, reference, device, dtype)

    module.mismatch = mismatch


_PATCHES = {
    "autoremat.devices.cuda": _take_times_from_the_data_sheet,
    "autoremat.devices.pinned": _take_the_link_from_the_data_sheet,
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
