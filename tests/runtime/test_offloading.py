"""Offload with real values: on the CPU, where the pool is a file."""

import copy
import errno
import os
import resource
import signal
import stat
import subprocess
import sys

import pytest
import torch
from torch import nn

import autoremat
from autoremat.devices import host

import meter
import whole_steps
from helpers import assert_same, outcome, peak, twins

ROWS, UNIT = 256, 256 * 32 * 4
LENGTHS = 128, 250, 64, ROWS, 200
X = {rows: torch.linspace(-1, 1, rows * 32).view(rows, 32) for rows in LENGTHS}


class Net(nn.Module):
    def __init__(self, on_tape=False, depth=24):
        super().__init__()
        layers = (
            nn.Sequential(nn.Linear(32, 32), nn.Dropout(0.1), nn.Tanh()) for _ in range(depth)
        )
        self.layers, self.on_tape = nn.Sequential(*layers), on_tape

    def forward(self, x):
        if self.on_tape:
            torch.zeros(1).data_ptr()
        y = self.layers(x)
        return y.square().mean(), y[0].sum()


def step(model, rows=ROWS):
    loss = model(X[rows])[0]
    loss.backward()
    return loss.detach()


def assert_alike_within(model, plain, budget, run=step, steps=3):
    for seed in range(steps):
        found = []
        assert meter.peak(lambda: found.append(outcome(model, run, seed))) <= budget  # noqa: B023
        assert_same(found[0], outcome(plain, run, seed))


def open_files(folder):
    links = (f"/proc/self/fd/{n}" for n in os.listdir("/proc/self/fd"))
    return [link for link in links if os.path.realpath(link).startswith(f"{folder}/")]


both = pytest.mark.parametrize("on_tape", [False, True], ids=["graph", "tape"])
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*on the tape",
    "error::pytest.PytestUnraisableExceptionWarning",
)
BUDGET = 12 * UNIT


@pytest.fixture(autouse=True)
def _a_fast_folder(monkeypatch, empty_cache):
    """These layers are so small that recomputing would otherwise always win."""
    monkeypatch.setattr("autoremat.devices.folder._LATENCY", 0.0)
    monkeypatch.setattr("autoremat.devices.folder.Folder._measured_speed", lambda _: 1e12)


@both
def test_every_step_is_bit_identical_within_the_budget_and_recomputes_less(on_tape, tmp_path):
    offload = autoremat.Offload(folder=tmp_path)
    model, plain = twins(Net(on_tape), BUDGET, offload=offload)
    assert_alike_within(model, plain, BUDGET)
    report = autoremat.report(model)
    assert bool(report.opaque) == on_tape
    assert report.host_peak >= 24 * UNIT and report.lower_bound <= report.overhead
    assert meter.read(lambda: step(model)).flops == meter.read(lambda: step(plain)).flops
    [file] = open_files(tmp_path)
    assert os.stat(file).st_size >= report.host_peak
    assert stat.S_IMODE(os.stat(file).st_mode) == 0o600
    assert [path.name for path in tmp_path.iterdir()] in ([], ["cache"])


@both
def test_a_small_pool_is_kept_to_and_recomputation_does_the_rest(on_tape, tmp_path):
    model, plain = twins(
        Net(on_tape), BUDGET, offload=autoremat.Offload(host=6 * UNIT, folder=tmp_path)
    )
    assert_alike_within(model, plain, BUDGET)
    report = autoremat.report(model)
    assert 0 < report.host_peak <= 6 * UNIT and any(layer.reruns for layer in report.layers)
    assert os.stat(*open_files(tmp_path)).st_size <= 6 * UNIT


@both
def test_the_error_says_what_offload_would_reach_and_that_works(on_tape):
    x = torch.randn(ROWS, 32)
    with pytest.raises(autoremat.BudgetError, match="With offload=True it would be") as caught:
        autoremat.optimize(Net(on_tape), 2 * UNIT, example_inputs=x, time_limit=1)
    model = autoremat.optimize(Net(on_tape), "min", example_inputs=x, offload=True, time_limit=1)
    assert autoremat.report(model).budget < 0.9 * caught.value.minimum


@both
def test_lengths_change(on_tape):
    model, plain = twins(Net(on_tape, depth=8), 8 * UNIT, offload=10 * UNIT)
    for rows in LENGTHS:
        assert_alike_within(model, plain, 8 * UNIT, lambda m, rows=rows: step(m, rows), steps=1)
    assert autoremat.report(model).host_peak and autoremat.report(model).captures <= 2


@both
def test_a_second_backward_and_one_from_another_output_fetch_again(on_tape):
    def twice(model):
        loss, other = model(torch.ones(ROWS, 32))
        other.backward(retain_graph=True)
        loss.backward()
        return loss.detach()

    model, plain = twins(Net(on_tape, depth=12), BUDGET, offload=True)
    for seed in range(2):
        assert_same(outcome(model, twice, seed), outcome(plain, twice, seed))
    assert autoremat.report(model).host_peak


@both
def test_a_forward_without_a_backward_leaves_the_pool_free(on_tape, tmp_path):
    model, plain = twins(Net(on_tape), BUDGET, offload=autoremat.Offload(folder=tmp_path))
    assert_alike_within(model, plain, BUDGET, steps=2)
    size = os.stat(*open_files(tmp_path)).st_size
    for _ in range(3):
        model(torch.ones(ROWS, 32))
    assert_alike_within(model, plain, BUDGET, steps=1)
    assert os.stat(*open_files(tmp_path)).st_size == size


