"""The Triton kernels without a GPU: run in the interpreter, and compiled for real targets."""

import importlib
import itertools
import re

import pytest
import torch
from kernel_kit import INTERPRETING, ROOT, python

from autoremat.kernels import dispatch, ops, selfcheck

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(INTERPRETING, reason="TRITON_INTERPRET=1 switches the compiler off")


def test_kernels_in_the_interpreter():
    # Triton reads the variable as it is imported, so this takes a process of its own.
    # Every kernel's self-check runs in each dtype, so its odd layouts need not.
    repeats = "(rotary or gated) and float16 or (test_loss or test_norm) and torch.float16"
    tests = "tests/kernels/test_kernel_results.py", "-k", f"not ({repeats})"
    output = python("-m", "pytest", "-q", "-p", "no:cacheprovider", *tests, TRITON_INTERPRET="1")
    assert "passed" in output and "skipped" not in output


class AbsentGpu:
    """As much of a Triton driver as compiling takes."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return f"sm_{self.capability}"

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return triton.backends.compiler.GPUTarget("cuda", self.capability, 32)


@pytest.fixture
def compiled(capability, monkeypatch, tmp_path):
    """Launches only compile, for the arguments given. Yields the PTX of each, by kernel."""
    found = {}
    run = triton.JITFunction.run

    def compile_only(self, *args, **kwargs):
        kernel = run(self, *args, **{**kwargs, "warmup": True})
        assert kernel.asm["cubin"] and f".target sm_{capability}" in kernel.asm["ptx"]
        found[self.__name__] = kernel.asm

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", AbsentGpu(capability))
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    return found


def every_kernel():
    for path in (ROOT / "kernels").glob("*_triton.py"):
        names = vars(importlib.import_module(f"autoremat.kernels.{path.stem}"))
        yield from (name for name in names if name.endswith("_kernel"))


# Each dtype on one target, since compiling takes a second for each kernel.
@pytest.mark.parametrize(
    ("capability", "dtype"), [*zip((80, 90, 80), dispatch.FLOATS, strict=True)]
)
def test_kernels_compile_with_64_bit_offsets(compiled, dtype):
    for reference in dict.fromkeys(ops._REFERENCES.values()):
        # Each dtype takes another of a kernel's variants, so that all are compiled at some point.
        calls = itertools.cycle(selfcheck.calls(reference, torch.device("cpu"), dtype))
        args = next(itertools.islice(calls, dispatch.FLOATS.index(dtype), None))
        dispatch.load(reference)(*args)
    assert set(compiled) == set(every_kernel())
    for name, asm in compiled.items():
        offsets = set(re.findall(r"tt\.addptr .*[ x](i\d+)>? loc", asm["ttir"]))
        # The loss steps to its row in 64 bits, and then to a class, which 32 bits can count.
        within_a_row = {"i32"} if name in ("softmax_kernel", "gradient_kernel") else set()
        assert offsets - within_a_row == {"i64"}, name
