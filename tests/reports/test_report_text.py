import collections
import copy
import dataclasses
import html.parser
import json
import pickle
import random
import re
from decimal import Decimal

import pytest
import report_kit as kit
import torch
from torch import nn

import autoremat
from autoremat import reports
from autoremat.planner import Solution, simulate, solve

import helpers
import models

ODD = "a[bold]:smile:<b>&\x1b[2J\n\udc80\u6a21\u578b"


def expected(name):
    return (kit.FIXTURES / name).read_text(encoding="utf-8").rstrip("\n")


def tables(text):
    """The rows of each table that has a total, as cells."""
    found = (
        [re.split(r"\s{2,}", line.strip()) for line in t.split("\n")] for t in text.split("\n\n")
    )
    return [rows[1:] for rows in found if rows[-1][0] == "total"]


def assert_adds_up(report):
    found = tables(str(report))
    assert len(found) == 3
    for *rows, total in found:
        for column in range(1, len(total) if len(total) == 4 else 2):
            figure, unit = re.fullmatch(r"(-?[\d.]+)(.*)", total[column]).groups()
            cells = [row[column].removesuffix(unit) for row in rows if row[column] != "-"]
            assert sum(map(Decimal, cells)) == Decimal(figure)


def test_the_whole_text():
    assert str(kit.example()) == repr(kit.example()) == expected("report.txt")


def test_the_whole_explanation():
    explanation = kit.example().explain("layers.0")
    assert explanation == repr(explanation) == expected("explain.txt")


def test_the_whole_difference():
    other = kit.plan(kit.graph(picks=True), lambda module: module.endswith("norm"))
    assert kit.example().diff(other) == expected("diff.txt")
    assert "same decision for every tensor" in other.diff(other)
    assert "absent" in other.diff(kit.plan(kit.graph(layers=5), lambda module: False))
    with pytest.raises(TypeError, match="load_plan"):
        other.diff("plan.json")


def test_layers_that_do_the_same_share_a_row():
    early = {f"model.layers.{index}.act" for index in range(18)}
    text = str(kit.plan(kit.graph(32, "model.layers"), early.__contains__))
    assert "model.layers 0-17" in text and "model.layers 18-31" in text


@pytest.mark.parametrize("layers", [1, 7, 80, 600])
def test_any_plan_fits_on_a_screen_and_adds_up(layers):
    rng = random.Random(layers)
    report = kit.plan(kit.graph(layers), lambda m: m.startswith("layers") and rng.random() < 0.4)
    lines = str(report).split("\n")
    assert len(lines) <= 40 and max(map(len, lines)) <= 100
    assert_adds_up(report)


def test_a_faster_variant_is_timed_against_the_models_own_graph():
    traced, fused = kit.graph(layers=5), kit.graph(layers=4, picks=True)
    graph = dataclasses.replace(fused, traced=traced, variant=("fused",))
    report = kit.plan(graph, lambda module: module.endswith("act"))
    figures = report.overhead, report.lower_bound, report.saving
    assert figures == pytest.approx((4 / 232, 3.6 / 232, (232 - 192) / 232))
    assert report.unplanned_peak == traced.unplanned.peak
    assert re.search(r"saved time +17.2%  step time 0.84 of plain", str(report))
    assert_adds_up(report)

    plain, same = reports.on_one_scale([kit.plan(traced, lambda module: False), report])
    assert same == report and plain.overhead == plain.lower_bound == plain.saving == report.saving
    assert_adds_up(plain)


def test_a_slower_variant_adds_its_time():
    graph = dataclasses.replace(kit.graph(layers=5), traced=kit.graph(layers=4))
    report = kit.plan(graph, lambda module: False)
    assert (report.overhead, report.saving) == pytest.approx((40 / 192, 0))
    assert re.search(r"\(changed operators\) .* 20.8%", str(report))


@pytest.mark.parametrize(("peak", "activations"), [(30, 30), (200, 188)])
def test_a_compiled_or_pipelined_peak_still_adds_up(peak, activations):
    report = dataclasses.replace(kit.example(), predicted_peak=peak * kit.MIB)
    assert_adds_up(report)
    assert round(json.loads(report.to_json())["memory"]["activations"] / kit.MIB) == activations


def test_an_estimate_says_whether_the_gpu_holds_it_all():
    report = dataclasses.replace(kit.example(), estimated=True, device="rtx4090", _weights=12 << 30)
    assert "50% of this GPU's 24.00 GiB" in str(report) and "NOT FIT" not in str(report)
    assert "does NOT FIT one rtx4090" in str(dataclasses.replace(report, _optimizer=24 << 30))
    assert "GPU's" not in str(dataclasses.replace(report, device="custom GPU"))


@pytest.mark.parametrize(
    "module", ["layers.1.norm", "layers.1.up", "layers.2.act", "layers.2.down"]
)
def test_the_other_choice_costs_what_making_it_would(module):
    graph = kit.graph()
    base = {"layers.1.up", "layers.2.act", "layers.2.norm"}
    this, other = (kit.plan(graph, names.__contains__) for names in (base, base ^ {module}))
    tensor = next(t for t in json.loads(this.to_json())["tensors"] if t["module"] == module)
    change = abs(other.overhead - this.overhead) * graph.problem.step_cost
    assert tensor["seconds_to_switch"] == pytest.approx(change)


