"""Models are as small as they can be, since each distinct kernel takes C++ a second or two."""

import math
import re
from unittest import mock

import pytest
import torch
from torch import nn

import autoremat
from autoremat.devices import costs
from autoremat.passes.emit import inductor, layouts
from autoremat.passes.emit.trials import Trial

from helpers import assert_same, outcome, peak, train_step, twins

IS_FASTER = inductor._is_faster


@pytest.fixture(autouse=True)
def compiled(monkeypatch):
    """Every segment that fits is used, whatever this machine's timings say. Lists their graphs."""
    monkeypatch.setattr(inductor, "_is_faster", lambda kernel, is_large: True)
    monkeypatch.setattr(inductor, "_WORTH_COMPILING", 0.0)
    monkeypatch.setattr(inductor, "Compiled", mock.Mock(wraps=inductor.Compiled))
    return lambda: [str(call.args[0].graph) for call in inductor.Compiled.call_args_list]


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(32, 32, bias=False)

    def forward(self, x):
        return self.linear(x).sin().mul(2)


def layers(depth=6):
    torch.manual_seed(0)
    return nn.Sequential(*(Layer() for _ in range(depth)))


def check(model, plain, x, seed=0):
    def step(model):
        torch.manual_seed(seed)
        return train_step(model, (x,))

    assert_same(outcome(model, step), outcome(plain, step), rtol=1e-4, atol=1e-5)
    report = autoremat.report(model)
    assert peak(model, step) <= report.predicted_peak <= report.budget
    assert "run_fused" in report.fx_code()
    step(plain)
    plain.zero_grad()
    return report


def test_layers_are_compiled_whole_and_repeated_ones_once(compiled):
    report = check(*twins(layers(12), "70%", compile=True), torch.randn(512, 32))
    used = int(re.search(r"runs (\d+) of", str(report.notes))[1])
    assert any("aten.sin" in graph and "mm" in graph for graph in compiled())
    assert used >= 20 > 12 >= len(compiled())
    assert report.budget < report.unplanned_peak


@pytest.mark.parametrize(("seconds", "is_used"), [(50.0, True), (200.0, False)])
def test_a_segment_is_judged_by_its_operators_timed_beside_it(
    monkeypatch, empty_cache, seconds, is_used
):
    """As on a machine that has become far slower since the operators were priced."""
    monkeypatch.setattr(inductor, "_is_faster", IS_FASTER)
    monkeypatch.setattr(Trial, "plain_seconds", lambda *_: 100.0)
    monkeypatch.setattr(Trial, "seconds", lambda *_: seconds)
    model = autoremat.optimize(layers(), "8 MiB", compile=True)
    train_step(model, (torch.randn(512, 32),))
    report = autoremat.report(model)
    assert ("run_fused" in report.fx_code()) == is_used == (report.saving > 0.4)

    monkeypatch.setattr(Trial, "seconds", None)  # A second run goes by the first one's timings.
    again = autoremat.optimize(layers(), "8 MiB", compile=True)
    train_step(again, (torch.randn(512, 32),))
    assert ("run_fused" in autoremat.report(again).fx_code()) == is_used


def test_changing_lengths_compile_twice(compiled):
    model, plain = twins(layers(), "8 MiB", compile=True)
    counts = []
    for rows in (512, 300, 77, 1000, 2):
        check(model, plain, torch.randn(rows, 32))
        counts.append(len(compiled()))
    assert 0 < counts[0] < counts[1] == counts[-1]


def test_lengths_that_recompute_more_or_less_need_no_new_segments(compiled):
    model, plain = twins(layers(), "700 KiB", compile=True)
    counts, reruns = [], set()
    for rows in (512, 300, 400, 440, 470, 500, 500):
        report = check(model, plain, torch.randn(rows, 32))
        used, tried = re.search(r"runs (\d+) of the (\d+)", str(report.notes)).groups()
        assert int(tried) >= 10 and int(used) >= 9
        counts.append(len(compiled()))
        reruns.add(len(report._schedule) - len(set(report._schedule)))
    assert counts[1] == counts[-1] and len(reruns) >= 3


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.Tanh(), nn.SiLU()) for _ in range(3)
        )

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


