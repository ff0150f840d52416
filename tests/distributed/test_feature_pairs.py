"""Every pair of features works together, on two real ranks."""

import contextlib
import copy
import itertools
from unittest import mock

import pytest
import torch
from parallel_kit import Transformer, mesh_of, sharded, tensor_parallel, tokens
from ranks_kit import Results
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import autoremat
from autoremat.compat import dtensors
from autoremat.passes.emit import inductor
from autoremat.planning import choices

import meter

FEATURES = ("compile", "compile_step", "ddp", "fsdp", "verify", "shapes")
PAIRS = [
    *itertools.combinations(FEATURES, 2),
    *(("fused", ranks) for ranks in ("ddp", "fsdp", "tensor")),
    ("compile", "tensor"),
    ("verify", "tensor"),
    ("compile_step", "ddp", "accumulation"),
]
CHANGING = ((8, 64), (16, 32), (8, 56), (16, 32), (16, 32))


class Small(nn.Module):
    """Few distinct segments, since Inductor takes a second or two for each."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(32, 32), nn.Linear(32, 32, bias=False)
        self.blocks = nn.ModuleList(Gated() for _ in range(3))

    def forward(self, x, labels):
        x = self.embed(x)
        for block in self.blocks:
            x = block(x)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())


class Gated(nn.Linear):
    def __init__(self):
        super().__init__(32, 32)

    def forward(self, x):
        return super().forward(x).sin().exp().tanh()


def built(features):
    if "tensor" in features:
        return tensor_parallel(Transformer(1, dropout=0.0), mesh_of(tp=2))
    model = Small()
    if {"ddp", "fsdp"} <= features:  # FSDP2 replicates along a second dimension of its mesh.
        return fully_shard(model, mesh=mesh_of(replicate=2, shard=1))
    if "fsdp" in features:
        return sharded(model, mesh_of(dp=2))
    return DistributedDataParallel(model) if "ddp" in features else model


def loop(model, parts):
    optimizer, calls = torch.optim.SGD(model.parameters(), 0.1), itertools.count(1)

    def step(ids, labels):
        updates = next(calls) % parts == 0
        with contextlib.nullcontext() if updates else model.no_sync():
            loss = model(ids, labels)
            (loss / parts).backward()
        if updates:
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    return step


def weights(model):
    return copy.deepcopy([dtensors.local(weight.detach()) for weight in model.parameters()])


def run(features, rank):
    is_exact, parts = features.isdisjoint({"compile", "fused"}), 1 + ("accumulation" in features)
    options = {"exact": is_exact, "compile": "compile" in features, "time_limit": 0.2}
    shapes = CHANGING if "shapes" in features else CHANGING[:1] * 2 * parts
    replica = 0 if "tensor" in features else rank
    batches = [(tokens(n + 9 * replica, *shape),) * 2 for n, shape in enumerate(shapes)]
    model, plain = built(features), built(features)
    theirs, ours, subject = loop(plain, parts), loop(model, parts), model
    if "compile_step" in features:
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        ours = subject = autoremat.compile_step(
            model, "85%", optimizer=optimizer, accumulation_steps=parts, **options
        )
    else:
        autoremat.optimize(model, "85%", **options)
    if "verify" in features:
        for batch in batches[:3]:
            found = autoremat.verify(subject, batch)
            assert found and (found.identical or not is_exact), found
    tolerance = {"rtol": 0, "atol": 0} if is_exact else {}
    for batch in batches:
        torch.testing.assert_close(ours(*batch), theirs(*batch), **tolerance)
    torch.testing.assert_close(weights(model), weights(plain), **tolerance)
    report = autoremat.report(subject)
    assert meter.peak(lambda: ours(*batches[-1])) <= report.budget < report.unplanned_peak
    return report.captures, report._variant, "run_fused" in report.fx_code()


def case(features):
    def on_rank(rank):
        with contextlib.ExitStack() as stack:
            # Times decide what is fused and compiled, and here it must not be left to them.
            stack.enter_context(mock.patch.object(inductor, "_is_faster", return_value=True))
            if "tensor" in features:  # On a busy machine, collectives are most of the step.
                stack.enter_context(mock.patch.object(inductor, "_WORTH_COMPILING", 0))
            if "fused" in features:
                stack.enter_context(mock.patch.object(choices, "pick", every_fusion))
            return run(set(features), rank)

    return on_rank


def every_fusion(menu, budget):
    tiles = [group.tiles(budget)[0] for group in menu.variants.groups if group.name == "head"]
    return (*tiles, *menu.variants.fusions()[:1])


CASES = {"+".join(pair): case(pair) for pair in PAIRS}


@pytest.fixture(scope="module")
def results():
    return Results(__name__, 2, timeout=600)


@pytest.mark.parametrize("pair", CASES)
def test_the_pair_trains_as_plain_pytorch_does_within_its_budget(results, pair):
    features = pair.split("+")
    for captures, variant, is_compiled in results[pair]:
        assert captures <= 1 + ("shapes" in features)
        assert is_compiled == ("compile" in features)
        assert variant or "fused" not in features
