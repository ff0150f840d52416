"""Views, NumPy's memory, generators and changing numbers, which a waiting call could get wrong."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn import functional

import autoremat

from helpers import assert_same


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.first, self.last, self.body, self.number = nn.Linear(8, 8), nn.Linear(8, 8), body, 0
        self.register_buffer("scales", torch.ones(8))

    def head(self, h):
        return self.last(h.tanh()).sin().square().mean()

    def forward(self, x):
        return self.body(self, x, self.first(x).sin())


def trained(body, how):
    torch.manual_seed(0)
    model, options, found = Net(body), {"exact": True, "time_limit": 0.05}, {}
    if how == "optimize":
        autoremat.optimize(model, "min", **options)
    block = autoremat.within("min", **options)(lambda run: run())
    for model.number in range(4):
        x = torch.randn(64, 8)

        def step(x=x):
            losses = model(x)
            for loss in losses if isinstance(losses, tuple) else [losses]:
                loss.backward()
            return loss.detach()

        found[model.number] = {
            "loss": block(step) if how == "within" else step(),
            "generator": torch.get_rng_state(),
            **{name: weight.grad for name, weight in model.named_parameters()},
        }
        model.zero_grad()
    return found


def crops_by_a_growing_number(m, x, h):
    return h[: 10 + 5 * m.number].std() + m.head(h[: 20 + 3 * m.number])


def reads_after_writing_a_view(m, x, h):
    m.scales[:4].mul_(2)
    return m.head(h * float(m.scales.mean()))


def edits_numpys_memory(m, x, h):
    shared = torch.from_numpy(x.numpy().copy())
    shared /= 3
    shared[:, 0].sub_(1)
    shared.view(-1)[:4] = 0
    return m.head(h[:32] * shared[:32]) + shared.mean()


def rewinds_the_generator(m, x, h):
    h = functional.dropout(h)
    state = torch.default_generator.get_state()
    once = functional.dropout(h)
    torch.default_generator.set_state(state)
    return m.head(once + functional.dropout(h))


def has_two_losses(m, x, h):
    return m.head(h.detach()), h.cos().mean()


def starts_a_leaf_in_place(m, x, h):
    noise = torch.zeros_like(x, requires_grad=True)
    noise.data.uniform_(-1, 1)
    m.noise = noise
    return m.head(h + noise)


def writes_to_a_view_after_a_cut(m, x, h):
    h = h + 1
    left, right = h[:, :4], h[:, 4:]
    assert not h.isnan().any()
    left *= 0.5
    return m.head(h) + (left * right).mean()


def turns_cudnn_off_for_the_loss(m, x, h):
    h = m.last(h)
    with torch.backends.cudnn.flags(enabled=False):
        return h.square().mean()


@contextlib.contextmanager
def in_doubles():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def draws_in_another_default_type(m, x, h):
    with in_doubles():
        noise = torch.rand(8)
    return m.head(h * noise.float())


@pytest.mark.filterwarnings("ignore:autoremat cannot trace")
@pytest.mark.parametrize("how", ["optimize", "within"])
@pytest.mark.parametrize(
    "body",
    [
        crops_by_a_growing_number,
        reads_after_writing_a_view,
        edits_numpys_memory,
        rewinds_the_generator,
        has_two_losses,
        starts_a_leaf_in_place,
        writes_to_a_view_after_a_cut,
        turns_cudnn_off_for_the_loss,
        draws_in_another_default_type,
    ],
)
def test_the_training_is_the_same(body, how):
    assert_same(trained(body, how), trained(body, "plain"))


def test_a_loss_cannot_be_backpropagated_twice_beside_an_unused_one():
    first, _ = autoremat.optimize(Net(has_two_losses), "1MB")(torch.randn(4, 8))
    first.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        first.backward()
