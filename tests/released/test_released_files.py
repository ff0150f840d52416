"""What release 0.1.0 stored must open, and train as plain PyTorch does."""

import json
import os
import subprocess
import sys

import pytest
import released_kit as kit
import torch
from click.testing import CliRunner
from released_kit import FIXTURES

import autoremat
from autoremat import planner
from autoremat.cli import main
from autoremat.distributed import PipelineLayout, load_checkpoint

import meter
from helpers import assert_same, outcome, peak

MODELS = ["model-fresh", "model-stepped", "model-policy", "model-total", "model-plan"]
STEPS = ["step", "step-early"]
CLOSE = {"rtol": 1e-4, "atol": 1e-6}


def unpickled(name):
    return torch.load(FIXTURES / f"{name}.pt", weights_only=False)


def assert_trains(model, **tolerance):
    kind = type(model)
    plain, x = kind(), kit.batch(kind)
    plain.load_state_dict(model.state_dict())

    def step(model):
        loss = kit.squared(model, x)
        loss.backward()
        return loss.detach()

    for seed in range(2):
        assert_same(outcome(model, step, seed), outcome(plain, step, seed), **tolerance)
    report = autoremat.report(model)
    assert peak(model, step) <= report.predicted_peak <= report.budget
    assert report.predicted_peak < report.unplanned_peak
    return report


