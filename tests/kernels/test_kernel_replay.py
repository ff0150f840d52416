"""A recorded call does what its launcher does."""

import pytest
import torch

from autoremat.kernels import dispatch, ops


def calls():
    def made(*shape):
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    x, other, weight = made(3, 5, 64), made(5, 3, 64).transpose(0, 1), made(64)
    _, _, rstd = ops.rms_norm(x, None, weight, 1e-6, 0.0)
    yield ops.rms_norm, (x, other, weight, 1e-6, 0.0)
    yield ops.rms_norm_backward, (other, None, x, weight, rstd, 0.0, True)
    yield ops.gated, (x, made(3 * 5 * 64 + 1)[1:].view_as(x), "silu")
    yield ops.rotary, (x[None], made(5, 64), made(5, 64), False)


@pytest.mark.mock_gpu
def test_a_replay_gives_the_driver_what_the_launcher_gives_it(monkeypatch):
    from triton import knobs
    from triton.backends.nvidia.driver import CudaLauncher

    def described(value, operands):
        if not isinstance(value, torch.Tensor):
            return value
        places = [t.data_ptr() for t in operands if isinstance(t, torch.Tensor)]
        which = places.index(value.data_ptr()) if value.data_ptr() in places else None
        return which, value.dtype  # The driver reads only the address.

    def seen(op, args):
        launches = []
        # The seventh to ninth are for profilers.
        monkeypatch.setattr(CudaLauncher, "__call__", lambda _, *a: launches.append(a[:6] + a[9:]))
        results = ops.DIRECT[op](*args)
        results = [results] if isinstance(results, torch.Tensor) else results
        (launch,) = launches
        layouts = [(result.shape, result.stride()) for result in results]
        return [described(value, (*args, *results)) for value in (*launch, *results)], layouts

    for op, args in list(calls()):
        op(*args)
        first, before = seen(op, args), sum(map(callable, dispatch._replays.values()))
        for _ in range(dispatch._RECORDED_AT):
            op(*args)
        assert sum(map(callable, dispatch._replays.values())) == before + 1
        assert seen(op, args) == first

    monkeypatch.undo()
    profiled = []
    monkeypatch.setattr(knobs.runtime.launch_enter_hook, "calls", [profiled.append])
    ops.DIRECT[op](*args)
    assert [launch.get()["name"] for launch in profiled] == ["rotary_kernel"]
