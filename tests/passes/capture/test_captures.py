"""Steps that differ share a few captures, or else give capturing up."""

import pytest
import torch
from capture_kit import Tracing
from torch import nn

import autoremat
from autoremat.passes.capture.tracer import Tracer

import models
from helpers import assert_same, outcome, train_step, twins

pytestmark = pytest.mark.filterwarnings("ignore:autoremat (cannot|has to) trace")


def trained_on(model, batches):
    """The captures after each batch, and the report."""
    (model, plain), captures = twins(model, "8MB"), []
    for batch in batches:
        assert_same(*(outcome(m, lambda m, x=batch: train_step(m, x)) for m in (model, plain)))
        captures.append(autoremat.report(model).captures)
    return captures, autoremat.report(model)


@torch.library.custom_op("autoremat_tests::varlen", mutates_args=())
def varlen(x: torch.Tensor, bounds: torch.Tensor, longest: int) -> torch.Tensor:
    """Takes what `flash_attn_varlen_func` takes, and averages over each sequence."""
    parts = x.tensor_split(bounds[1:-1].tolist())
    return torch.cat([part.mean(0).expand_as(part) for part in parts])


def remember_bounds(ctx, inputs, output):
    ctx.save_for_backward(inputs[1])
    ctx.longest = inputs[2]


varlen.register_fake(lambda x, bounds, longest: torch.empty_like(x))
varlen.register_autograd(
    lambda ctx, grad: (varlen(grad, *ctx.saved_tensors, ctx.longest), None, None),
    setup_context=remember_bounds,
)


class Unpadded(nn.Sequential):
    """Takes the padding out around each attention, as `flash_attention_2` does."""

    def forward(self, x, mask):
        lengths, kept, x = mask.sum(1), mask.flatten().nonzero().flatten(), x.flatten(0, 1)
        bounds, longest = nn.functional.pad(lengths.cumsum(0), (1, 0)), lengths.max().item()
        for layer in self:
            x = layer(x.index_add(0, kept, varlen(x[kept], bounds, longest))).tanh()
        return x.square().mean()


def unpadded_batches():
    lengths = ([[20], [5 + i], [22 + i]] for i in range(5))
    return [(torch.randn(3, 32, 8), torch.arange(32) < torch.tensor(n)) for n in lengths]


def test_varlen_attention_is_not_traced_for_each_batch():
    captures, report = trained_on(Unpadded(nn.Linear(8, 8), nn.Linear(8, 8)), unpadded_batches())
    assert captures[-1] == captures[2] and not report.opaque


@pytest.mark.parametrize(
    "body", [lambda m, x: x / len(x), lambda m, x: x * len(x) ** -0.5, lambda m, x: x + x[: len(x)]]
)
def test_numbers_that_follow_the_size_are_inputs(body):
    captures, report = trained_on(models.Wrapped(body), map(models.rows, range(10, 20)))
    assert captures[-1] <= 3 and not report.opaque


def test_a_decaying_coefficient_is_an_input():
    model = models.Wrapped(lambda m, x: x * m.scale)
    tracing = Tracing(model)
    for step in range(30):
        model.scale = 0.99**step
        assert [*tracing(*models.rows()).binding.coefficients.values()] == [model.scale][:step]
    assert tracing.captures == 2


def test_calls_that_keep_changing_end_capturing():
    def body(_, x):
        for _ in range(len(x)):
            x = x.sin()
        return x

    captures, report = trained_on(models.Wrapped(body), map(models.rows, range(2, 16)))
    assert captures[-1] <= 10 and "too often" in report.opaque[0][1]


def test_graph_attention_on_changing_graphs_ends_capturing():
    layers = pytest.importorskip("torch_geometric.nn")
    model = models.Wrapped(lambda m, x: m.part(x, m.edges(len(x))), part=layers.GAT(32, 32, 1))
    model.edges = lambda n: torch.arange(8 * n).view(2, -1) * 7 % n
    captures, _ = trained_on(model, map(models.rows, range(30, 42)))
    assert captures[-1] == captures[-3]


class Lookalikes(nn.Linear):
    """Pairs of calls whose arguments are equal in Python, or differ only in what they share."""

    def forward(self, x):
        x, counts = super().forward(x), (x > 0).long()
        zeros = x.new_full(x.shape, 0.0), x.new_full(x.shape, -0.0)
        signs = x.copysign(zeros[0]) + 2 * x.copysign(zeros[1])
        halves = torch.add(counts, 1) // 2 + torch.add(counts, 1.0) / 2
        wave = x.sin()
        return (signs * halves + wave * wave + x.cos() * x.exp()).mean()


def test_calls_that_only_look_alike_are_told_apart():
    captures, _ = trained_on(Lookalikes(8, 8), [(torch.randn(n, 8),) for n in (20, 30, 40)])
    assert captures == [1, 2, 2]


def test_a_call_that_every_layer_repeats_is_worked_out_once(monkeypatch):
    learned, learn = [], Tracer._learn
    monkeypatch.setattr(Tracer, "_learn", lambda *given: learned.append(1) or learn(*given))
    counts = []
    for layers in (3, 6):
        learned.clear()
        trained_on(models.llama(layers=layers)[0], [models.tokens(2, n) for n in (16, 24)])
        counts.append(len(learned))
    assert counts[0] == counts[1]