def run(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_a_process_that_has_not_imported_autoremat_opens_every_pickle_and_trains():
    script = f"""
import sys, torch
from pathlib import Path
assert "autoremat" not in sys.modules
found = {{p.stem: torch.load(p, weights_only=False) for p in sorted(Path().glob("*.pt"))[::-1]}}
x = torch.ones(512, {kit.WIDTH})
found["step"](x)
found["model-policy"](x).backward()
print(*found, sys.modules["autoremat"].report(found["model-policy"]).overhead > 0)
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=FIXTURES,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert {*MODELS, *STEPS, "values", "report", "unbound", "True"} <= set(done.stdout.split())


@pytest.mark.parametrize("name", MODELS)
def test_a_pickled_model_trains(name):
    model = unpickled(name)
    report = assert_trains(model)
    assert report.solves == (0 if name == "model-plan" else 1)
    with pytest.raises(TypeError, match="DataParallel"):
        model._replicate_for_data_parallel()
    assert not any("forward" in vars(module) for module in autoremat.restore(model).modules())


def test_a_pickled_unbound_forward_runs_its_model():
    model, forward = unpickled("unbound")
    x = kit.batch(kit.Scalar)
    assert forward(model, x).equal(kit.build(kit.Scalar)(x))
    assert autoremat.report(model).overhead > 0


@pytest.mark.parametrize("name", STEPS)
def test_a_pickled_step_goes_on_training(name):
    step, x = unpickled(name), kit.batch(kit.Stack)
    plain = kit.build(kit.Stack)
    optimizer, losses = kit.adamw(plain), []
    for _ in range(4):
        losses.append(kit.squared(plain, x))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    # The first step was taken before pickling, and another processor may round it differently.
    torch.testing.assert_close([step(x) for _ in range(3)], losses[1:], **CLOSE)
    report = autoremat.report(step)
    assert meter.peak(lambda: step(x), "cpu") <= report.budget < report.unplanned_peak


def test_pickled_values_print_as_they_did_and_work():
    values = {name: value for name, (value, _) in unpickled("values").items()}
    for name, (value, text) in unpickled("values").items():
        assert type(value).__name__ == name
        if name not in ("Problem", "Solution", "Simulation", "Hardware"):  # These may gain fields.
            assert str(value) == text
        assert repr(value)
    assert values["Budget"] == autoremat.Budget(total="24GiB")
    assert values["Hardware"] == autoremat.Hardware(flops=1e14, bandwidth=1e12, memory=1 << 34)
    assert values["Policy"] == autoremat.Policy(keep=torch.nn.Linear, recompute_modules=["mlp"])
    assert values["PipelineLayout"] == PipelineLayout(layers=12, pp=2, vpp=2, method="layer")
    assert values["Verification"].ok and values["BudgetError"].minimum > 1024
    assert values["Comparison"][0].solver_plan.explain("layers.1")
    problem, solution = values["Problem"], values["Solution"]
    assert problem == planner.load_graph(FIXTURES / "graph-plain.json")
    assert planner.simulate(problem, solution.schedule).peak == solution.peak
    assert solution.peak == values["Simulation"].peak
    assert planner.solve(problem, solution.budget, time_limit=0.3).peak <= solution.budget


def test_a_pickled_report_with_a_variant(tmp_path):
    saved = unpickled("report")
    report = saved["report"]
    assert report == autoremat.load_plan(FIXTURES / "plan-head.json")
    assert "128 rows at a time" in saved["text"] and "128 rows at a time" in str(report)
    assert report.explain("head")
    report.save(tmp_path / "plan.json")
    assert autoremat.load_plan(tmp_path / "plan.json") == report
    model = autoremat.optimize(kit.build(kit.Head), "40%", plan=report)
    assert assert_trains(model, **CLOSE).solves == 0


@pytest.mark.parametrize("name", kit.PLANS)
def test_a_stored_plan_runs_in_place_of_a_solve(name):
    kind, budget, options = kit.PLANS[name]
    path = FIXTURES / f"plan-{name}.json"
    model = autoremat.optimize(kit.build(kind), budget, plan=path, **options)
    report = assert_trains(model, **({} if options.get("exact") else CLOSE))
    changes = report.diff(autoremat.load_plan(path)).rpartition("\n\n")[2].splitlines()
    assert report.solves == 0
    if name == "head":  # The stored plan makes a choice twice.
        assert [line.split()[:3] for line in changes[1:]] == [["argmax", "kept", "freed"]]
    else:
        assert "same decision" in changes[-1]


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*plan*.json")), ids=lambda path: path.stem)
def test_a_stored_plan_keeps_its_figures(path, tmp_path):
    stored, report = json.loads(path.read_text()), autoremat.load_plan(path)
    again = json.loads(report.to_json())
    for key in stored.keys() - {"version", "graph"}:
        assert_holds(again[key], stored[key], key)
    assert run("show", path).strip() == str(report).strip()
    report.save_graph(tmp_path / "graph.json")
    solution = planner.solve(
        planner.load_graph(tmp_path / "graph.json"), report.budget, time_limit=0.2
    )
    assert solution.peak <= report.budget


@pytest.mark.parametrize("name", ["plain", "outside-loss", "step-early"])
def test_a_stored_graph_is_solved(name):
    problem = planner.load_graph(FIXTURES / f"graph-{name}.json")
    plan = json.loads((FIXTURES / f"plan-{name}.json").read_text())
    assert planner.simulate(problem, plan["graph"]["schedule"]).peak == plan["predicted_peak"]
    solution = planner.solve(problem, plan["budget"], time_limit=0.2)
    assert planner.simulate(problem, solution.schedule).peak == solution.peak <= plan["budget"]


def assert_holds(now, then, place, same=lambda now, then: now == then):
    """`now` may have more keys."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert key in now, f"{place}.{key} is gone"
            assert_holds(now[key], value, f"{place}.{key}", same)
    elif isinstance(then, list):
        assert same(len(now), len(then)), place
        for pair in zip(now, then, strict=False):
            assert_holds(*pair, place, same)
    else:
        assert same(now, then), f"{place} was {then!r}, and is {now!r}"


@pytest.mark.parametrize("name", kit.COMMANDS)
def test_the_command_line_still_prints_every_key(name):
    then = json.loads((FIXTURES / f"cli-{name}.json").read_text())
    now = json.loads(run(*kit.command_line(name)))
    assert now["format"] == then["format"]
    # Reruns are listed by operator, so their keys depend on the plan.
    then.pop("reruns", None)
    assert_holds(now, then, name, lambda a, b: None in (a, b) or type(a) is type(b))


@pytest.mark.parametrize("route", ["as it is", "converted", "from ranks"])
def test_a_stored_checkpoint_loads(route, tmp_path):
    path = FIXTURES / ("checkpoint-ranks" if route == "from ranks" else "checkpoint-distributed")
    assert "4 layers" in run("checkpoint", "inspect", path)
    if route != "as it is":
        run("checkpoint", "convert", path, tmp_path / "new", "--pp", 1, "--format", "distributed")
        path = tmp_path / "new"
    training = kit.Training(seed=2)
    assert load_checkpoint(path, training.model, training.layout, **training.state) == 1
    assert_same(training.facts(), unpickled("checkpoint-facts"))
    training.step()
    assert training.scheduler.last_epoch == 2


def test_a_stored_merged_file_loads(tmp_path):
    merged, training = FIXTURES / "checkpoint-merged.pt", kit.Training(seed=2)
    run("checkpoint", "convert", merged, tmp_path / "new", "--pp", 2, "--format", "distributed")
    load_checkpoint(tmp_path / "new", training.model, training.layout)
    assert_same(training.facts()["model"], unpickled("checkpoint-facts")["model"])
    assert_same(torch.load(merged, weights_only=True), training.facts()["model"])


def test_a_plan_whose_span_used_to_end_at_a_dropout_keeps_its_tiles():
    nn = torch.nn
    model = nn.Sequential(nn.Linear(8, 1024), nn.GELU(), nn.Dropout(0.1), nn.Linear(1024, 8))
    path = FIXTURES / "plan-tiles-dropout.json"
    autoremat.optimize(model, "16MiB", example_inputs=torch.randn(512, 8), plan=path)
    report, stored = autoremat.report(model), autoremat.load_plan(path)
    assert report._variant == stored._variant and report.predicted_peak < stored.predicted_peak
    with pytest.raises(ValueError, match="is for another model"):
        autoremat.optimize(model, "16MiB", example_inputs=torch.randn(256, 8), plan=path)
