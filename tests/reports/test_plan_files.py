"""fixtures/plan-v1.json is what version 1 wrote. Every later release must open it as it is."""

import dataclasses
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import report_kit as kit

import autoremat
from autoremat.planner import load_graph, solve
from autoremat.planning import stored
from autoremat.planning.constraints import Candidate

import helpers
import models

V1 = kit.FIXTURES / "plan-v1.json"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "plan.json"


def test_the_whole_json():
    assert kit.example().to_json() + "\n" == V1.read_text(encoding="utf-8")


def test_the_schema_names_every_key():
    def keys(value):
        if isinstance(value, dict):
            for key, inner in value.items():
                yield from () if key.isdigit() else (key,)
                yield from () if key == "reruns" else keys(inner)
        elif isinstance(value, list):
            for inner in value:
                yield from keys(inner)

    manual = (Path(__file__).parents[2] / "docs" / "reports.md").read_text(encoding="utf-8")
    assert {key for key in keys(json.loads(V1.read_text())) if f"`{key}`" not in manual} == set()


def test_version_1_opens_and_does_all_that_a_fresh_report_does(tmp_path):
    loaded, fresh = autoremat.load_plan(V1), kit.example()
    assert loaded == fresh and str(loaded) == str(fresh)
    assert loaded.explain("") == fresh.explain("") and loaded.to_json() == fresh.to_json()
    assert "same decision" in loaded.diff(fresh)
    loaded.save_graph(tmp_path / "graph.json")
    assert solve(load_graph(tmp_path / "graph.json"), loaded.budget).peak <= loaded.budget
    with pytest.raises(RuntimeError, match=r"optimize\(plan=\)"):
        loaded.fx_code()


def test_a_variant_and_odd_names_survive(path):
    graph = kit.graph(family='"\\\n\udc80\U0001f600', picks=True)
    graph = dataclasses.replace(graph, traced=kit.graph(layers=5), variant=("loss:512",))
    report = kit.plan(graph, lambda module: module.endswith("act"))
    report.save(path)
    loaded = autoremat.load_plan(path)
    assert loaded == report and loaded._variant == ("loss:512",) and str(loaded) == str(report)
    solution = stored.solution_for(
        loaded, Candidate(SimpleNamespace(graph=graph, problem=graph.problem)), None
    )
    assert solution.lower_bound == pytest.approx(0.9 * solution.added_cost)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_like_a_clean_one(path, encoding):
    path.write_bytes(V1.read_text().replace("\n", "\r\n").encode(encoding))
    assert autoremat.load_plan(path) == kit.example()


@pytest.mark.parametrize("share", [0, 0.01, 0.3, 0.9, 0.9999])
def test_a_truncated_file(path, share):
    text = V1.read_text().rstrip()
    path.write_text(text[: int(len(text) * share)])
    with pytest.raises(ValueError, match=r"plan\.json' is cut short \(.*line \d+ column \d+"):
        autoremat.load_plan(path)


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ("version", 5, "version 5, newer than this release's 4. Upgrade"),
        ("format", "autoremat-graph", "is not an autoremat plan"),
        ("budget", "6GiB", "invalid at budget"),
        ("budget", -1, "budget cannot be -1"),
        ("overhead", float("nan"), "overhead"),
        ("memory", [], "invalid at memory"),
        ("graph.schedule", [0, 1], "damaged: the schedule leaves out"),
        ("graph.schedule.0", 9999, "operator 9999, which does not exist"),
        ("graph.op_places.3", 9999, "op_places holds a number that is out of range"),
        ("graph.labels", [], "a label for each storage"),
        ("graph.unplanned.held", [], "invalid at graph.unplanned"),
        ("graph.unplanned.held.0", -1, "invalid at graph.unplanned.held.0"),
        ("graph.checkpointing.overhead", float("inf"), "invalid at graph.checkpointing"),
        ("graph.problem.ops.1.reads", [2], "has a cycle"),
    ],
)
def test_a_damaged_file_is_refused_with_the_place(path, place, value, message):
    document = holder = json.loads(V1.read_text())
    *parents, last = (int(key) if key.isdigit() else key for key in place.split("."))
    for key in parents:
        holder = holder[key]
    holder[last] = value
    path.write_text(json.dumps(document))
    with pytest.raises(ValueError, match=re.escape(message)):
        autoremat.load_plan(path)


def test_a_huge_file_is_refused_unread(path):
    with path.open("wb") as file:
        file.truncate(2 << 30)
    with pytest.raises(ValueError, match=r"too large to be a plan: it has 2\.00 GiB"):
        autoremat.load_plan(path)


def test_saving_names_a_bad_path_and_follows_a_link(tmp_path, path):
    with pytest.raises(FileNotFoundError, match=r"plan\.json': its folder does not exist"):
        kit.example().save(tmp_path / "absent" / "plan.json")
    with pytest.raises(IsADirectoryError):
        kit.example().save(tmp_path)
    path.symlink_to(tmp_path / "real.json")
    kit.example().save(path)
    assert path.is_symlink() and autoremat.load_plan(tmp_path / "real.json") == kit.example()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, inputs = models.mlp(dropout=0.1)
    path = tmp_path_factory.mktemp("plans") / "mlp.json"
    autoremat.plan(model, "60%", inputs, exact=True, time_limit=helpers.QUICK).save(path)
    return path


def test_a_saved_plan_trains_with_no_solve(saved):
    report, _ = helpers.check(*models.mlp(dropout=0.1), "60%", plan=saved)
    assert report.solves == 0 and report._schedule == autoremat.load_plan(saved)._schedule
    assert any(layer.reruns for layer in report.layers)


def test_a_saved_variant_is_built_again(path):
    model, inputs = models.llama(layers=1, vocab_size=2048)
    options = {"outputs": ["loss"], "time_limit": helpers.QUICK}
    autoremat.plan(model, "40%", inputs, **options).save(path)
    assert autoremat.verify(autoremat.optimize(model, "40%", plan=path, **options), inputs)
    report = autoremat.report(model)
    assert report.solves == 0 and "fused: " in str(report)
    for other, given in (models.mlp(), models.llama(layers=2, vocab_size=2048)):
        with pytest.raises(ValueError, match="for another model"):
            autoremat.optimize(other, "40%", example_inputs=given, plan=path)


@pytest.mark.parametrize(
    ("options", "budget", "message"),
    [
        ({"depth": 5}, "60%", "for another model or mode: it has .* operators"),
        ({"dropout": 0.0}, "60%", "first differ at .* in 0.2"),
        ({"width": 48}, "60%", "for another model or batch: .* made 32768 bytes and here makes"),
        ({}, "45%", "peaks at .* above the budget"),
    ],
)
def test_a_plan_that_does_not_apply_is_refused(saved, options, budget, message):
    model, inputs = models.mlp(**{"dropout": 0.1} | options)
    with pytest.raises(ValueError, match=message):
        autoremat.optimize(model, budget, example_inputs=inputs, exact=True, plan=saved)
    assert "forward" not in vars(model)
