import itertools
import math
import random

import pytest
import torch
from torch import nn

from autoremat import BudgetError
from autoremat.distributed import PipelineLayout
from autoremat.distributed.pipelines.balance import balance, in_flight
from autoremat.distributed.pipelines.chunk_costs import ChunkCosts

WIDTH, TOKENS = 32, 512


class Table:
    """Costs by formula: a chunk recomputes a third of itself once it overflows, or cannot fit."""

    def __init__(self, times):
        self.times, self.planned = times, 0

    def kinds(self, chunk):
        return "".join(chr(self.times[layer]) for layer in chunk)

    def seconds(self, layer):
        return self.times[layer]

    def added_seconds(self, chunk, budget, flight):
        self.planned += 1
        held = len(chunk) * flight * 1024
        if held > 3 * budget:
            return math.inf
        return sum(map(self.seconds, chunk)) / 3 if held > budget else 0.0

    def slowest(self, edges, budget, flights):
        chunks = itertools.starmap(range, itertools.pairwise(edges))
        return max(
            sum(map(self.seconds, chunk)) + self.added_seconds(chunk, budget, flight)
            for chunk, flight in zip(chunks, flights, strict=True)
        )


@pytest.mark.parametrize("seed", range(20))
def test_the_search_matches_trying_every_split(seed):
    rng = random.Random(seed)
    table = Table([rng.choice([3, 3, 3, 6, 21]) for _ in range(rng.randint(5, 12))])
    layers, pp, budget = len(table.times), rng.randint(2, 4), 1024 * rng.randint(4, 9)
    found = balance(table, PipelineLayout(layers=layers, pp=pp), budget, 8)
    splits = [(0, *cuts, layers) for cuts in itertools.combinations(range(1, layers), pp - 1)]
    times = {edges: table.slowest(edges, budget, range(pp, 0, -1)) for edges in splits}
    assert times[found] == min(times.values())


def test_a_deep_model_needs_few_plans():
    table = Table([1, *[9] * 80, 40])
    balance(table, PipelineLayout(layers=82, pp=4), 45 * 1024, 8)
    assert table.planned < 40


def test_micro_batches_in_flight():
    assert in_flight(4, 1, 8) == [4, 3, 2, 1]
    assert in_flight(4, 1, 2) == [2, 2, 2, 1]
    assert in_flight(4, 2, 8) == [8, 8, 7, 5, 4, 4, 3, 1]


def language_model(vocabulary, blocks):
    def block():
        return nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    ends = nn.Embedding(vocabulary, WIDTH), nn.Linear(WIDTH, vocabulary)
    tokens = torch.randint(vocabulary, (TOKENS,))
    layers = [ends[0], *(block() for _ in range(blocks)), ends[1]]
    return layers, (tokens,), lambda logits: nn.functional.cross_entropy(logits, tokens)


@pytest.fixture
def one_thread():
    """On a loaded machine threads wait for each other, and small operators time like large ones."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("one_thread")
def test_a_large_head_gets_a_stage_to_itself_and_the_model_is_untouched():
    layers, inputs, loss_fn = language_model(16000, 4)
    layers[1].extend([nn.BatchNorm1d(WIDTH), nn.Dropout()])
    state = torch.get_rng_state()
    layout = PipelineLayout.balanced(layers, None, inputs, pp=2, loss_fn=loss_fn)
    assert layout.chunks(1) == [range(5, 6)]
    assert torch.equal(torch.get_rng_state(), state) and layers[1][3].num_batches_tracked == 0
    assert all(p.grad is None for layer in layers for p in layer.parameters())


def test_more_micro_batches_in_flight_force_recomputation():
    layers, inputs, loss_fn = language_model(8, 3)
    costs = ChunkCosts(layers, inputs, loss_fn, 2.0)
    # Each of the three blocks keeps two tensors of this size, and can recompute both.
    hidden = TOKENS * 4 * WIDTH * 4
    assert costs.kinds(range(1, 2)) == costs.kinds(range(3, 4))
    assert costs.added_seconds(range(1, 4), 10 * hidden, 1) == 0
    assert 0 < costs.added_seconds(range(1, 4), 10 * hidden, 4) < math.inf
    assert costs.added_seconds(range(1, 4), hidden, 4) == math.inf


def test_an_impossible_budget_names_one_that_works():
    layers, inputs, loss_fn = language_model(8, 2)
    with pytest.raises(BudgetError, match="No split of 4 layers into 2 chunks") as caught:
        PipelineLayout.balanced(layers, "64KiB", inputs, pp=2, loss_fn=loss_fn)
    layout = PipelineLayout.balanced(layers, caught.value.minimum, inputs, pp=2, loss_fn=loss_fn)
    assert len(layout.boundaries) == 3
    with pytest.raises(ValueError, match="in bytes"):
        PipelineLayout.balanced(layers, "50%", inputs, pp=2)
