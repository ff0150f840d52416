"""Wrote `fixtures/` with release 0.1.0 (commit 3220d4f) on torch 2.14.1.

    PYTHONPATH=CHECKOUT python tests/released/write_fixtures.py CHECKOUT FOLDER

The files are what users hold, so they are never written again. A later release adds its own.
"""

import json
import sys
from pathlib import Path

import released_kit as kit
import torch
from click.testing import CliRunner

import autoremat
from autoremat import distributed, planner
from autoremat.cli import main
from autoremat.kernels import ops

QUICK = {"time_limit": 1}
X = kit.batch(kit.Stack)


def run(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def raised(work):
    try:
        work()
    except Exception as error:
        return error
    raise AssertionError("nothing was raised")


def write_plans(folder):
    reports = {}
    for name, (kind, budget, options) in kit.PLANS.items():
        model = autoremat.optimize(kit.build(kind), budget, **options, **QUICK)
        kit.squared(model, kit.batch(kind)).backward()
        reports[name] = autoremat.report(model)
    for name, early in (("step", False), ("step-early", True)):
        step = compiled(update_in_backward=early)
        step(X)
        reports[name] = autoremat.report(step)
        torch.save(step, folder / f"{name}.pt")
    assert reports["head"]._variant and reports["masks"]._variant
    for name, report in reports.items():
        report.save(folder / f"plan-{name}.json")
    for name in ("plain", "outside-loss", "step-early"):
        reports[name].save_graph(folder / f"graph-{name}.json")
    head = reports["head"]
    head.explain("head")
    torch.save({"report": head, "text": str(head)}, folder / "report.pt")


def compiled(**options):
    model = kit.build(kit.Stack)
    options |= {"loss_fn": kit.squared, "optimizer": kit.adamw(model), "exact": True}
    return autoremat.compile_step(model, "70%", **options, **QUICK)


def write_models(folder):
    def optimized(budget, kind=kit.Scalar, **options):
        return autoremat.optimize(kit.build(kind), budget, exact=True, **options, **QUICK)

    model = optimized("60%")
    torch.save(model, folder / "model-fresh.pt")
    model(X).backward()
    model.zero_grad()
    torch.save(model, folder / "model-stepped.pt")
    layout = distributed.PipelineLayout(layers=4, pp=2)
    policy = autoremat.Policy(recompute_method="block", recompute_num_layers=1, pipeline=layout)
    torch.save(optimized(None, policy=policy), folder / "model-policy.pt")
    torch.save(optimized(autoremat.Budget(total="300KiB")), folder / "model-total.pt")
    model = optimized("70%", kit.Stack, plan=folder / "plan-outside-loss.json")
    kit.squared(model, X).backward()
    model.zero_grad()
    torch.save(model, folder / "model-plan.pt")
    # What a library keeps when it unbinds `forward` in order to wrap it.
    model = optimized("60%")
    torch.save((model, model.forward.__func__), folder / "unbound.pt")


class Untraceable(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).sum() * int(super().forward(x).argmax())


def write_values(folder):
    problem = planner.load_graph(folder / "graph-plain.json")
    budget = autoremat.load_plan(folder / "plan-plain.json").budget
    solution = planner.solve(problem, budget, **QUICK)
    assert problem.outline
    model, policy = kit.build(kit.Scalar), autoremat.Policy(recompute="layers.1")
    values = {
        "Budget": autoremat.Budget(total="24GiB"),
        "Hardware": autoremat.Hardware(flops=1e14, bandwidth=1e12, memory=1 << 34),
        "Policy": autoremat.Policy(keep=torch.nn.Linear, recompute_modules=["mlp"]),
        "PipelineLayout": distributed.PipelineLayout(layers=12, pp=2, vpp=2, method="layer"),
        "Problem": problem,
        "Solution": solution,
        "Simulation": planner.simulate(problem, solution.schedule),
        "Comparison": autoremat.compare(model, (X,), policy, hardware="a100", **QUICK),
        "BudgetError": raised(lambda: autoremat.plan(model, "1KiB", (X,), exact=True, **QUICK)),
        "CaptureError": raised(lambda: autoremat.plan(Untraceable(kit.WIDTH, 2), "min", (X,))),
        "InfeasibleError": raised(lambda: planner.solve(problem, 1, **QUICK)),
        "CheckpointError": raised(
            lambda: distributed.load_checkpoint("absent", model, kit.Training.layout)
        ),
        "FileError": raised(lambda: planner.load_graph(folder / "plan-plain.json")),
        "Verification": autoremat.verify(autoremat.optimize(model, "60%", exact=True), (X,)),
    }
    assert all(type(value).__name__ == name for name, value in values.items())
    torch.save({name: (value, str(value)) for name, value in values.items()}, folder / "values.pt")


def write_checkpoints(folder):
    training = kit.Training(seed=1)
    training.step()
    first = folder / "checkpoint-distributed"
    distributed.save_checkpoint(first, training.model, training.layout, step=1, **training.state)
    torch.save(training.facts(), folder / "checkpoint-facts.pt")
    convert = ("checkpoint", "convert", first)
    run(*convert, folder / "checkpoint-ranks", "--pp", 2, "--vpp", 2, "--format", "ranks")
    run(*convert, folder / "checkpoint-merged.pt", "--format", "merged")


def write_listing(folder):
    modules = (autoremat, distributed, planner)
    names = [f"{module.__name__}:{name}" for module in modules for name in module.__all__]
    names += ["autoremat.kernels.dispatch:KernelWarning"]
    names += [f"{ops.__name__}:{name}" for name in ("unavailable", "uses_triton")]
    homes = {name: kit.resolve(name) for name in names}
    operators = [getattr(torch.ops.autoremat, name) for name in torch.ops.autoremat]
    listing = {
        "names": {name: kit.describe(value) for name, value in homes.items()},
        "homes": {name: f"{v.__module__}:{v.__qualname__}" for name, v in homes.items()},
        "operators": {op.__name__: str(op.default._schema) for op in operators},
        "commands": kit.flags(main),
    }
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in listing.items())
    (folder / "listing.json").write_text("{" + ",\n".join(lines) + "}\n")
    for name in kit.COMMANDS:
        (folder / f"cli-{name}.json").write_text(run(*kit.command_line(name)))


if __name__ == "__main__":
    checkout, folder = map(Path, sys.argv[1:])
    assert Path(autoremat.__file__).is_relative_to(checkout.resolve()), autoremat.__file__
    torch.set_num_threads(1)
    for write in (write_plans, write_models, write_values, write_checkpoints, write_listing):
        write(folder)
