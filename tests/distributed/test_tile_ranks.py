"""Tiles, offload and parked weights on two real ranks."""

from unittest import mock

import pytest
import torch
from ranks_kit import Results
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import autoremat
from autoremat.compat import dtensors
from autoremat.devices import folder
from autoremat.passes.variants.changes import Tile
from autoremat.planning import choices

import meter

BUDGET, OFFLOAD_BUDGET = 3 << 20, 9 << 20


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.Linear(8, 1024), nn.GELU(), nn.Linear(1024, 8)) for _ in range(2))
        )
        self.head = nn.Linear(8, 2048)

    def forward(self, x, labels):
        return functional.cross_entropy(self.head(self.blocks(x)), labels, label_smoothing=0.1)


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def trained(wrap, rank, rows, budget, tolerance, **options):
    """The second step's peak and the report, once the gradients match a plain model's."""
    model, plain = wrap(Model()), wrap(Model())
    autoremat.optimize(model, budget, time_limit=0.2, **options)
    torch.manual_seed(rank)
    batch = torch.randn(rows, 8), torch.randint(2048, (rows,))
    for _ in range(2):
        plain(*batch).backward()
        peak = meter.peak(lambda: model(*batch).backward())
    ours, theirs = ([dtensors.local(p.grad) for p in m.parameters()] for m in (model, plain))
    torch.testing.assert_close(ours, theirs, **tolerance)
    return peak, autoremat.report(model)


def case(wrap):
    def on_rank(rank):
        peak, report = trained(wrap, rank, 1024, BUDGET, {"rtol": 1e-4, "atol": 1e-6})
        return peak, len(report._variant)

    return on_rank


def offloading(wrap):
    def on_rank(rank):
        folder.Folder._measured_speed, folder._LATENCY = lambda _: 1e12, 0.0
        options = {"exact": True, "offload": "64MiB"}
        peak, report = trained(wrap, rank, 256, OFFLOAD_BUDGET, {"rtol": 0, "atol": 0}, **options)
        return peak, report.host_peak

    return on_rank


class Attention(nn.Linear):
    def __init__(self):
        super().__init__(16, 16)
        self.qkv = nn.Linear(16, 48)

    def forward(self, x):
        q, k, v = (part.unflatten(-1, (4, 4)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return super().forward(mixed.transpose(1, 2).flatten(2))


class Attentive(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(Attention(), Attention())

    def forward(self, x):
        return self.blocks(x).square().mean()


def along(wrap, *tiles):
    def on_rank(rank):
        model, plain, x = wrap(Attentive()), wrap(Attentive()), torch.randn(5, 9, 16) + rank
        autoremat.optimize(model, BUDGET, time_limit=0.2)
        with mock.patch.object(choices, "pick", lambda *_: tiles):
            for each in (model, plain) * 2:
                each(x).backward()
        grads = ([dtensors.local(p.grad) for p in m.parameters()] for m in (model, plain))
        torch.testing.assert_close(*grads)
        return [op.name for op in autoremat.report(model)._problem.ops].count("tiles")

    return on_rank


def parked(rank):
    """Each rank starts with other weights, and DDP gives them all the first one's."""

    def build():
        torch.manual_seed(rank)
        model = nn.Sequential(*(m for _ in range(8) for m in (nn.Linear(256, 256), nn.Tanh())))
        for layer in model[::2]:
            layer.weight.requires_grad_(False)
        return model

    model = DistributedDataParallel(autoremat.park(build(), "cpu"))
    plain, x = DistributedDataParallel(build()), torch.randn(8, 256)
    autoremat.optimize(model, "1MiB", exact=True, time_limit=0.2)
    peaks = [meter.peak(lambda: model(x).sum().backward()) for _ in range(2)]
    for _ in range(2):
        plain(x).sum().backward()
    ours, theirs = (
        [p.grad if p.grad is not None else p + 0 for p in m.parameters()] for m in (model, plain)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    with pytest.raises(ValueError, match="FSDP"):
        autoremat.park(sharded(Model()), "cpu")
    return max(peaks)


WRAPPERS = {"ddp": DistributedDataParallel, "fsdp": sharded}
CASES = {name: case(wrap) for name, wrap in WRAPPERS.items()}
CASES |= {f"heads {n}": along(wrap, Tile("blocks.*[heads]", 1)) for n, wrap in WRAPPERS.items()}
CASES |= {f"samples {n}": along(wrap, Tile("samples", 2)) for n, wrap in WRAPPERS.items()}
CASES |= {"parked": parked}
CASES |= {f"offload {name}": offloading(wrap) for name, wrap in WRAPPERS.items()}


@pytest.fixture(scope="module")
def results():
    return Results(__name__, 2, timeout=300)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_head_and_mlps_in_tiles_give_plain_gradients_within_the_budget(results, wrapper):
    for peak, changes in results[wrapper]:
        assert peak <= BUDGET
        assert changes == 2


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_offload_gives_identical_gradients_within_the_budget(results, wrapper):
    for peak, offloaded in results[f"offload {wrapper}"]:
        assert peak <= OFFLOAD_BUDGET and offloaded


@pytest.mark.parametrize(
    ("case", "loops"),
    [("heads ddp", 4), ("heads fsdp", 4), ("samples ddp", 1), ("samples fsdp", 0)],
)
def test_other_axes_give_plain_gradients(results, case, loops):
    assert results[case] == [loops] * 2


def test_parked_weights_follow_the_first_rank_and_give_identical_gradients(results):
    assert max(results["parked"]) <= 1 << 20
