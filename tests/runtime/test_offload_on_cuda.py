import contextlib
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import autoremat
from autoremat.devices import host, pinned
from autoremat.runtime.program import ProgramRun

from mock_gpu import kit

BUDGET = 200
both = pytest.mark.parametrize("on_tape", [False, True], ids=["graph", "tape"])


def peek(*_):
    torch.zeros(1).data_ptr()


def planned(on_tape, **options):
    """Wide enough for a copy to be worth its time."""
    model = kit.Net(m for _ in range(12) for m in (nn.Linear(2048, 2048, device="cuda"), nn.Tanh()))
    for layer in model.layers[2:]:
        layer.requires_grad_(False)
    if on_tape:
        model.layers.register_forward_pre_hook(peek)
    kit.optimize(model, BUDGET, **{"offload": "1GiB", "exact": True} | options)
    return model, kit.step_of(model, torch.ones(3000, 2048, device="cuda"))


@pytest.mark.cuda
@both
def test_every_step_fits(on_tape):
    model, step = planned(on_tape)
    assert max(kit.peak(step) for _ in range(3)) <= BUDGET
    report = autoremat.report(model)
    assert report.host_peak and bool(report.opaque) == on_tape


@pytest.mark.mock_gpu
def test_a_step_pins_what_its_plan_needs_once_and_never_waits_on_the_host():
    model, step = planned(False)
    step(), step()
    assert kit.counter("pinned").value == pytest.approx(autoremat.report(model).host_peak, rel=0.04)
    assert kit.count("pinned", step) == 0
    step()
    assert kit.count("syncs", step) == 0 < kit.count("waits", step)


@pytest.mark.mock_gpu(MOCK_PIN_MIB=30)
def test_failed_pinning_is_stated_and_the_step_goes_on():
    model, step = planned(False)
    with pytest.warns(UserWarning, match="cannot pin more host memory .out of memory.*pageable"):
        assert kit.peak(step) <= BUDGET
    assert autoremat.report(model).host_peak > 30 * kit.MIB


def without_the_last_wait(patch):
    copy = pinned.Pinned.copy
    patch.setattr(pinned.Pinned, "copy", lambda *a, is_out: (copy(*a, is_out), no_wait)[not is_out])


def no_wait():
    pass


def without_the_first_wait(patch):
    patch.setattr(torch.cuda.Stream, "wait_stream", lambda *_: None)


def without_the_hold(patch):
    copy = pinned.Pinned.copy
    patch.setattr(pinned.Pinned, "copy", lambda *a, is_out: (copy(*a, is_out), no_wait)[is_out])


@pytest.mark.mock_gpu
@both
def test_no_buffer_is_read_reused_or_freed_before_its_copy_has_ended(on_tape):
    from mock_gpu.ordering import Log

    model, step = planned(on_tape)

    def logged(*damage):
        """On the graph the log hears only the program: a mode around the model means the tape."""
        log = Log()
        with pytest.MonkeyPatch.context() as patch, log.listening():
            for name in ("forward", "gradients"):
                patch.setattr(ProgramRun, name, _inside(log, getattr(ProgramRun, name)))
            for change in damage:
                change(patch)
            with log if on_tape else contextlib.nullcontext():
                step()
        return log

    if not on_tape:
        step()
    for log in (logged(), logged()):  # On the tape: by the online rule, and by a plan.
        assert log.faults == []
        assert all(log.counts[kind] >= 4 for kind in ("launch", "copy", "wait", "free"))
    assert bool(autoremat.report(model).opaque) == on_tape
    assert "a copy does not wait for a kernel" in logged(without_the_first_wait).faults
    assert "a free does not wait for a copy" in logged(without_the_hold).faults
    reads = logged(without_the_last_wait).faults
    assert any(fault.startswith("tanh_backward") for fault in reads)


def _inside(log, method):
    def run(*args, **kwargs):
        with log:
            return method(*args, **kwargs)

    return run


@pytest.fixture
def blocks(monkeypatch):
    """The bytes that are pinned at each address."""
    found, runtime = {}, torch.cuda.cudart()
    pin, unpin = runtime.cudaHostRegister, runtime.cudaHostUnregister
    monkeypatch.setattr(runtime, "cudaHostRegister", lambda *a: found.update([a[:2]]) or pin(*a))
    monkeypatch.setattr(runtime, "cudaHostUnregister", lambda at: (found.pop(at), unpin(at))[1])
    return found


def block_that_offloads(mib):
    """Its products cost far more than copies."""
    weight = torch.zeros(16384, 16384, device="cuda")
    h = torch.zeros(64, 16384, device="cuda", requires_grad=True)
    with autoremat.within(mib * kit.MIB, exact=True, offload="16MiB", time_limit=1) as block:
        for _ in range(16):
            h = (h @ weight).tanh()
        h.sum().backward()
    return block


@pytest.mark.mock_gpu
def test_a_forked_worker_does_not_get_the_pinned_pages(blocks):
    kit.warm_up()
    block = block_that_offloads(48)
    assert autoremat.report(block).host_peak and blocks
    pattern = r"(?ms)^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:(.*?)$"
    areas = re.findall(pattern, Path("/proc/self/smaps").read_text())
    for address in blocks:
        [flags] = (flags for start, end, flags in areas if int(start, 16) <= address < int(end, 16))
        assert "dc" in flags.split()


@pytest.mark.mock_gpu
def test_blocks_with_changing_budgets_share_one_pool(blocks):
    kit.warm_up()
    for mib in range(40, 46):
        block_that_offloads(mib)
    assert 0 < sum(blocks.values()) <= 16 * kit.MIB


@pytest.mark.mock_gpu
@both
def test_what_a_small_host_cannot_take_is_recomputed(on_tape, blocks, monkeypatch):
    monkeypatch.setattr(host, "free_bytes", lambda: 80 * kit.MIB - sum(blocks.values()))
    kit.warm_up()
    model, step = planned(on_tape)
    with pytest.warns(UserWarning, match="has only 7\\d.* of free host memory"):
        assert max(kit.peak(step) for _ in range(3)) <= BUDGET
    assert 0 < autoremat.report(model).host_peak <= sum(blocks.values()) < 80 * kit.MIB
