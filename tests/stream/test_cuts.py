"""Where Python needs a value, the step goes on as planned pieces that share its budget."""

import inspect
import re

import pytest
import torch
from torch import nn

import autoremat

import models
import whole_steps
from helpers import assert_same, outcome, process_state, train_step, twins


class Cut(nn.Module):
    def __init__(self, middle, depth=4, parts=2):
        super().__init__()
        stacks = (nn.Sequential(*(whole_steps.block() for _ in range(depth))) for _ in range(parts))
        self.first, *rest = stacks
        self.rest, self.middle = nn.ModuleList(rest), middle

    def forward(self, x):
        x = self.first(x)
        for part in self.rest:
            x = part(self.middle(x))
        return x.square().mean()


def maker(middle, **sizes):
    def make():
        model, x = Cut(middle, **sizes), torch.randn(1024, 32)
        return model, lambda _: model(x)

    return make


def clipped(x):
    return x / max(x.abs().max().item(), 0.01)


def scaled_in_place(x):
    x = x + 1
    x.sum().item()
    x *= 0.5
    return x


def hooked(x):
    x.register_hook(lambda gradient: gradient * 2)
    return x


@pytest.mark.parametrize(
    "middle", [clipped, hooked, lambda x: x[x[:, 0] > -9], lambda x: f"{x}" and x]
)
def test_every_step_is_the_same_and_fits(middle):
    report = whole_steps.fits(maker(middle), 0.5, steps=4)
    assert not report.opaque and report.overhead > 0


@pytest.mark.filterwarnings("ignore:autoremat cannot trace")
def test_a_write_in_place_after_a_cut():
    whole_steps.fits(maker(scaled_in_place), 0.5)


def test_the_copy_of_a_batch_in_numpys_memory_counts_in_later_pieces():
    def make():
        model, x = Cut(clipped), torch.from_numpy(torch.randn(1024, 256).numpy())
        model.first.insert(0, nn.Linear(256, 32))
        return model, lambda _: model(x)

    whole_steps.fits(make, 0.6, steps=4)


def test_the_report_gives_each_cut_with_its_line_and_its_bytes():
    report = whole_steps.fits(maker(clipped), 0.5)
    line = inspect.getsourcelines(clipped)[1] + 1
    assert re.search(
        rf"A cut .*test_cuts\.py:{line}\), which reads a value.* keeps [\d.]+ .iB", report.notes[0]
    )


def test_many_cuts_far_apart_are_planned_and_many_close_ones_go_to_the_tape():
    assert not whole_steps.fits(maker(clipped, depth=8, parts=11), 0.5).opaque
    with pytest.warns(UserWarning, match="cut more than 8 times"):
        assert whole_steps.fits(maker(clipped, depth=1, parts=16), 0.7).opaque


def test_an_error_from_values_keeps_its_type_and_names_the_line():
    def looks_up(model, x):
        return x + model.table(model.ids)

    model = models.Wrapped(looks_up, table=nn.Embedding(4, 32), ids=torch.tensor(1))
    (model, plain), before = twins(model, "1MB"), None
    step = lambda m: train_step(m, models.rows())  # noqa: E731
    outcome(model, step)
    model.ids, before = torch.tensor(4), process_state()
    line = inspect.getsourcelines(looks_up)[1] + 1
    with pytest.raises(IndexError, match=rf"test_cuts\.py:{line}"):
        step(model)
    assert process_state() == before
    model.ids = plain.ids
    assert_same(outcome(model, step), outcome(plain, step))


def test_a_step_under_a_profiler_that_records_shapes():
    def reads_a_small_piece(_, x):
        total = (x[:2] * x.max().item()).sum()
        return x * total * total.item()

    def step(model):
        with torch.profiler.profile(record_shapes=True):
            return train_step(model, models.rows())

    assert_same(*(outcome(m, step) for m in twins(models.Wrapped(reads_a_small_piece), "1MB")))


def test_ctrl_c_in_a_finalizer_is_not_swallowed():
    class Interrupted:
        def __del__(self):
            raise KeyboardInterrupt

    model = autoremat.optimize(models.Wrapped(lambda _, x: Interrupted() and x), "1MB")
    with pytest.raises(KeyboardInterrupt):
        train_step(model, models.rows())


def test_statistics_that_move_on_before_the_backward_are_an_error():
    layers = (m for _ in range(4) for m in (nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Tanh()))
    model, _ = twins(nn.Sequential(*layers), "min")
    loss = model.eval()(*models.rows()).sum()
    with torch.no_grad():
        model.train()(*models.rows())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
