"""What the forward changes, it changes once a step."""

import array
import functools
import itertools
import logging
import random
import types

import pytest
import torch
from torch import nn

import autoremat
from autoremat.planning.candidates import Candidates

import models
from helpers import assert_same, assert_trains_alike, outcome, train_step, twins

pytestmark = pytest.mark.filterwarnings("ignore:autoremat cannot trace")


def step(model):
    return train_step(model, models.rows())


DRAWS = {
    "noise": lambda x: x + torch.randn_like(x),
    "noise in place": lambda x: x * torch.empty_like(x).uniform_(),
    "whole channels": lambda x: nn.functional.dropout1d(x, 0.2),
    "rrelu": lambda x: nn.functional.rrelu(x, training=True),
    "gumbel": lambda x: nn.functional.gumbel_softmax(x, hard=True),
    "a permutation": lambda x: x + x[torch.randperm(len(x))],
    "a choice": lambda x: x * x.gather(1, x.softmax(1).multinomial(1)),
    "attention": lambda x: nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.3),
}


@pytest.mark.parametrize("name", DRAWS)
def test_dropout_then_another_draw_at_the_minimum(name, monkeypatch):
    monkeypatch.setattr(Candidates, "stashes", lambda _: [])  # Or times decide what runs again.
    body = lambda m, x: DRAWS[name](m.drop(x))  # noqa: E731
    model, plain = twins(models.Wrapped(body, drop=nn.Dropout(0.5)), "min")
    assert_trains_alike(model, plain, step)
    report = autoremat.report(model)
    assert not report.opaque
    assert name != "noise" or "bernoulli_" in str([layer.reruns for layer in report.layers])


class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randn(8, 32))

    def forward(self, x):
        nearest = torch.cdist(x, self.codes).argmin(1)
        quantized = self.codes[nearest]
        self.codes.data.mul_(0.9).index_add_(0, nearest, x.detach() / 100)
        return x + (quantized - x).detach()


STATEFUL = {
    "cumulative average": lambda: nn.BatchNorm1d(32, momentum=None),
    "instance norm": lambda: nn.InstanceNorm1d(128, track_running_stats=True),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(32, 32)),
    "codebook": Codebook,
}


@pytest.mark.parametrize("name", STATEFUL)
def test_other_buffers_advance_once(name):
    model = models.Wrapped(lambda m, x: m.part(x).relu(), part=STATEFUL[name]())
    assert_trains_alike(*twins(model, "min"), step, steps=3)


def test_batch_norm_statistics_advance_once():
    model, inputs = models.resnet()
    model, plain = twins(model, "min")
    assert_trains_alike(model, plain, lambda m: train_step(m, inputs), steps=3)
    assert "native_batch_norm" in str(autoremat.report(model))
    assert {int(b) for name, b in model.named_buffers() if "batches" in name} == {4}


class Counting(nn.Module):
    def __init__(self, tracker):
        super().__init__()
        self.tracker, self.linear = tracker, nn.Linear(32, 32)
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.tracker.count += 1
        self.calls += 1
        return self.linear(x).tanh() * (1 + self.tracker.count % 2) / self.calls


def test_a_python_tracker_and_an_integer_buffer():
    part = Counting(types.SimpleNamespace(count=0))
    model, plain = twins(models.Wrapped(lambda m, x: m.part(x), part=part), "1MB")
    for count in range(1, 13):
        assert_same(outcome(model, step), outcome(plain, step))
        assert part.tracker.count == part.calls == count
    report = autoremat.report(model)
    assert not report.opaque
    step(model)
    assert autoremat.report(model).captures == report.captures


def _store(model, x):
    model.extra = x.square().mean()
    return x


def _append(model, x):
    model.extras.append(x.square().mean())
    return x


@pytest.mark.parametrize(
    ("body", "take"), [(_store, lambda m: m.extra), (_append, lambda m: m.extras.pop())]
)
def test_a_stored_auxiliary_loss(body, take):
    model, plain = twins(models.Wrapped(body, extras=[]), "90%")
    assert_trains_alike(model, plain, lambda m: (m(*models.rows()) + take(m)).backward(), steps=4)
    assert not autoremat.report(model).opaque


def test_a_hook_that_collects_activations():
    model, plain = twins(models.Wrapped(lambda m, x: x), "1MB")
    seen = [], []
    for twin, found in zip((model, plain), seen, strict=True):
        twin.before[2].register_forward_hook(lambda m, a, y, f=found: f.append(y.detach()))
        for count in range(100, 106):
            train_step(twin, (models.rows(count)[0][:100],))
    assert len(seen[0]) == 6
    torch.testing.assert_close(*seen, rtol=0, atol=0)


