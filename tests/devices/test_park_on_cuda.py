"""Parked weights on a GPU: the host's memory, the order of copies, and the card's own limit."""

import contextlib
import multiprocessing

import pytest
import torch
from torch import nn

import autoremat
from autoremat.devices import homes, host, pinned
from autoremat.devices.parked import is_parked
from autoremat.runtime.program import ProgramRun

from mock_gpu import kit

WEIGHT = 16 * kit.MIB


def frozen(layers=12):
    """Only its biases are trained."""
    model = kit.Net(m for _ in range(layers) for m in (nn.Linear(2048, 2048), nn.Tanh()))
    for layer in model.layers[::2]:
        layer.weight.requires_grad_(False)
    return model


def step_of(model):
    return kit.step_of(model, torch.ones(512, 2048, device="cuda"))


@pytest.mark.mock_gpu
def test_weights_are_pinned_where_they_lie_and_look_as_if_they_had_moved():
    model = frozen()
    weight, address = model.layers[0].weight, model.layers[0].weight.data_ptr()
    autoremat.park(model, "cuda")
    assert model.to("cuda").cuda().layers[0].weight is weight and is_parked(weight)
    assert all(each.is_cuda and isinstance(each, nn.Parameter) for each in model.parameters())
    assert weight.data_ptr() == address and torch.cuda.memory_allocated() < kit.MIB
    assert 12 * WEIGHT <= kit.counter("pinned").value < 13 * WEIGHT
    worker = multiprocessing.get_context("fork").Process(target=print)
    worker.start(), worker.join()
    assert worker.exitcode == 0
    assert all(each.is_cpu and not is_parked(each) for each in model.cpu().parameters())
    assert is_parked(model.cuda().layers[0].weight)  # As Lightning moves it, between fit and test.
    assert weight.data_ptr() == address and torch.cuda.max_memory_allocated() < WEIGHT


@pytest.mark.cuda
def test_host_tensors_share_a_weights_memory_only_until_a_write():
    model = frozen(1)
    first, values = model.state_dict()["layers.0.weight"], model.layers[0].weight.clone()
    weight = autoremat.park(model, "cuda").layers[0].weight
    assert weight.cpu().data_ptr() == first.data_ptr()
    weight.zero_()
    later = weight.cpu()
    weight.add_(1)
    assert len({tensor.data_ptr() for tensor in (first, later, weight)}) == 3
    assert torch.equal(first, values)
    weight.cpu().mul_(2)
    with pytest.raises(RuntimeError, match="changed through the result of its cpu"):
        weight.sum()


@pytest.mark.cuda
def test_recurrent_layers_move_whole():
    model = autoremat.park(nn.LSTM(32, 32).requires_grad_(False), "cuda")
    assert model(torch.ones(5, 2, 32, device="cuda"))[0].shape == (5, 2, 32)


@pytest.mark.cuda
def test_saving_and_loading_keep_the_values_and_take_no_room(tmp_path):
    plain = frozen(2)
    model = autoremat.park(frozen(2), "cuda")
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    assert torch.cuda.max_memory_allocated() < WEIGHT
    plain.load_state_dict(torch.load(tmp_path / "weights.pt"))
    assert torch.equal(plain.layers[2].weight, model.layers[2].weight.cpu())


@pytest.mark.cuda
def test_a_host_that_is_too_small_is_refused_before_anything_moves(monkeypatch):
    model = frozen().cuda()
    monkeypatch.setattr(host, "free_bytes", lambda: 100 * kit.MIB)
    with pytest.raises(autoremat.BudgetError, match=r"room for 80\.0 MiB.* take 192\.0 MiB"):
        autoremat.park(model, "cuda")
    assert not any(map(is_parked, model.parameters()))


@pytest.mark.mock_gpu(MOCK_MIB=700)
def test_auto_trains_weights_that_exceed_the_card_with_one_plan():
    model = autoremat.optimize(autoremat.park(frozen(48), "cuda"), "auto", time_limit=1)
    step = step_of(model)
    for _ in range(4):
        step()
        with torch.no_grad():
            model(torch.ones(4096, 2048, device="cuda"))
    assert autoremat.report(model).solves == 1
    step()
    assert homes.residents(model.layers[0].weight.device).nbytes > 4 * WEIGHT
    assert kit.count("syncs", step) == 0


@pytest.mark.mock_gpu
def test_no_weight_is_read_or_freed_before_its_fetch_has_ended():
    from mock_gpu.ordering import Log

    def logged(name=None, damage=None):
        log = Log()
        with pytest.MonkeyPatch.context() as patch, log.listening():
            for method in ("forward", "gradients"):
                patch.setattr(ProgramRun, method, inside(log, getattr(ProgramRun, method)))
            if name is not None:
                patch.setattr(*name, damage)
            step()
        return log

    def inside(log, method):
        def run(*args):
            with contextlib.nullcontext() if torch._C._len_torch_dispatch_stack() else log:
                return method(*args)

        return run

    model = kit.optimize(autoremat.park(frozen(), "cuda"), 120, exact=True)
    step, copy = step_of(model), pinned.Pinned.copy
    for log in (logged(), logged()):  # The first also fetches those that stay.
        assert log.faults == [] and log.counts["copy"] >= 4
    never = (pinned.Pinned, "copy"), lambda *args: (copy(*args), lambda: None)[1]
    assert any("mm" in fault for fault in logged(*never).faults)
    too_soon = (torch.cuda.Stream, "wait_stream"), lambda *_: None
    assert "a copy does not wait for a kernel" in logged(*too_soon).faults
