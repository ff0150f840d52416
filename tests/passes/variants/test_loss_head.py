import copy
import functools

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional

import autoremat
from autoremat.devices import costs
from autoremat.ir.spec import Result, leaves

from helpers import QUICK, assert_same, outcome, peak, train_step

CLOSE = {"rtol": 1e-4, "atol": 1e-6}
VOCABULARY = 2003


class Head(nn.Module):
    def __init__(self, loss, bias=False, tied=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.mix = nn.Embedding(VOCABULARY, 12), nn.Linear(12, 12)
        self.head, self.loss = nn.Linear(12, VOCABULARY, bias=bias), loss
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids, labels):
        return self.loss(self.head(self.mix(self.embed(ids)).tanh() / 8), labels)


def flat(logits, labels, **options):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


LOSSES = {
    "mean": flat,
    "sum": lambda z, y: flat(z, y, reduction="sum") / 100,
    "live count": lambda z, y: flat(z, y, reduction="sum") / (y != -100).sum(),
    "shift": lambda z, y: flat(z[:, :-1].contiguous(), y[:, 1:]),
    "every other": lambda z, y: flat(z[:, 1::2], y[:, 1::2]),
    "own ignore_index": lambda z, y: flat(z, y.clamp(min=0), ignore_index=0),
}


@functools.cache
def batch(length=131):
    ids = torch.randint(VOCABULARY, (3, length), generator=torch.Generator().manual_seed(1))
    return ids, ids.roll(1).masked_fill(ids % 5 == 0, -100)


def is_fused(model):
    return any(change.startswith("head:") for change in autoremat.report(model)._variant)


def twins(model, budget="30%", **options):
    plain = copy.deepcopy(model)
    return autoremat.optimize(model, budget, time_limit=QUICK, **options), plain


def assert_close_and_within_budget(model, plain, step, **tolerance):
    assert_same(outcome(model, step), outcome(plain, step), **tolerance or CLOSE)
    report = autoremat.report(model)
    assert peak(model, step) <= report.predicted_peak <= report.budget


@pytest.mark.parametrize("loss", LOSSES)
def test_forms_of_the_loss(loss):
    model, plain = twins(Head(LOSSES[loss], bias=loss == "sum", tied=loss == "shift"))
    assert_close_and_within_budget(model, plain, lambda m: train_step(m, batch()))
    assert is_fused(model)
    assert "rows at a time" in str(autoremat.report(model))