def test_a_tensor_hook_with_an_effect():
    def body(model, x):
        x.register_hook(lambda grad: model.norms.append(grad.norm()))
        return x

    model, plain = twins(models.Wrapped(body, norms=[]), "1MB")
    for _ in range(3):
        assert_same(outcome(model, step), outcome(plain, step))
    assert len(model.norms) == 3
    assert model.norms == plain.norms


def test_a_tensor_put_in_an_object_that_was_passed_in():
    class Writes(nn.Sequential):
        def forward(self, x, box):
            box.hidden = self[0](x)
            return self[1](box.hidden).sum()

    model, plain = twins(Writes(*models.mlp(depth=2)[0]), "1MB")
    x = torch.randn(64, 32)

    def through_the_box(model):
        box = types.SimpleNamespace()
        (model(x, box) + box.hidden.square().sum()).backward()
        return box.hidden.detach()

    assert_trains_alike(model, plain, through_the_box)


@pytest.mark.parametrize("given", [False, True])
def test_a_decoder_with_its_default_cache(given):
    import transformers

    model, inputs = models.llama(use_cache=True)

    def with_cache(model):
        cache = transformers.DynamicCache() if given else None
        output = model(**inputs, past_key_values=cache)
        output.loss.backward()
        assert cache is None or output.past_key_values is cache
        assert output.past_key_values.get_seq_length() == 64
        return [layer.keys.detach() for layer in output.past_key_values.layers]

    assert_trains_alike(*twins(model, "60%"), with_cache)


def test_a_lazily_cached_attribute():
    def body(model, x):
        if model.table is None:
            model.table = torch.arange(32.0).sin()
        return x * model.table

    model, plain = twins(models.Wrapped(body, table=None), "90%")
    assert_trains_alike(model, plain, step, steps=4)
    assert type(model.table) is torch.Tensor
    assert autoremat.report(model).captures == 2


def test_a_function_cache_is_not_left_holding_a_traced_tensor():
    table = functools.cache(lambda size: torch.arange(float(size)).sin())
    model, plain = twins(models.Wrapped(lambda m, x: x * table(32)), "90%")
    assert_trains_alike(model, plain, step)
    assert type(table(32)) is torch.Tensor


def test_pythons_generator_is_drawn_from_once_a_step():
    model, plain = twins(models.Wrapped(lambda m, x: x * random.random()), "1MB")

    def seeded(model):
        random.seed(3)
        return [step(model), step(model), random.random()]

    assert_same(outcome(model, seeded), outcome(plain, seeded))


def test_a_users_own_generator():
    def body(model, x):
        return x * torch.rand(x.shape, generator=model.generator)

    model = autoremat.optimize(models.Wrapped(body, generator=torch.Generator()), "min")
    plain = models.Wrapped(body, generator=torch.Generator())
    for _ in range(2):
        assert_same(outcome(model, step), outcome(plain, step))
    assert torch.equal(model.generator.get_state(), plain.generator.get_state())
    assert not autoremat.report(model).opaque


def test_seeding_inside_the_forward():
    def body(model, x):
        with torch.random.fork_rng():
            torch.manual_seed(5)
            return x * torch.rand_like(x)

    assert_trains_alike(*twins(models.Wrapped(body), "1MB"), step)


def test_printing_and_logging_happen_once_a_step(capsys, caplog):
    def body(model, x):
        print("printed")
        return x

    def logs(model, x):
        logging.getLogger("user").warning("logged")
        return x

    for model in (twins(models.Wrapped(b), "min")[0] for b in (body, logs)):
        for _ in range(3):
            step(model)
    assert capsys.readouterr().out == "printed\n" * 3
    assert [record.message for record in caplog.records] == ["logged"] * 3


@pytest.mark.parametrize(
    ("make", "advance"),
    [
        (lambda: itertools.count(1), lambda held: next(held)),
        (lambda: array.array("i"), lambda held: held.append(0) or len(held)),
    ],
)
def test_state_in_a_native_object(make, advance):
    model, plain = (models.Wrapped(lambda m, x: x * advance(m.held), held=make()) for _ in range(2))
    assert_trains_alike(twins(model, "min")[0], plain, step, steps=3)


@pytest.mark.filterwarnings("ignore:autoremat cannot trace")
def test_a_generator_that_cannot_be_put_back_advances_once_a_step():
    def scaled():
        scales = (float(n) for n in range(9))
        return models.Wrapped(lambda m, x: x * next(scales))

    assert_trains_alike(autoremat.optimize(scaled(), "min", time_limit=0.2), scaled(), step)
