"""What commit 3796a70 stored must open, and train as plain PyTorch does."""

import json

import kit_3796a70 as kit
import pytest
import released_kit
import torch
from kit_3796a70 import FIXTURES
from released_kit import Scalar, Stack, build

import autoremat
from autoremat import planner
from autoremat.distributed import load_checkpoint

import meter
from helpers import assert_same, outcome, peak

CLOSE = {"rtol": 1e-4, "atol": 1e-6}
FIGURES = "budget", "predicted_peak", "unplanned_peak", "overhead", "lower_bound", "saving"
CALLBACK_BUDGET = 300 << 10


def unpickled(name):
    return torch.load(FIXTURES / f"{name}.pt", weights_only=False)


def stored_plan(name):
    return json.loads((FIXTURES / f"plan-{name}.json").read_text())


def assert_trains(model, name):
    """`model` is that of the plan `name`. Returns its report."""
    kind, loss_of, _, options = kit.PLANS[name]
    plain, tolerance = kind(), {} if options.get("exact") else CLOSE
    plain.load_state_dict(model.state_dict())

    def step(model):
        loss = loss_of(model)
        loss.backward()
        return loss.detach()

    for seed in range(2):
        assert_same(outcome(model, step, seed), outcome(plain, step, seed), **tolerance)
    report = autoremat.report(model)
    assert peak(model, step) <= report.budget == stored_plan(name)["budget"] < peak(plain, step)
    return report


@pytest.mark.parametrize("name", kit.PLANS)
def test_a_stored_plan_runs_in_place_of_a_solve(name):
    kind, _, budget, options = kit.PLANS[name]
    model = autoremat.optimize(build(kind), budget, plan=FIXTURES / f"plan-{name}.json", **options)
    report = assert_trains(model, name)
    assert report.solves == 0 and bool(report.host_peak) == ("offload" in options)


@pytest.mark.parametrize("name", kit.PLANS)
def test_a_stored_plan_keeps_its_figures(name, tmp_path):
    stored, report = stored_plan(name), autoremat.load_plan(FIXTURES / f"plan-{name}.json")
    assert stored["version"] == (3 if name == "offload" else 2)
    assert [getattr(report, key) for key in FIGURES] == [stored[key] for key in FIGURES]
    assert report.host_peak == stored.get("offload", {}).get("host_peak", 0)
    assert "autoremat plan" in str(report)
    report.save(tmp_path / "plan.json")
    assert autoremat.load_plan(tmp_path / "plan.json") == report


@pytest.mark.parametrize("name", kit.PLANS)
def test_a_stored_graph_is_solved(name):
    problem, budget = (
        planner.load_graph(FIXTURES / f"graph-{name}.json"),
        stored_plan(name)["budget"],
    )
    solution = planner.solve(problem, budget, time_limit=0.5)
    assert planner.simulate(problem, solution.schedule).peak == solution.peak <= budget


@pytest.mark.parametrize("name", ["tiles", "recipe", "offload"])
def test_a_pickled_model_trains(name):
    assert_trains(unpickled(f"model-{name}"), name)


def test_a_pickled_model_with_a_plan_still_offloads():
    report = assert_trains(unpickled("model-offload-plan"), "offload")
    assert report.solves == 0 and report.host_peak > 0


def test_a_pickled_step_goes_on_training():
    step, plain = unpickled("step"), build(Stack)
    optimizer, losses = released_kit.adamw(plain), []
    for _ in range(4):
        losses.append(kit.squared(plain))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    # The first step was taken before pickling, and another processor may round it differently.
    torch.testing.assert_close([step(kit.X) for _ in range(3)], losses[1:], **CLOSE)
    report = autoremat.report(step)
    assert meter.peak(lambda: step(kit.X)) <= report.budget < report.unplanned_peak


def test_a_pickled_report_of_a_step_on_the_tape(tmp_path):
    saved = unpickled("report-tape")
    report, stored = saved["report"], json.loads(saved["json"])
    assert [getattr(report, key) for key in FIGURES] == [stored[key] for key in FIGURES]
    assert [list(pair) for pair in report.opaque] == stored["opaque"] != []
    assert "autoremat plan" in str(report) and report.explain("Scalar.layers.1")
    (tmp_path / "plan.json").write_text(saved["json"])
    assert autoremat.load_plan(tmp_path / "plan.json") == report


def test_a_pickled_offload():
    offload = unpickled("offload")
    assert offload == autoremat.Offload(host="64GiB", folder="scratch")
    assert offload.nbytes == 64 << 30


def assert_took_two_steps(model):
    """Of SGD at a rate of 0.1, under the pickled callbacks' budget."""
    plain = build(Scalar)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    for _ in range(2):
        plain(kit.X).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_same(dict(enumerate(model.parameters())), dict(enumerate(plain.parameters())))
    report = autoremat.report(model)
    assert report.predicted_peak <= report.budget == CALLBACK_BUDGET < report.unplanned_peak


def test_a_pickled_callback_runs_in_trainer(tmp_path, monkeypatch):
    hf = pytest.importorskip("transformers")
    state = pytest.importorskip("accelerate.state").AcceleratorState

    class Model(Scalar):
        def forward(self, x):
            return {"loss": super().forward(x)}

    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    model, callback = build(Model), unpickled("callback-trainer")
    assert isinstance(callback, autoremat.integrations.TrainerCallback)
    settings = hf.TrainingArguments(
        tmp_path, max_steps=2, optim="sgd", learning_rate=0.1, lr_scheduler_type="constant",
        max_grad_norm=0, per_device_train_batch_size=1, use_cpu=True, save_strategy="no",
        report_to=[], disable_tqdm=True,
    )  # fmt: skip
    data = {"train_dataset": [{"x": kit.X}] * 2, "data_collator": lambda rows: rows[0]}
    try:
        hf.Trainer(model, settings, callbacks=[callback], **data).train()
    finally:
        state._reset_state(reset_partial_state=True)
    assert_took_two_steps(model)


@pytest.mark.filterwarnings("ignore:::lightning")
def test_a_pickled_callback_runs_in_lightning(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Scalar()

        def training_step(self, x):
            return self.model(x)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    module, callback = build(Module), unpickled("callback-lightning")
    assert isinstance(callback, autoremat.integrations.LightningCallback)
    trainer = lightning.Trainer(
        accelerator="cpu", max_steps=2, callbacks=[callback], default_root_dir=tmp_path,
        logger=False, enable_checkpointing=False, enable_progress_bar=False,
        enable_model_summary=False,
    )  # fmt: skip
    trainer.fit(module, torch.utils.data.DataLoader([kit.X] * 2, batch_size=None))
    assert_took_two_steps(module)


def test_a_stored_checkpoint_with_checksums_loads():
    path, training = FIXTURES / "checkpoint", released_kit.Training(seed=2)
    assert json.loads((path / "autoremat.json").read_text())["version"] == 2
    assert load_checkpoint(path, training.model, training.layout, **training.state) == 1
    assert_same(training.facts(), unpickled("checkpoint-facts"))
    training.step()
    assert training.scheduler.last_epoch == 2