@pytest.fixture
def channels_last(monkeypatch):
    monkeypatch.setattr(layouts, "pays", lambda lowered, probe: True)
    torch.manual_seed(0)
    return *twins(Images(), "8 MiB", compile=True), torch.randn(4, 4, 16, 16)


def test_channels_last_stays_inside_the_compiled_segments(channels_last):
    model, plain, x = channels_last
    check(model, plain, x)
    calls = inductor.Compiled.call_args_list
    assert any(spec.stride == (1024, 1, 64, 4) for call in calls for spec in call.args[2])
    assert model(x).stride() == plain(x).stride()


def test_each_convolution_is_timed_in_both_layouts_in_turn(monkeypatch, empty_cache):
    monkeypatch.setattr(costs, "measure", mock.Mock(wraps=costs.measure))
    monkeypatch.setattr(inductor, "_WORTH_COMPILING", math.inf)
    train_step(autoremat.optimize(Images(), "8 MiB", compile=True), (torch.randn(4, 4, 16, 16),))
    calls = [given.args[0] for given in costs.measure.call_args_list]
    strides = [call.operands[0].spec.stride for call in calls if call.occasion]
    assert strides[:4] == [(1024, 256, 16, 1), (1024, 1, 64, 4)] * 2


def test_a_second_backward_pass_does_not_read_what_is_in_channels_last(channels_last):
    def twice(model):
        loss = model(x).square().mean()
        loss.backward(retain_graph=True)
        loss.backward()
        return loss

    model, plain, x = channels_last
    assert_same(outcome(model, twice), outcome(plain, twice), rtol=1e-4, atol=1e-5)


def test_compiled_segments_run_beside_offloading(monkeypatch, empty_cache):
    monkeypatch.setattr("autoremat.devices.folder._LATENCY", 0.0)
    monkeypatch.setattr("autoremat.devices.folder.Folder._measured_speed", lambda _: 1e12)
    model, plain = twins(layers(12), "60%", compile=True, offload=True)
    assert check(model, plain, torch.randn(512, 32)).host_peak > 0


def test_compiled_segments_run_beside_tiles():
    model = nn.Sequential(*layers(2), nn.Linear(32, 1024), nn.Tanh(), nn.Linear(1024, 32))
    report = check(*twins(model, "30%", compile=True), torch.randn(512, 32))
    assert report._variant


def test_statistics_and_draws_are_those_of_plain_pytorch():
    def block():
        return nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU(True), nn.Dropout(0.2))

    torch.manual_seed(0)
    model, plain = twins(nn.Sequential(block(), block()), "8 MiB", compile=True)
    for seed in range(2):
        check(model, plain, torch.randn(4, 4, 16, 16), seed)


def test_the_predicted_time_counts_what_the_segments_were_measured_to_take(
    monkeypatch, empty_cache
):
    monkeypatch.setattr(Trial, "seconds", lambda *_: 1e-12)
    report = check(*twins(layers(), "8 MiB", compile=True), torch.randn(512, 32))
    assert 0 < 1 + report.overhead - report.saving < 0.3


def test_the_predicted_time_counts_what_is_written_in_place(monkeypatch, empty_cache):
    def seconds(self, call, run):
        return 1.0 if run.func is call.op else 0.5

    monkeypatch.setattr("autoremat.devices.cpu.Cpu.seconds", seconds)
    model, _ = twins(layers(), "8 MiB")
    train_step(model, (torch.randn(512, 32),))
    report = autoremat.report(model)
    in_place = len(re.findall(r"\.(mul|cos|sin)_\b|out = ", report.fx_code()))
    assert in_place and report.saving == pytest.approx(0.5 * in_place / len(report._schedule[1:]))


def test_exact_and_compile_exclude_each_other():
    with pytest.raises(ValueError, match="exclude each other"):
        autoremat.optimize(nn.Linear(2, 2), "50%", exact=True, compile=True)
