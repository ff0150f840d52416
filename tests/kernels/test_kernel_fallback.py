"""A kernel that is wrong, broken or missing gives a warning and the reference's result."""

import functools
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F

from autoremat.kernels import dispatch, gates, ops, selfcheck
from autoremat.kernels.layout import Unsupported

import meter

GATE, UP = torch.linspace(-3, 3, 24).view(2, 3, 4)
CPU = torch.device("cpu")


@pytest.fixture
def install(monkeypatch):
    """Puts a Python function in the place of every Triton kernel."""

    def install(kernel):
        monkeypatch.setattr(dispatch, "_import_problem", lambda: None)
        monkeypatch.setattr(dispatch, "load", lambda reference: kernel)

    with dispatch.interpreted(), warnings.catch_warnings():
        warnings.simplefilter("error", dispatch.KernelWarning)
        yield install


def assert_right():
    assert torch.equal(ops.gated(GATE, UP, "silu"), F.silu(GATE) * UP)


def off_by_a_little(*args):
    return gates.gated(*args) * 1.001


def not_a_number(*args):
    return gates.gated(*args).index_fill_(1, torch.tensor(0), torch.nan)


def uncompilable(*args):
    raise RuntimeError("ptxas fatal")


def breaks_on_real_calls(gate, *args):
    return (uncompilable if gate is GATE else gates.gated)(gate, *args)


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (off_by_a_little, "does not match"),
        (not_a_number, "does not match"),
        (uncompilable, "ptxas fatal"),
        (breaks_on_real_calls, "ptxas fatal"),
    ],
)
def test_a_bad_kernel_warns_once_and_falls_back(install, kernel, cause):
    install(kernel)
    with pytest.warns(dispatch.KernelWarning, match=f"'gated' for torch.float32 on cpu.*{cause}"):
        assert_right()
    assert_right()
    assert not ops.uses_triton(ops.gated, CPU, torch.float32)


def test_a_good_kernel_is_checked_once_for_each_dtype_and_draws_nothing(install):
    seen = []
    install(lambda gate, *args: seen.append(gate) or gates.gated(gate, *args))
    state = torch.get_rng_state()
    assert_right()
    checks = len(seen) - 1
    assert_right()
    assert checks > 0 and len(seen) == checks + 2 and seen[-1] is GATE
    assert ops.uses_triton(ops.gated, CPU, torch.float16)
    assert seen[-1].dtype == torch.float16
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("error", [Unsupported, torch.OutOfMemoryError])
def test_a_kernel_outlives_what_is_not_its_fault(install, error):
    def kernel(gate, up, activation):
        if gate is UP:
            raise error
        return gates.gated(gate, up, activation)

    install(kernel)
    with pytest.raises(ValueError, match="relu"):
        ops.gated(GATE, UP, "relu")
    if error is Unsupported:
        assert torch.equal(ops.gated(UP, UP, "silu"), F.silu(UP) * UP)
    else:
        with pytest.raises(error):
            ops.gated(UP, UP, "silu")
    assert ops.uses_triton(ops.gated, CPU, torch.float32)


@pytest.mark.parametrize(
    "reference", dict.fromkeys(ops._REFERENCES.values()), ids=lambda f: f.__name__
)
def test_every_self_check_is_small_and_can_fail(reference):
    def shifted(*args):
        results = reference(*args)
        first = results if isinstance(results, torch.Tensor) else results[0]
        first.copy_(first.flatten().roll(1).view(first.shape) if first.dim() else first * 2)
        return results

    check = functools.partial(selfcheck.mismatch, reference=reference, device=CPU)
    assert check(reference, dtype=torch.bfloat16) is None
    assert "is off by" in check(shifted, dtype=torch.bfloat16)
    assert meter.peak(lambda: check(reference, dtype=torch.float32)) < 2 * 2**20


def test_without_triton_the_operators_work_and_say_what_is_lacking(monkeypatch):
    for name in ("triton", "triton.language"):
        monkeypatch.setitem(sys.modules, name, None)
    for name in ("_import_problem", "_warn_once"):
        monkeypatch.setattr(dispatch, name, functools.cache(getattr(dispatch, name).__wrapped__))
    assert not ops.is_accelerated("cuda")
    assert "pip install 'autoremat[triton]'" in ops.unavailable("cuda")
    with dispatch.interpreted(), pytest.warns(dispatch.KernelWarning, match="Triton") as caught:
        assert_right()
        assert_right()
    assert len(caught) == 1


def test_the_cpu_is_not_accelerated():
    assert not ops.is_accelerated("cpu")
    assert "CUDA" in ops.unavailable("cpu")