def test_a_tensor_that_is_overwritten_after_it_was_sent_gives_the_plain_gradient():
    class Overwrites(nn.Module):
        def forward(self, x):
            y = x * 2
            z = y.tanh()
            y.add_(z)
            torch.zeros(1).data_ptr()
            return y.sin()

    def make():
        model = nn.Sequential(*(m for _ in range(8) for m in (nn.Linear(32, 32), Overwrites())))
        x = torch.randn(ROWS, 32)
        return model, lambda _: model(x).mean()

    assert whole_steps.fits(make, 0.5, offload=True).host_peak


def test_tiles_and_offload_serve_one_plan():
    def mlp():
        return nn.Sequential(nn.Linear(32, 512), nn.GELU(), nn.Linear(512, 32), nn.Tanh())

    net = Net()
    net.layers = nn.Sequential(*(mlp() for _ in range(12))).requires_grad_(False)
    net.layers[0].requires_grad_()
    x = torch.randn(8 * ROWS, 32)
    plain = copy.deepcopy(net)
    model = autoremat.optimize(net, 96 * UNIT, offload=True, time_limit=1)
    assert meter.peak(lambda: model(x)[0].backward()) <= 96 * UNIT
    plain(x)[0].backward()
    for ours, theirs in zip(*(m.layers[0].parameters() for m in (model, plain)), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)
    assert autoremat.report(model).host_peak and "in tiles of" in str(autoremat.report(model))


def test_within_and_compile_step_offload():
    model, x = Net(), X[ROWS]
    expected = outcome(model, step)
    block = autoremat.within(BUDGET, offload=True, time_limit=0.5)(step)
    compiled = autoremat.compile_step(model, BUDGET, offload=True, exact=True, time_limit=0.5)
    for run, owner in ((block, block), (lambda _: compiled(x), compiled)):
        for _ in range(2):
            assert_same(outcome(model, run), expected)
        assert peak(model, run) <= BUDGET and autoremat.report(owner).host_peak


def test_a_plan_shows_what_it_offloads_and_comes_back_from_its_file(tmp_path):
    model, plain = twins(Net(depth=12), BUDGET, offload=True, outputs=[0])
    step(model)
    report = autoremat.report(model)
    assert all(word in str(report) for word in ("host peak", "link busy", "offloaded"))
    assert "offloaded" in report.explain("layers.0")
    assert sum(layer.offloaded for layer in report.layers) == report.host_peak
    report.save(tmp_path / "plan.json")
    report.to_html(tmp_path / "plan.html", time_limit=0.2)
    assert "Offload over the step" in (tmp_path / "plan.html").read_text()
    loaded = autoremat.load_plan(tmp_path / "plan.json")
    assert (str(loaded), loaded.host_peak) == (str(report), report.host_peak)
    again, plain = twins(plain, BUDGET, offload=True, outputs=[0], plan=loaded)
    assert_alike_within(again, plain, BUDGET, steps=1)
    assert autoremat.report(again).solves == 0
    with pytest.raises(ValueError, match="Pass offload= too"):
        step(autoremat.optimize(plain, BUDGET, outputs=[0], plan=loaded))


def test_estimates_take_offload():
    model, x = Net(depth=8), torch.ones(ROWS, 32)
    options = {"time_limit": 0.1, "exact": True}
    lowest = [
        autoremat.frontier(model, x, points=2, offload=on, **options)[0] for on in (False, True)
    ]
    assert lowest[1].budget < lowest[0].budget
    sizes = [
        autoremat.max_batch_size(model, BUDGET, x, offload=on, hardware="h100", **options)
        for on in (False, True)
    ]
    assert sizes[0] < sizes[1]


@pytest.mark.parametrize("given", [0.5, "40%", "min", 64, -1, "lots", [1]])
def test_a_size_that_is_none_is_refused(given):
    with pytest.raises(ValueError, match="offload= takes"):
        autoremat.optimize(Net(depth=1), "min", offload=given)


def test_a_missing_folder_is_refused_at_once(tmp_path):
    with pytest.raises(FileNotFoundError, match="not a folder"):
        autoremat.optimize(Net(depth=1), "min", offload=autoremat.Offload(folder=tmp_path / "no"))


def test_a_folder_in_memory_stays_within_what_is_free_and_a_larger_size_warns(monkeypatch):
    monkeypatch.setattr(host, "free_bytes", lambda: 8 * UNIT)
    monkeypatch.setattr(host, "is_in_memory", lambda _: True)
    x = torch.ones(ROWS, 32)
    assert 0 < autoremat.plan(Net(), BUDGET, x, offload=True, time_limit=0.3).host_peak <= 8 * UNIT
    with pytest.warns(UserWarning, match=r"has only 256\.0 KiB of free memory"):
        report = autoremat.plan(Net(), BUDGET, x, offload="1GiB", time_limit=0.3)
    assert 0 < report.host_peak <= 8 * UNIT


@both
def test_a_full_disk_is_an_error_after_which_training_goes_on(on_tape, tmp_path):
    model, plain = twins(Net(on_tape), BUDGET, offload=autoremat.Offload(folder=tmp_path))
    assert_alike_within(model, plain, BUDGET, steps=2)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (UNIT, limits[1]))
    try:
        with pytest.raises(OSError, match=r"Cannot offload to .*Make room") as caught:
            step(model)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    del caught
    model.zero_grad()
    assert_alike_within(model, plain, BUDGET, steps=1)


def test_a_kill_leaves_no_file(tmp_path):
    script = (
        "import os, sys, torch; from autoremat.devices import folder, pool;"
        "parcel = pool.send(folder.Folder(sys.argv[1], 1 << 20), torch.ones(999)); parcel.drop();"
        "os.kill(os.getpid(), 9)"
    )
    (tmp_path / "pool").mkdir()
    assert (
        subprocess.run([sys.executable, "-c", script, tmp_path / "pool"]).returncode
        == -signal.SIGKILL
    )
    assert not any((tmp_path / "pool").iterdir())
