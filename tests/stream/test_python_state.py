"""The model's Python runs once a step, whatever it reads or does."""

import random
import types

import pytest
import torch
from stream_kit import assert_fits
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import autoremat

pytestmark = pytest.mark.usefixtures("empty_cache")
EXACT = {"exact": True, "time_limit": 1}


class Stack(nn.Module):
    """Linear layers, each followed by `middle(hidden, input)` and a tanh."""

    def __init__(self, middle=lambda hidden, x: hidden, width=16, depth=8):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.middle = middle

    def forward(self, x):
        hidden = x
        for layer in self.layers:
            hidden = self.middle(layer(hidden), x).tanh()
        return hidden


def backward(output):
    loss = output.square().mean()
    loss.backward()
    return loss


def random_step(model, number):
    backward(model(torch.randn(512, 16)))


def assert_same_gradients(make, step=random_step, steps=3, budget="min", in_block=False):
    """Bit for bit, under `optimize`, or under `within` if `in_block`."""

    def gradients(has_budget):
        torch.manual_seed(0)
        model, run, found = make(), step, []
        if has_budget and in_block:
            run = autoremat.within(budget, **EXACT)(step)
        elif has_budget:
            autoremat.optimize(model, budget, **EXACT)
        for number in range(steps):
            torch.manual_seed(number + 1)
            run(model, number)
            found.append(torch.cat([p.grad.flatten() for p in model.parameters()]))
            model.zero_grad()
        return found

    pairs = zip(gradients(has_budget=False), gradients(has_budget=True), strict=True)
    errors = [float((ours - plain).norm() / plain.norm()) for plain, ours in pairs]
    wrong = [number for number, error in enumerate(errors) if error]
    assert not wrong, f"{len(wrong)} steps from {wrong[0]} on are wrong, by up to {max(errors):.2f}"


# Each kind of state gives `read(x)`, which is 1, and 2 once `change(True, x)` has run.


def property_over_a_closure():
    box = [1.0]

    class Settings:
        @property
        def scale(self):
            return box[0]

    def change(is_late, x):
        box[0] = 1.0 + is_late

    settings = Settings()
    return lambda x: settings.scale, change


def dict_view():
    weights = {"main": 1.0}
    values = weights.values()
    return lambda x: sum(values), lambda is_late, x: weights.update(main=1.0 + is_late)


def storage_offset():
    def change(is_late, x):
        x.set_(torch.cat([x, x])[len(x) * is_late :][: len(x)])

    return lambda x: 1.0 + bool(x.storage_offset()), change


@pytest.mark.parametrize("state", [property_over_a_closure, dict_view, storage_offset])
def test_state_that_changes_at_step_40_is_followed(state):
    read, change = state()

    def make():
        return Stack(lambda hidden, x: hidden * read(x), depth=1)

    def step(model, number):
        x = torch.randn(4, 16)
        change(number >= 40, x)
        backward(model(x))

    assert_same_gradients(make, step, steps=70, budget="1MiB")


def straight_through(function):
    """A `middle` that applies `function` in a custom function, and passes the gradient on."""

    class Through(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return function(x)

        @staticmethod
        def backward(ctx, grad):
            return grad

    return lambda hidden, x: Through.apply(hidden)


def test_a_custom_function_has_its_side_effects_once():
    calls = []
    model = Stack(straight_through(lambda x: calls.append(1) or 2 * x))
    autoremat.within("min", **EXACT)(random_step)(model, 0)
    assert len(calls) == len(model.layers)


def test_a_custom_function_may_draw_from_its_own_generator():
    def make():
        generator = random.Random(0)
        return Stack(straight_through(lambda x: x * generator.uniform(0.5, 1.5)))

    assert_same_gradients(make, in_block=True)


def test_a_custom_function_may_be_switched_before_the_backward():
    settings = types.SimpleNamespace()

    def quantize(x):
        return (4 * x).round_() if settings.is_on else 4 * x

    def step(model, number):
        settings.is_on = True
        output = model(torch.randn(512, 16))
        settings.is_on = False
        backward(output)

    assert_same_gradients(lambda: Stack(straight_through(quantize)), step, in_block=True)


def test_a_checkpoint_keeps_its_context_fn():
    def contexts():
        return torch.autocast("cpu", torch.bfloat16), torch.autocast("cpu", torch.bfloat16)

    def product(hidden):
        return (hidden @ hidden[:16].T).float()

    def middle(hidden, x):
        return checkpoint(product, hidden, use_reentrant=False, context_fn=contexts)

    assert_same_gradients(lambda: Stack(middle))


class Actor(Stack):
    def forward(self, x):
        return torch.distributions.Normal(super().forward(x), 1.0, validate_args=False)


def test_two_calls_that_return_distributions_share_the_budget():
    def make():
        model, views = Actor(width=64, depth=12), torch.randn(2, 1024, 64)

        def step(number):
            first, second = map(model, views)
            return backward(first.mean - second.mean)

        return model, step

    assert_fits(make, 0.5, time_limit=1)


def test_cross_entropy_on_transposed_logits_fits():
    def make():
        model = nn.Sequential(nn.Embedding(4096, 32), Stack(width=32, depth=2), nn.Linear(32, 4096))
        ids = torch.randint(4096, (4, 256))

        def step(number):
            loss = functional.cross_entropy(model(ids).transpose(1, 2), ids)
            loss.backward()
            return loss

        return model, step

    assert_fits(make, 0.25, rtol=1e-4, time_limit=1)
