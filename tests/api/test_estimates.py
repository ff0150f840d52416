"""`plan`, `frontier` and `max_batch_size`."""

import copy
import itertools

import pytest
import torch
import transformers as hf
from torch import nn

import autoremat

from helpers import QUICK, assert_same, check, peak


def network():
    torch.manual_seed(0)
    layers = [(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Dropout()) for _ in range(8)]
    return nn.Sequential(*itertools.chain(*layers))


def meta_llama(layers=4):
    config = hf.LlamaConfig(
        vocab_size=4096, hidden_size=1024, intermediate_size=2816, num_hidden_layers=layers,
        num_attention_heads=8, use_cache=False,
    )  # fmt: skip
    with torch.device("meta"):
        ids = torch.zeros(8, 2048, dtype=torch.long)
        return hf.LlamaForCausalLM(config).bfloat16(), {"input_ids": ids, "labels": ids}


def test_plan_changes_nothing_and_is_what_optimize_does():
    model, inputs = network(), (torch.randn(512, 32),)
    before = {**copy.deepcopy(model.state_dict()), "generator": torch.get_rng_state()}
    planned = autoremat.plan(model, "50%", inputs, exact=True, time_limit=QUICK)
    assert_same({**model.state_dict(), "generator": torch.get_rng_state()}, before)
    assert "forward" not in vars(model)
    assert not planned.estimated
    report, _ = check(model, inputs, "50%")
    assert (report.predicted_peak, report.overhead) == (planned.predicted_peak, planned.overhead)


def test_an_estimate_uses_cudas_operators_and_says_that_it_is_one():
    model, inputs = meta_llama()
    report = autoremat.plan(model, "60%", inputs, hardware="H100", exact=True, time_limit=2)
    assert report.estimated
    assert "estimate" in str(report)
    assert 0 < report.lower_bound <= report.overhead
    assert report.predicted_peak <= 0.6 * report.unplanned_peak
    assert "_scaled_dot_product_flash_attention" in {op.name for op in report._problem.ops}
    assert all(storage.size % 512 == 0 for storage in report._problem.storages)


def test_slower_hardware_takes_longer():
    model, inputs = meta_llama(1)
    own = autoremat.Hardware(name="mine", flops=1e12, bandwidth=1e10, memory=1 << 34)
    seconds = [
        autoremat.plan(model, 1.0, inputs, hardware=gpu, exact=True)._problem.step_cost
        for gpu in ("h200", "a100", "l4", own)
    ]
    assert seconds == sorted(set(seconds))


def test_an_unknown_gpu_and_a_meta_model_without_one():
    model, inputs = meta_llama(1)
    with pytest.raises(ValueError, match=r"h1000.*h100"):
        autoremat.plan(model, "50%", inputs, hardware="h1000")
    with pytest.raises(ValueError, match="hardware="):
        autoremat.plan(model, "50%", inputs)


@pytest.mark.parametrize("exact", [True, False])
def test_along_a_frontier_more_memory_never_costs_more_time(exact):
    model, inputs = meta_llama(2)
    points = autoremat.frontier(
        model, inputs, points=5, hardware="a100", exact=exact, outputs=["loss"], time_limit=QUICK
    )
    assert len(points) == 5
    for low, high in itertools.pairwise(points):
        assert low.predicted_peak <= low.budget < high.budget
        assert high.overhead <= low.overhead
    assert points[0].overhead > points[-1].overhead
    assert points[-1].overhead == 0
    assert points[-1].budget == points[-1].unplanned_peak


def test_max_batch_size_fits_and_one_more_does_not():
    model, options = network(), {"exact": True, "time_limit": QUICK}
    size = autoremat.max_batch_size(model, "400KiB", lambda n: (torch.randn(n + 1, 32),), **options)
    check(copy.deepcopy(model), (torch.randn(size + 1, 32),), "400KiB")
    with pytest.raises(autoremat.BudgetError):
        autoremat.plan(model, "400KiB", (torch.randn(size + 2, 32),), **options)


def test_max_batch_size_resizes_an_example_and_refuses_what_has_no_answer():
    model, inputs = meta_llama(1)
    options = {"hardware": "l4", "outputs": ["loss"], "time_limit": QUICK}
    plain = autoremat.max_batch_size(model, "2GiB", inputs, exact=True, **options)
    assert 1 < plain < autoremat.max_batch_size(model, "2GiB", inputs, **options)
    with pytest.raises(autoremat.BudgetError):
        autoremat.max_batch_size(model, "1MiB", inputs, **options)
    with pytest.raises(ValueError, match="fixed amount"):
        autoremat.max_batch_size(model, "50%", inputs, **options)


class MasksByVmap(nn.Linear):
    def forward(self, x):
        at = torch.arange(len(x), device=x.device)
        mask = torch.vmap(lambda row: ((at <= row) | (at % 7 == row % 7)) & (at > row - 9))(at)
        return (super().forward(x) * mask[:, :8]).sum()


def test_an_estimate_counts_the_temporaries_of_a_transform():
    with torch.device("meta"):
        model, batch = MasksByVmap(8, 8), (torch.zeros(2048, 8),)
    predicted = autoremat.plan(model, "1GiB", batch, hardware="h100").predicted_peak
    plain = peak(MasksByVmap(8, 8), lambda m: m(torch.zeros(2048, 8)).backward())
    assert plain <= predicted <= plain + (1 << 20)  # CUDA's allocator rounds up.
