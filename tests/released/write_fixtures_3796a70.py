"""Wrote `fixtures/3796a70/` with commit 3796a70, on torch 2.14.1 and transformers 5.27.1.

    PYTHONPATH=CHECKOUT python tests/released/write_fixtures_3796a70.py CHECKOUT FOLDER

It covers what was added after `write_fixtures.py` ran. These files too are never written again.
Plans record source files' paths, so run a copy of this folder, and import torch, from neutral ones.
"""

import json
import sys
from pathlib import Path

import kit_3796a70 as kit
import released_kit
import torch
from released_kit import Scalar, Stack, build

import autoremat
from autoremat import distributed, integrations

QUICK = {"time_limit": 1}


def optimized(name, plan=None):
    kind, _, budget, options = kit.PLANS[name]
    return autoremat.optimize(build(kind), budget, plan=plan, **options, **QUICK)


def write_plans(folder):
    """Also pickles each model after its step, but for the Llama, whose class is not ours."""
    reports = {}
    for name, (_, loss_of, _, _) in kit.PLANS.items():
        model = optimized(name)
        loss_of(model).backward()
        model.zero_grad()
        report = reports[name] = autoremat.report(model)
        assert not report.opaque
        assert json.loads(report.to_json())["version"] == (3 if name == "offload" else 2)
        report.save(folder / f"plan-{name}.json")
        report.save_graph(folder / f"graph-{name}.json")
        if name != "llama":
            torch.save(model, folder / f"model-{name}.pt")
        if name == "recipe":
            assert type(model(kit.X)).__name__ == "Recipe"
    assert "in tiles of" in str(reports["tiles"]) and reports["offload"].host_peak
    torch.save(optimized("offload", reports["offload"]), folder / "model-offload-plan.pt")


def write_step(folder):
    model = build(Stack)
    options = {"loss_fn": kit.squared, "optimizer": released_kit.adamw(model), "exact": True}
    step = autoremat.compile_step(model, "70%", offload="1MiB", **options, **QUICK)
    step(kit.X)
    torch.save(step, folder / "step.pt")


def write_report(folder):
    model = build(Scalar)
    for _ in range(2):
        with autoremat.within("300KiB", exact=True, **QUICK) as block:
            model(kit.X).backward()
        model.zero_grad()
    report = autoremat.report(block)
    assert report.opaque and report.overhead > 0
    torch.save({"report": report, "json": report.to_json()}, folder / "report-tape.pt")


def write_values(folder):
    torch.save(autoremat.Offload(host="64GiB", folder="scratch"), folder / "offload.pt")
    for name in ("Trainer", "Lightning"):
        callback = getattr(integrations, f"{name}Callback")("300KiB", **kit.CALLBACK)
        torch.save(callback, folder / f"callback-{name.lower()}.pt")


def write_checkpoint(folder):
    training, path = released_kit.Training(seed=1), folder / "checkpoint"
    training.step()
    distributed.save_checkpoint(path, training.model, training.layout, step=1, **training.state)
    assert json.loads((path / "autoremat.json").read_text())["version"] == 2
    torch.save(training.facts(), folder / "checkpoint-facts.pt")


if __name__ == "__main__":
    checkout, folder = map(Path, sys.argv[1:])
    assert Path(autoremat.__file__).is_relative_to(checkout.resolve()), autoremat.__file__
    torch.set_num_threads(1)
    folder.mkdir(exist_ok=True)
    for write in (write_plans, write_step, write_report, write_values, write_checkpoint):
        write(folder)
