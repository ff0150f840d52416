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


@pytest.mark.parametrize("budget", ["min", "30%"])
def test_a_step_that_repeats_has_one_plan_across_its_reads(budget):
    """Its peak and its recomputation are those of the same model without the reads."""

    def checked(x):
        return x if x.isfinite().all() else -x

    sizes = {"depth": 2, "parts": 6}
    (model, ours, peaks), (uncut, plain, least) = (
        whole_steps.run(maker(middle, **sizes), 4, budget, exact=True)
        for middle in (checked, lambda x: [x.isfinite().all(), x][1])
    )
    assert_same(ours, plain)
    report = autoremat.report(model)
    assert sum("reads a value" in note for note in report.notes) == 5
    assert "pieces" not in str(report)
    assert max(peaks[-1], least[-1]) <= 1.02 * autoremat.report(uncut).budget
    assert report.overhead <= autoremat.report(uncut).overhead + 0.1


def dropped_and_read(x):
    x = nn.functional.dropout(x, 0.2)
    return x * (1 + 0.01 * x.mean().item()) if x.max() > 0 else x


def test_python_gets_the_values_and_the_plan_the_draws_of_a_plain_step():
    read = []
    model, plain = twins(
        Cut(lambda x: read.append(f"{x[0, 0]}") or dropped_and_read(x), 2, 4), "50%"
    )
    step = lambda m: train_step(m, (torch.randn(1024, 32),))  # noqa: E731
    for seed in range(5):
        assert_same(outcome(model, step, seed), outcome(plain, step, seed))
        assert read[:3] == read[3:] and not read.clear()
    assert "pieces" not in str(autoremat.report(model))


@pytest.mark.parametrize(
    "turn", [torch.sin, hooked, lambda x: x[:512], lambda x: x * x.topk(1).values.max().item()]
)
def test_a_step_that_turns_elsewhere_after_a_read_is_the_same_and_fits(turn):
    def make():
        turns, x = [], torch.randn(1024, 32)
        model = Cut(lambda x: turns.pop()(dropped_and_read(x)), 3, 3)

        def loss(step):
            turns[:] = turn if step in (3, 5) else torch.cos, torch.cos
            return model(x)

        return model, loss

    whole_steps.fits(make, 0.5, steps=7)


def test_a_policy_and_a_stored_plan_hold_across_reads(tmp_path):
    policy = autoremat.Policy(recompute=["first"])
    report = whole_steps.fits(maker(clipped), 0.8, policy=policy)
    assert not report.opaque and report.overhead > 0
    whole_steps.fits(maker(lambda x: x if x.any() else -x), 0.5).save(tmp_path / "plan.json")
    stored = whole_steps.fits(
        maker(lambda x: x if x.any() else -x), 0.5, plan=tmp_path / "plan.json"
    )
    assert stored.solves == 0


def test_many_cuts_far_apart_are_planned_and_many_close_ones_go_to_the_tape():
    assert not whole_steps.fits(maker(clipped, depth=8, parts=11), 0.5, exact=True).opaque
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
