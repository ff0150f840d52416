"""Every span that is found gets tiled here, at an awkward size, and is held to plain PyTorch."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import autoremat
from autoremat.passes.variants.changes import Tile
from autoremat.planning import choices

from helpers import assert_same, outcome, peak

BATCH, LENGTH, NARROW, WIDE = 4, 7, 5, 24
TIGHT = {"rtol": 1e-9, "atol": 1e-11}


class Span(nn.Module):
    def __init__(self, loss):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.loss = nn.Linear(NARROW, NARROW), loss
        self.up, self.gate = nn.Linear(NARROW, WIDE), nn.Linear(NARROW, WIDE, bias=False)
        self.down, self.scale = nn.Linear(WIDE, NARROW), nn.Parameter(torch.rand(WIDE))
        self.register_buffer("classes", torch.rand(WIDE))
        self.double()

    def forward(self, x, labels):
        return self.loss(self, self.first(x), labels)


def batch(length=LENGTH, rows=BATCH):
    generator = torch.Generator().manual_seed(length)
    x = torch.randn(rows, length, NARROW, dtype=torch.float64, generator=generator)
    return x, torch.randint(WIDE, (rows, length), generator=generator)


@pytest.fixture
def tile_all(monkeypatch):
    def force(rows):
        def pick(menu, budget):
            return tuple({Tile(span.name, rows): None for span in menu.variants.spans})

        monkeypatch.setattr(choices, "pick", pick)

    force(5)
    return force


def step_on(inputs):
    def step(model):
        loss = model(*inputs)
        loss.backward()
        return loss.detach()

    return step


def twins(loss):
    model = Span(loss)
    plain = copy.deepcopy(model)
    return autoremat.optimize(model, "1GiB", time_limit=0.2), plain


def check(loss, inputs=None):
    """Returns the number of loops, and whether any wide tensor is still made whole."""
    (model, plain), step = twins(loss), step_on(inputs or batch())
    assert_same(outcome(model, step), outcome(plain, step), **TIGHT)
    report = autoremat.report(model)
    assert peak(model, step) <= report.predicted_peak
    shapes = [label.shape for label in report._ledger.record.labels if label]
    is_whole = any(s[-1:] == (WIDE,) and torch.Size(s).numel() > WIDE * NARROW for s in shapes)
    return sum(op.name == "tiles" for op in report._problem.ops), is_whole


def entropy(z, y, **options):
    return functional.cross_entropy(z.flatten(0, 1), y.flatten(), **options)


def some_ignored(y):
    return y.masked_fill(y % 3 == 0, -100)


def log_probabilities(z, y):
    scores = z[:, :-1].log_softmax(-1)
    picked = scores.gather(-1, y[:, 1:, None]).squeeze(-1)
    return picked.sum(-1).sigmoid().mean() + (scores.exp() * scores).sum(-1).mean()


def by_hand(z, y):
    shifted = z - z.amax(-1, keepdim=True)
    return (shifted - shifted.exp().sum(-1, keepdim=True).log()).gather(-1, y[..., None]).mean()


def halves(z, y):
    (chosen, rejected), (first, second) = z.chunk(2), y.chunk(2)
    return (entropy(chosen, first) - entropy(rejected, second)).sigmoid()


HEADS = {
    "smoothed": lambda m, z, y: entropy(z[:, :-1], some_ignored(y)[:, 1:], label_smoothing=0.1),
    "class weights": lambda m, z, y: entropy(z, some_ignored(y), weight=m.classes),
    "token weights": lambda m, z, y: (entropy(z, y, reduction="none") * y.flatten()).sum(),
    "z-loss": lambda m, z, y: entropy(z, y) + z.logsumexp(-1).square().mean(),
    "capped": lambda m, z, y: entropy((z / 3).tanh() * 3, y, reduction="sum"),
    "accuracy": lambda m, z, y: entropy(z, y) * (1 + (z.argmax(-1) == y).double().mean()),
    "confidence": lambda m, z, y: entropy(z, y) * z.detach().topk(2).values.mean(),
    "log-probabilities": lambda m, z, y: log_probabilities(z, y),
    "softmax by hand": lambda m, z, y: by_hand(z, y),
    "columns": lambda m, z, y: (z[..., 3] * z[..., 1::1].sum(-1)).sum() + z[:, -1].sin().sum(),
}


@pytest.mark.parametrize("name", HEADS)
def test_a_head_with_any_loss_takes_one_loop_each_way(name, tile_all):
    assert check(lambda m, x, y: HEADS[name](m, m.up(x), y)) == (2, False)


def distilled(m, x, y):
    student, teacher = m.up(x)[:, :-1].log_softmax(-1), m.gate(x[:, 1:].detach()).log_softmax(-1)
    return functional.kl_div(student, teacher, reduction="batchmean", log_target=True)


def one_matrix_gated(m, x, y):
    gate, up = m.up(x).chunk(2, -1)
    return functional.linear(functional.silu(gate) * up, m.down.weight[:, ::2]).square().sum()


@pytest.mark.parametrize(
    "loss",
    [
        lambda m, x, y: m.down(functional.gelu(m.up(x))).square().sum(),
        lambda m, x, y: (x + m.down(functional.silu(m.gate(x)) * m.up(x))).square().sum(),
        one_matrix_gated,
        distilled,
    ],
)
def test_mlps_and_two_heads_take_one_loop_each_way(loss, tile_all):
    assert check(loss) == (2, False)


def hooked(m, x, z):
    z = z * 1
    z.register_hook(lambda g: g.flip(0))
    return z


def written_later(m, x, z):
    shift = x[..., :1] * 1
    z = z + shift
    shift.add_(1)
    return z


def written_between(m, x, z):
    total = z.sum(-1, keepdim=True)
    total.mul_(0.1)
    return z * total


KEEPING = [
    lambda m, x, z: z.tanh(),
    lambda m, x, z: z * m.scale,
    lambda m, x, z: z * m.gate(x).sigmoid(),
    lambda m, x, z: z.softmax(-1),
    lambda m, x, z: z - z.logsumexp(-1, keepdim=True),
    lambda m, x, z: z / (1 + z.square().mean(-1, keepdim=True)).sqrt(),
    lambda m, x, z: z + x[..., 1:2],
    lambda m, x, z: z * x[:1, :, :1],
    lambda m, x, z: z * x[:, :1, :1],
    lambda m, x, z: z.cumsum(-1) / 4,
    lambda m, x, z: torch.cat([z[..., 9:], z[..., :9]], -1),
    lambda m, x, z: z.where(z > 0, z.detach().sin()),
    lambda m, x, z: z + m.up(m.down(z)),
    lambda m, x, z: z.flatten(0, 1).relu().view(z.shape),
]
MIXING = [
    lambda m, x, z: z.softmax(1),
    lambda m, x, z: z.cumsum(0) / 2,
    lambda m, x, z: z.roll(1, 1),
    lambda m, x, z: z - z.mean((0, 1)),
    lambda m, x, z: z - z.mean(1, keepdim=True),
    lambda m, x, z: z / (1 + z.abs().mean()),
    lambda m, x, z: z * z.sum(-1, keepdim=True).flip(1).tanh(),
    lambda m, x, z: z * z[:1],
    lambda m, x, z: z + z[:, :1],
    lambda m, x, z: z.transpose(0, 1).reshape(z.shape),
    lambda m, x, z: z.reshape(WIDE, -1).softmax(-1).view(z.shape),
    lambda m, x, z: z.reshape(-1, 2 * WIDE).softmax(-1).view(z.shape),
    lambda m, x, z: z.reshape(-1, WIDE // 2).softmax(-1).view(z.shape),
    lambda m, x, z: torch.cat([z[:, 1:] - z[:, :-1], z[:, :1]], 1),
    lambda m, x, z: z @ (z.flatten(0, 1).t() @ z.flatten(0, 1)).softmax(-1),
    lambda m, x, z: functional.dropout(z, 0.3),
    lambda m, x, z: (z * 1).mul_(2),
    lambda m, x, z: z + torch.randn_like(z),
    hooked,
    written_later,
    written_between,
]
ENDS = [
    *HEADS.values(),
    lambda m, z, y: z.topk(2).values.sum() + z.max(-1).values.square().sum(),
    lambda m, z, y: halves(z, y),
    lambda m, z, y: m.down(z).square().mean(),
    lambda m, z, y: (z[:, 1:] * z[:, :-1]).mean(),
    lambda m, z, y: (z[:2] * z[2:]).sum(-1).cos().sum(),
    lambda m, z, y: z[1:, 2:5].sin().sum() + z[:, ::2].cos().mean(),
    lambda m, z, y: z[:, 1:][1:3].exp().clamp(max=9).sum(),
    lambda m, z, y: sum(row.logsumexp(-1).sum() * n for n, row in enumerate(z)),
]


def random_span(seed):
    rng = random.Random(seed)
    pools = (MIXING if rng.random() < 0.35 else KEEPING for _ in range(rng.randint(1, 4)))
    steps = [rng.choice(pool) for pool in pools]
    ends = [(rng.choice(ENDS), rng.randrange(len(steps) + 1)), (rng.choice(ENDS), -1)]

    def loss(m, x, y):
        wide = [m.up(x)]
        for step in steps:
            wide.append(step(m, x, wide[-1]))
        return sum(end(m, wide[at], y) for end, at in ends)

    return loss, rng.choice([1, 3, 5, 7, 9, 16])


@pytest.mark.parametrize("seed", range(16))
def test_no_random_span_is_tiled_wrongly(seed, tile_all):
    loss, rows = random_span(seed)
    tile_all(rows)
    check(loss)


@pytest.mark.parametrize("mix", MIXING)
def test_an_operator_that_mixes_rows_or_has_an_effect_gives_eagers_results(mix, tile_all):
    check(lambda m, x, y: m.down(mix(m, x, m.up(x).tanh()).sin()).square().sum())


def smoothed(m, x, y):
    return entropy(m.up(x), y, label_smoothing=0.1)


def test_with_every_label_ignored_the_results_are_eagers(tile_all):
    x, labels = batch()
    assert check(smoothed, (x, torch.full_like(labels, -100))) == (2, False)


def test_a_batch_without_rows_runs_as_in_eager(tile_all):
    assert check(smoothed, batch(rows=0)) == (0, False)


@pytest.mark.parametrize("label", [WIDE, -1])
def test_a_label_out_of_range_raises_as_in_eager(label, tile_all):
    (model, plain), (x, labels) = twins(smoothed), batch()
    model(x, labels)
    labels[-1, -1] = label
    for each in (plain, model):
        with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
            each(x, labels)


def test_one_tile_serves_every_length(tile_all):
    model, plain = twins(lambda m, x, y: log_probabilities(m.up(x) / x.shape[1], y))
    for length in (7, 9, 13, 6, 9):
        step = step_on(batch(length))
        assert_same(outcome(model, step), outcome(plain, step), **TIGHT)
        assert autoremat.report(model)._variant == (f"up[{WIDE}]:5",)
    assert autoremat.report(model).captures == 2


def test_a_second_backward_from_other_outputs(tile_all):
    def two_losses(m, x, y):
        z = m.up(x).tanh()
        return entropy(z, y, label_smoothing=0.1), m.down(z).square().sum()

    def step(model):
        first, second = model(*batch())
        first.backward(retain_graph=True)
        second.backward()
        return first.detach()

    model, plain = twins(two_losses)
    assert_same(outcome(model, step), outcome(plain, step), **TIGHT)


@pytest.mark.parametrize("is_autocast", [False, True])
def test_bf16_gradients_are_no_further_from_the_truth_than_eagers(is_autocast, tile_all):
    def loss(m, x, y):
        x = m.down(functional.silu(m.gate(x)) * m.up(x))
        return entropy(m.up(x).float(), y, label_smoothing=0.1)

    def gradients(model, dtype):
        x, labels = batch(256)
        with torch.autocast("cpu", enabled=is_autocast and dtype is torch.float32):
            found = model(x.bfloat16().to(dtype), labels)
        found.backward()
        return torch.cat(
            [p.grad.flatten().double() for p in model.parameters() if p.grad is not None]
        )

    tile_all(16)
    dtype = torch.float32 if is_autocast else torch.bfloat16
    model, plain, exact = (Span(loss).bfloat16().to(t) for t in (dtype, dtype, torch.float64))
    truth = gradients(exact, torch.float64)
    ours = gradients(autoremat.optimize(model, "1GiB"), dtype)
    assert "in tiles of 16 rows" in str(autoremat.report(model))
    assert (ours - truth).norm() <= 1.1 * (gradients(plain, dtype) - truth).norm()
