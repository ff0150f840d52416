"""Measuring on CUDA stays within the budget, and out of the user's way."""

import pytest
import torch

import autoremat
from autoremat import devices

from mock_gpu import kit
from mock_gpu.kit import MIB

pytestmark = pytest.mark.cuda


def card():
    return devices.of(torch.device("cuda", 0))


def reserve(mib):
    return torch.empty(int(mib * MIB), dtype=torch.uint8, device="cuda")


@pytest.mark.parametrize("budget", ["600MiB", "12%", "min"])
def test_no_length_holds_the_whole_logits(budget):
    """In fp32 they take 2 GiB."""
    model = kit.optimize(kit.llama(layers=1, vocabulary=65536), budget, outputs=["loss"])
    for length in (2048, 1536, 1792, 1920):
        peak = kit.peak(kit.text_step(model, length)) * MIB
        assert peak <= autoremat.report(model).budget < 1024 * MIB, length


@pytest.mark.mock_gpu
def test_a_new_length_does_not_stall_the_device_or_reset_its_peak():
    model = kit.llama(layers=1, vocabulary=16384)
    plain = kit.count("syncs", kit.text_step(model, 416))
    reserve(4096)
    kit.optimize(model, "40%", outputs=["loss"])
    for length in (512, 384, 448):
        kit.text_step(model, length)()
    assert kit.count("syncs", kit.text_step(model, 416)) <= plain + 2
    assert "cross-entropy" in str(autoremat.report(model))
    assert torch.cuda.max_memory_allocated() >= 4096 * MIB


@pytest.mark.cuda(MOCK_WORKSPACE=24 * MIB)
def test_the_workspaces_at_a_new_length_are_upper_bounds():
    model = kit.optimize(kit.llama(layers=1), "min", exact=True)
    for length in (256, 192, 1024, 64):
        peak = kit.peak(kit.text_step(model, length)) * MIB
        assert peak <= autoremat.report(model).predicted_peak, length


@pytest.mark.parametrize("watcher", ["nothing", "profiler", "history"])
def test_scratch_is_the_most_that_is_held_at_once_and_then_freed(watcher):
    def work():
        for _ in range(3):
            both = reserve(2), reserve(4)
            del both
        return reserve(0.5)

    if watcher == "history":
        torch.cuda.memory._record_memory_history(context=None)
        reserve(7)
    with torch.autograd.profiler.profile(enabled=watcher == "profiler"):
        assert card().scratch(work) == (3 + 5 - 0.5) * MIB
    if watcher == "history":
        reserve(9)
        sizes = [event["size"] for event in torch.cuda.memory._snapshot()["device_traces"][0]]
        assert {7 * MIB, 9 * MIB} <= set(sizes)


def test_scratch_is_read_from_the_peak_where_the_allocator_has_no_events(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "cudaMallocAsync")
    assert card().footprint(5 * MIB) == 5 * MIB
    assert card().scratch(lambda: (reserve(4), reserve(2))[1]) == 4 * MIB


@pytest.mark.mock_gpu
def test_watching_a_step_gives_its_peak_when_that_is_a_record():
    held, peaks = reserve(2), []

    def watch():
        for mib in (30, 12):
            peak = card().watch().peak
            reserve(mib)
            peaks.append(peak())

    assert kit.count("syncs", watch) == 0
    assert peaks == [30 * MIB, None]
    assert card().allocated_bytes() == held.nbytes
