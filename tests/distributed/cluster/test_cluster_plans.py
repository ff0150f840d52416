"""`plan(mesh=)`, which needs no process group."""

from unittest import mock

import pytest
import torch
from parallel_kit import Transformer
from torch import nn

import autoremat
from autoremat.distributed.ranks.setting import RankSetting

IDS = torch.zeros(8, 4096, dtype=torch.long)
MESH = {"dp": 2, "tp": 4, "pp": 2}


def planned(budget, mesh, model=None, **options):
    with torch.device("meta"):
        model = model or Transformer(4, dropout=0.0)
    settings = {"hardware": "h100", "exact": True, "time_limit": 0.5}
    return autoremat.plan(model, budget, (IDS, IDS), mesh=mesh, **settings | options)


def test_each_stage_is_planned_and_the_model_is_left_whole():
    with torch.device("meta"):
        model = Transformer(4, dropout=0.0)
    before = {name: (p, p.shape) for name, p in model.named_parameters()}
    last = planned("100%", MESH, model, stage=1)
    report = planned(last.unplanned_peak, MESH, model)
    assert report.estimated and report.predicted_peak <= report.budget < report.unplanned_peak
    assert last.overhead == 0 < report.overhead
    assert "a rank of stage 0" in str(report) and "added time 0.0%" in report.notes[-1]
    assert "resharded: all_reduce" in str(report) and not torch.distributed.is_initialized()
    assert before == {name: (p, p.shape) for name, p in model.named_parameters()}


def test_a_total_budget_counts_only_the_ranks_share_of_weights_and_optimizer_state():
    model = Transformer(1)
    options = {"optimizer": torch.optim.AdamW(model.parameters()), "hardware": None}
    inputs, budget = (IDS[:1, :8], IDS[:1, :8]), autoremat.Budget(total=1 << 30)
    held = [
        (1 << 30) - autoremat.plan(model, budget, inputs, mesh={"dp": dp}, **options).budget
        for dp in (1, 4)
    ]
    assert held[0] == pytest.approx(3 * sum(p.nbytes for p in model.parameters()), rel=0.01)
    assert held[1] == pytest.approx(held[0] / 4, rel=0.01)


def test_reshard_nodes_add_less_time_than_the_best_plan_without_them():
    with torch.device("meta"):
        model = Transformer(6, dropout=0.0)
    ours = planned("30%", {"tp": 4}, model, hardware="l40s")  # Its collectives cross PCIe.
    with mock.patch.object(RankSetting, "stash_finders", return_value=[]):
        without = planned("30%", {"tp": 4}, model, hardware="l40s")
    assert "gathered from 1/4" in str(ours) and "gathered from" not in str(without)
    assert ours.overhead < without.lower_bound


@pytest.mark.parametrize(
    ("mesh", "options", "message"),
    [
        ((8, 4), {}, "names the size of each dimension"),
        (None, {"stage": 0}, "stage= needs it too"),
        ({"ep": 2}, {}, "has the dimension 'ep'"),
        ({"tp": 0}, {}, "tp must be an integer of 1 or more"),
        ({"tp": 3}, {}, "does not divide"),
        ({"pp": 5}, {}, "more than the 4 layers"),
        ({"pp": 2}, {"stage": 2}, "from 0 to 1"),
        ({"tp": 2}, {"model": nn.Sequential(nn.Conv1d(1, 1, 1))}, "no nn.Linear"),
    ],
)
def test_a_bad_mesh_is_explained(mesh, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        planned("50%", mesh, **options)
