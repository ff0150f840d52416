"""The same training, within the budget, on real architectures and on random ones."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import autoremat

import models
from helpers import assert_trains_alike, check, loss_of, peak, train_step, twins


@pytest.mark.parametrize("budget", ["60%", "min"])
@pytest.mark.parametrize(
    "name", ["llama", "gpt2", "vit", "resnet", "t5", "bart", "unet", "dense", "shared"]
)
def test_architectures(name, budget):
    model, inputs = getattr(models, name)()
    outputs = ["loss"] if isinstance(inputs, dict) else None
    eager = peak(model, lambda m: train_step(m, inputs))
    report, measured = check(model, inputs, budget, outputs=outputs, exact=True)
    assert 0.97 * report.predicted_peak <= measured <= 0.6 * eager
    assert 0 <= report.lower_bound <= report.overhead
    assert (report.captures, report.solves) == (1, 1)


def test_the_unplanned_peak_is_eagers():
    model, inputs = models.llama()
    eager = peak(model, lambda m: train_step(m, inputs))
    report = autoremat.plan(model, "100%", inputs, outputs=["loss"])
    assert report.unplanned_peak == pytest.approx(eager, rel=0.01)
    assert report.overhead == 0


@pytest.mark.parametrize("backward_inside", [False, True])
def test_autocast(backward_inside):
    model, inputs = models.llama()

    def step(model):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**inputs).loss
            if backward_inside:
                loss.backward()
        if not backward_inside:
            loss.backward()
        return loss.detach()

    assert_trains_alike(*twins(model, "50%", exact=True), step)


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.SGD])
def test_a_loop_with_accumulation_and_clipping(optimizer):
    pair = twins(models.gpt2()[0], "40%", exact=True)
    batches = [models.tokens(4) for _ in range(6)]
    for model in pair:
        torch.manual_seed(0)
        update = optimizer(model.parameters(), lr=0.01)
        for index, batch in enumerate(batches):
            loss = model(**batch).loss
            loss /= 2
            loss.backward()
            if index % 2:
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                update.step()
                update.zero_grad()
    torch.testing.assert_close(*(model.state_dict() for model in pair), rtol=0, atol=0)
    assert autoremat.report(pair[0]).captures == 1


def test_accumulation_holds_no_second_copy_of_the_gradients():
    model, inputs = models.mlp(depth=12, width=256, rows=8)
    autoremat.optimize(model, "100%")
    train_step(model, inputs)
    import meter

    gradients = sum(p.nbytes for p in model.parameters())
    assert meter.peak(lambda: train_step(model, inputs)) < gradients / 4


def _scribble(x, y):
    x = x.clone()
    x[:, :4] = y[:, 4:8].sin()
    return x


UNARY = [
    torch.tanh,
    F.gelu,
    lambda x: x.softmax(-1),
    lambda x: F.dropout(x, 0.3),
    lambda x: F.dropout(x.t(), 0.3).t(),
    lambda x: x + torch.randn_like(x) * 0.1,
    lambda x: (x * 2).relu_(),
    lambda x: (x + 1).t_().sin().t(),
    lambda x: torch.cat(x.chunk(2, 1)[::-1], 1),
    lambda x: x - x.max(1, keepdim=True).values,
    lambda x: x.sort(1).values.cumsum(1) / 8,
    lambda x: x.half().float(),
    lambda x: x[torch.randperm(len(x))],
    lambda x: F.rrelu(x, training=True),
]
BINARY = [
    torch.add,
    torch.mul,
    _scribble,
    lambda x, y: (x * 0.5).add_(y).mul_(0.5),
    lambda x, y: torch.where(x > 0, x, y.detach()),
    lambda x, y: x @ (y.t() @ x) / 200,
]


class Random(nn.Module):
    def __init__(self, seed):
        super().__init__()
        rng = random.Random(seed)
        torch.manual_seed(seed)
        kinds = [lambda: nn.Linear(16, 16), lambda: nn.BatchNorm1d(16), lambda: nn.LayerNorm(16)]
        self.layers = nn.ModuleList([nn.Linear(16, 16), *(rng.choice(kinds)() for _ in range(5))])
        self.layers[-1].requires_grad_(False)
        self.steps = [(self.layers[0], [0])]
        for count in range(2, 18):
            pool = rng.choice([list(self.layers), UNARY, BINARY])
            sources = [count - 1, rng.randrange(count)] if pool is BINARY else [count - 1]
            self.steps.append((rng.choice(pool), sources))

    def forward(self, x):
        values = [x]
        for function, sources in self.steps:
            values.append(function(*(values[source] for source in sources)))
        return values[-1].sin().mean()


@pytest.mark.parametrize("seed", range(25))
def test_random_models(seed):
    lowest, _ = check(Random(seed), models.rows(256), "min", time_limit=0.2, exact=True)
    budget = (lowest.budget + max(lowest.unplanned_peak, lowest.budget)) // 2
    check(Random(seed), models.rows(256), budget, time_limit=0.2, exact=True)


CONSTRUCTS = {
    "lstm": (lambda m, x: m.part(x.view(8, 16, 32))[0].flatten(0, 1), lambda: nn.LSTM(32, 32, 2)),
    "gru": (lambda m, x: m.part(x.view(8, 16, 32))[0].flatten(0, 1), lambda: nn.GRU(32, 32)),
    "spectral norm": (
        lambda m, x: m.part(x),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(32, 32)),
    ),
    "weight norm": (
        lambda m, x: m.part(x),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(32, 32)),
    ),
    "instance norm": (
        lambda m, x: m.part(x.view(4, 32, 32)).view(-1, 32),
        lambda: nn.InstanceNorm1d(32, affine=True, track_running_stats=True),
    ),
    "channels last": (
        lambda m, x: m.part(x.view(2, 8, 8, 32).permute(0, 3, 1, 2)).movedim(1, 3).flatten(0, 2),
        lambda: nn.Conv2d(32, 32, 3, padding=1),
    ),
    "joined weights": (
        lambda m, x: x @ torch.cat([p.weight for p in m.part]),
        lambda: nn.ModuleList([nn.Linear(32, 16), nn.Linear(32, 16)]),
    ),
    "fft": (lambda m, x: torch.fft.irfft(torch.fft.rfft(x).conj().square()), nn.Identity),
    "literal": (lambda m, x: x * torch.tensor([0.5] * 32).add_(1), nn.Identity),
    "masked write": (lambda m, x: x.clone().index_put_((x > 0.2,), x.new_zeros(())), nn.Identity),
    "no_grad": (lambda m, x: x * torch.no_grad()(m.part)(x), lambda: nn.Linear(32, 32)),
}


@pytest.mark.parametrize("name", CONSTRUCTS)
def test_constructs(name):
    body, part = CONSTRUCTS[name]
    report, _ = check(models.Wrapped(body, part=part()), models.rows(), "min", exact=True)
    assert not report.opaque


def test_an_outside_loss_fits_too():
    model, inputs = models.bert()
    model, plain = twins(model, "50%", exact=True)

    def step(model):
        loss_of(model(**inputs)).backward()

    assert_trains_alike(model, plain, step)
    assert plain.pooler.dense.weight.grad is None