@pytest.mark.parametrize("frozen", ["head", "embed mix"])
def test_frozen_parts(frozen):
    model = Head(flat, bias=True)
    for name in frozen.split():
        getattr(model, name).requires_grad_(False)
    model, plain = twins(model)
    assert_close_and_within_budget(model, plain, lambda m: train_step(m, batch()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_a_scaled_loss(dtype):
    def step(model):
        with torch.autocast("cpu", dtype):
            loss = model(*batch())
        (loss * 1024).backward()
        return loss.detach()

    model, plain = twins(Head(flat), "40%")
    ours, theirs = outcome(model, step), outcome(plain, step)
    for name in theirs.keys() - {"generator"}:
        assert (ours[name] - theirs[name]).norm() <= 2 * torch.finfo(dtype).eps * theirs[
            name
        ].norm()
    assert is_fused(model)


def test_all_labels_ignored_and_labels_out_of_range():
    model, plain = twins(Head(flat))
    ids, labels = batch()
    ignored = torch.full_like(labels, -100)
    assert_close_and_within_budget(model, plain, lambda m: train_step(m, (ids, ignored)))
    with pytest.raises(IndexError, match=f"Target {VOCABULARY} is out of bounds"):
        model(ids, labels * 0 + VOCABULARY)
    assert is_fused(model)


def test_second_backward_and_changing_lengths():
    def step(model, length):
        loss = model(*batch(length))
        loss.backward(retain_graph=True)
        (3 * loss).backward()
        return loss.detach()

    model, plain = twins(Head(LOSSES["shift"]), "3MiB")
    for length in (131, 90, 200, 77):
        ours, theirs = (outcome(m, lambda m, n=length: step(m, n)) for m in (model, plain))
        assert_same(ours, theirs, **CLOSE)
        assert peak(model, lambda m, n=length: train_step(m, batch(n))) <= 3 << 20
    assert is_fused(model)
    assert autoremat.report(model).captures <= 3


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def hooked(logits, labels):
    logits.register_hook(lambda gradient: gradient.clamp(min=0))
    return flat(logits, labels)


def with_node_hook(logits, labels):
    logits.grad_fn.register_hook(lambda given, _: (2 * given[0],))
    return flat(logits, labels)


def edited(logits, labels):
    logits[..., 0] = -50
    return flat(logits, labels)


@pytest.mark.parametrize(
    "loss",
    [
        hooked,
        with_node_hook,
        edited,
        lambda z, y: flat(Reversed.apply(z), y),
        lambda z, y: flat(z, y, label_smoothing=0.1),
        lambda z, y: flat(z, y, weight=torch.linspace(1, 2, VOCABULARY)),
        lambda z, y: flat(z, y) + z.square().mean(),
    ],
)
def test_what_the_fused_head_would_get_wrong_is_left_alone(loss):
    model, plain = twins(Head(loss), "min")
    assert_same(*(outcome(m, lambda m: train_step(m, batch())) for m in (model, plain)), **CLOSE)
    assert not is_fused(model)


@pytest.mark.parametrize("bias", [False, True])
def test_measuring_the_traced_head_stays_within_the_budget(empty_cache, monkeypatch, bias):
    peaks, real = [], costs.measure

    def watched(call, device):
        outcome = real(call, device)
        made = sum(result.nbytes for result in leaves(outcome.returns, Result))
        peaks.append(made + outcome.workspace + sum(o.spec.nbytes for o in call.operands))
        return outcome

    monkeypatch.setattr(costs, "measure", watched)
    inputs = batch(257)
    model, plain = twins(Head(flat, bias), "2MiB")
    assert_close_and_within_budget(model, plain, lambda m: train_step(m, inputs))
    assert max(peaks) <= 2 << 20
    unplanned = peak(plain, lambda m: train_step(m, inputs))
    assert autoremat.report(model).unplanned_peak == pytest.approx(unplanned, rel=0.01)


def test_exact_keeps_the_traced_head_and_the_minimum_works():
    with pytest.raises(autoremat.BudgetError):
        twins(Head(flat), "30%", exact=True, example_inputs=batch())
    with pytest.raises(autoremat.BudgetError) as caught:
        twins(Head(flat), 2000, example_inputs=batch())
    model, plain = twins(Head(flat), caught.value.minimum)
    assert_close_and_within_budget(model, plain, lambda m: train_step(m, batch()))
    assert is_fused(model)


def test_a_transformers_model_and_its_saved_plan(tmp_path):
    config = hf.LlamaConfig(
        vocab_size=4096, hidden_size=16, intermediate_size=32, num_hidden_layers=1,
        num_attention_heads=2, use_cache=False,
    )  # fmt: skip
    inputs = dict(zip(("input_ids", "labels"), batch(), strict=True))
    model, plain = twins(hf.LlamaForCausalLM(config), "20%", outputs=["loss"])
    assert_close_and_within_budget(model, plain, lambda m: train_step(m, inputs))
    autoremat.report(model).save(tmp_path / "plan.json")
    autoremat.optimize(model, "20%", outputs=["loss"], plan=tmp_path / "plan.json")
    assert_close_and_within_budget(model, plain, lambda m: train_step(m, inputs))
    assert autoremat.report(model).solves == 0
    autoremat.optimize(model, "20%", outputs=["loss"], exact=True, plan=tmp_path / "plan.json")
    with pytest.raises(ValueError, match="exact=True forbids"):
        model(**inputs)
    policy = autoremat.Policy(keep=["*.mlp"])
    autoremat.optimize(model, "20%", outputs=["loss"], policy=policy, plan=tmp_path / "plan.json")
    assert_close_and_within_budget(model, plain, lambda m: train_step(m, inputs))
    assert is_fused(model)