def test_explain_takes_globs_and_suggests_names():
    report = kit.example()
    assert report.explain("layers.*.act").startswith("layers.*.act: 4 tensors, 8.0 MiB kept")
    assert report.explain("") == report.explain("(model)")
    with pytest.raises(ValueError, match=r"'layer\.3'.*Did you mean 'layers\.3'"):
        report.explain("layer.3")


def test_names_stay_text():
    report = kit.plan(kit.graph(family=ODD), lambda module: module.endswith("act"))
    report = dataclasses.replace(report, notes=(ODD,), device=ODD)
    other = kit.plan(kit.graph(family=ODD), lambda module: False)
    shown = "a[bold]:smile:<b>&\\x1b[2J\\n\\udc80\u6a21\u578b"
    for view in (report, report.explain(""), report.diff(other)):
        assert f"{shown}.0" in str(view) or f"{shown} 0-3" in str(view)
        assert all(line.isprintable() for line in str(view).split("\n"))
        tags, texts = [], []
        parser = html.parser.HTMLParser()
        parser.handle_starttag, parser.handle_data = (
            lambda tag, _, t=tags: t.append(tag),
            texts.append,
        )
        parser.feed(view._repr_html_())
        assert "table" in tags and "b" not in tags and shown in "".join(texts)


def test_describing_leaves_the_details_for_later():
    graph = kit.graph()
    report = reports.describe(graph, solve(graph.problem, 60 * kit.MIB), "cpu")
    assert {"record", "layers", "tensors"}.isdisjoint(vars(report._ledger))
    assert report.predicted_peak == simulate(graph.problem, report._schedule).peak


def test_a_step_with_nothing_to_report():
    graph = kit.graph(layers=0)
    ops = tuple(dataclasses.replace(op, cost=0.0) for op in graph.problem.ops)
    problem = dataclasses.replace(graph.problem, ops=ops)
    graph = dataclasses.replace(graph, problem=problem, eager=problem)
    report = reports.describe(graph, Solution.of(problem, tuple(range(len(ops))), None), "cpu")
    assert "checkpointing" not in str(report)
    assert_adds_up(report)


@pytest.fixture(scope="module")
def llama():
    model, inputs = models.llama()
    plain, optimizer = copy.deepcopy(model), torch.optim.AdamW(model.parameters())
    options = {"exact": True, "time_limit": helpers.QUICK, "optimizer": optimizer}
    autoremat.optimize(model, "50%", example_inputs=inputs, **options)
    return autoremat.report(model), plain, inputs


def test_a_real_model_accounts_for_the_whole_device(llama):
    report, model, _ = llama
    memory = json.loads(report.to_json())["memory"]
    weights = sum(weight.nbytes for weight in model.parameters())
    assert memory["weights"] == weights + sum(buffer.nbytes for buffer in model.buffers())
    assert memory["optimizer_state"] == pytest.approx(2 * weights, rel=0.01)
    assert (
        memory["gradients"] + memory["activations"] + memory["workspace"] == report.predicted_peak
    )
    assert re.search(r"f32\[256, 88\] +88.0 KiB +modeling_llama.py:\d+", report.explain("*.mlp"))
    assert_adds_up(report)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_block_checkpointing_is_marked_where_it_really_peaks(llama):
    report, model, inputs = llama
    model.gradient_checkpointing_enable({"use_reentrant": False})
    measured = helpers.peak(model, lambda m: (output := m(**inputs), output.loss.backward()))
    marked = json.loads(report.to_json())["graph"]["checkpointing"]["peak"]
    assert marked == pytest.approx(measured, rel=0.1)


def test_the_fx_code_holds_the_reruns(llama):
    report = llama[0]
    code = report.fx_code()
    compile(code, "fx_code", "exec")
    # Which operators rerun depends on measured times, but the code must hold each of them.
    again = collections.Counter[str]()
    for layer in report.layers:
        again.update(dict(layer.reruns))
    first = collections.Counter(op.name for op in report._problem.ops)
    assert again and first["silu"] == 4
    for name in {"silu", *again}:
        called = re.findall(rf"\w\.{name.rstrip('_')}_?[.(]", code)
        assert len(called) == sum((first + again)[name.rstrip("_") + end] for end in ("", "_"))
    copied = pickle.loads(pickle.dumps(report))
    assert copied == report and str(copied) == str(report)
    with pytest.raises(RuntimeError, match="no FX code"):
        copied.fx_code()


class Branching(nn.Module):
    def forward(self, x):
        return models.to_the_tape(x).tanh()


@pytest.mark.filterwarnings("ignore:autoremat cannot trace")
def test_a_model_on_the_tape_has_a_full_report(tmp_path):
    model, inputs = models.mlp(depth=3)
    model.insert(1, Branching())
    report = autoremat.report(autoremat.optimize(model, "100%", example_inputs=inputs))
    assert "not traced: layer 1, because" in str(report)
    with pytest.raises(RuntimeError, match="runs on the tape"):
        report.fx_code()
    assert "gelu" in report.explain("2")
    assert_adds_up(report)
    report.save(tmp_path / "plan.json")
    assert str(autoremat.load_plan(tmp_path / "plan.json")) == str(report)
