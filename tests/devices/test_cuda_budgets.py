"""Budgets under the CUDA allocator: its rounding, its fragmentation and the libraries' share."""

import copy
import gc
import logging
import os

import pytest
import torch
from torch import nn

import autoremat
from autoremat import devices
from autoremat.compat import memory

from mock_gpu import kit
from mock_gpu.kit import MIB

pytestmark = pytest.mark.cuda


def blocks(count=8):
    return kit.Net(kit.block() for _ in range(count)).cuda()


def rows(count):
    return torch.zeros(count, 256, device="cuda")


def reserve(mib):
    return torch.empty(int(mib * MIB), dtype=torch.uint8, device="cuda")


def card():
    return devices.of(torch.device("cuda", 0))


@pytest.mark.parametrize(
    ("setting", "is_exact"),
    [
        ("", False),
        ("expandable_segments:True", True),
        ("expandable_segments:True,max_split_size_mb:32", True),
        ("expandable_segments:True,roundup_power2_divisions:[4:2,64:8,>:1]", True),
        ("roundup_power2_divisions:4", False),
        ("max_split_size_mb:32", False),
        ("max_split_size_mb:32,max_non_split_rounding_mb:64", False),
    ],
)
def test_a_footprint_is_the_most_that_the_allocator_charges(setting, is_exact):
    before = card().identity()
    memory.configure(setting)
    assert (card().identity() != before) == bool(setting)
    for nbytes in (0, 1, 513, 5000, MIB, MIB + 1, 5 * MIB + 7, 33 * MIB + 1, 130 * MIB + 9):
        charges = []
        for larger in (0, 0.75, 18, 60):
            torch.cuda.empty_cache()
            reserve(nbytes / MIB + larger)  # It stays in the cache.
            held = torch.cuda.memory_allocated()
            tensor = torch.empty(nbytes, dtype=torch.uint8, device="cuda")
            charges.append(torch.cuda.memory_allocated() - held)
            del tensor
        assert max(charges) <= card().footprint(nbytes), nbytes
        assert not is_exact or set(charges) == {card().footprint(nbytes)}, nbytes


@pytest.mark.cuda(PYTORCH_CUDA_ALLOC_CONF="roundup_power2_divisions:4")
def test_the_budget_holds_when_the_allocator_rounds_up():
    x = rows(16500)
    assert kit.peak(kit.step_of(kit.optimize(blocks(), 600), x)) <= 600


@pytest.mark.cuda(PYTORCH_CUDA_ALLOC_CONF="max_split_size_mb:32")
def test_the_budget_holds_when_cached_blocks_are_not_split():
    x = rows(16384)
    model = kit.optimize(blocks(), 600, example_inputs=(x,))
    torch.cuda.empty_cache()
    [reserve(80) for _ in range(16)]  # As a longer batch leaves them.
    assert kit.peak(kit.step_of(model, x)) <= 600


def test_the_budget_holds_when_the_rounding_changes_between_steps():
    step = kit.step_of(kit.optimize(blocks(), 600), rows(16500))
    step()
    memory.configure("roundup_power2_divisions:2")
    assert kit.peak(step) <= 600


@pytest.mark.parametrize("how", ["example", "lazily", "moved later", "new stream"])
def test_the_first_step_fits_with_the_cublas_workspaces(how):
    x, model = rows(4096), blocks().to("cpu" if how == "moved later" else "cuda")
    kit.optimize(model, 176, example_inputs=(x,) if how in ("example", "new stream") else None)
    step = kit.step_of(model.cuda(), x)
    with torch.cuda.stream(torch.cuda.Stream() if how == "new stream" else None):
        assert kit.peak(step) <= 176


@pytest.mark.mock_gpu(MOCK_WORKSPACE=8 * MIB)
@pytest.mark.parametrize("is_on_disk", [False, True])
def test_a_planned_step_does_not_benchmark_convolutions_again(is_on_disk):
    torch.backends.cudnn.benchmark = True
    x = torch.zeros(32, 64, 64, 64, device="cuda")
    model = kit.Net(nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.GELU()) for _ in range(8))
    kit.optimize(model.cuda(), 320, example_inputs=(x,))
    if is_on_disk:
        stored = [path.read_text() for path in autoremat.cache.directory().rglob("costs/*")]
        assert stored and not any(f'"workspace": {9 * MIB}' in text for text in stored)
    assert kit.count("plans", kit.step_of(model, x)) == 0
    assert kit.peak(kit.step_of(model, x)) <= 320


def train_on_full_cards():
    model = kit.llama(layers=4, width=1024, vocabulary=32000)
    ids = torch.zeros(8, 2048, dtype=torch.long, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for mib in (7936, 8448, 8960):
        optimizer.state.clear()
        torch.cuda.empty_cache()
        os.environ["MOCK_MIB"] = str(mib)
        kit.optimize(
            model, "auto", optimizer=optimizer, exact=True, outputs=["loss"], time_limit=0.3
        )
        for _ in range(3):
            model(input_ids=ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.mock_gpu(PYTORCH_CUDA_ALLOC_CONF="roundup_power2_divisions:64")
def test_auto_turns_on_expandable_segments_and_says_so(caplog):
    train_on_full_cards()
    assert memory.settings()["expandable_segments"]
    assert set(memory.settings()["roundup_power2_divisions"].values()) == {64}
    [said] = (record for record in caplog.records if record.levelno >= logging.WARNING)
    assert "turned on expandable segments" in said.message


@pytest.mark.mock_gpu(PYTORCH_CUDA_ALLOC_CONF="expandable_segments:False")
def test_auto_survives_fragmentation_without_expandable_segments(caplog):
    train_on_full_cards()
    assert not memory.settings()["expandable_segments"]
    assert "max_split_size_mb" in caplog.text


def test_a_budget_in_bytes_leaves_the_allocator_as_it_is_unless_it_fills_the_card():
    before = memory.settings()
    kit.step_of(kit.optimize(blocks(2), 176), rows(4096))()
    assert memory.settings() == before
    kit.step_of(
        kit.optimize(blocks(2), int(0.8 * torch.cuda.mem_get_info()[0] / kit.MIB)), rows(4096)
    )()
    assert memory.settings()["expandable_segments"]


@pytest.mark.mock_gpu(MOCK_MIB=1024)
def test_auto_follows_memory_that_comes_and_goes():
    model = kit.optimize(blocks(), "auto")
    step, added = kit.step_of(model, rows(8192)), []
    for taken in (0, 1, 600, 601, 0):
        other = reserve(taken)
        step()
        added.append(autoremat.report(model).overhead)
        del other
    assert added[0] == added[1] == added[4] == 0 < added[2] == added[3]
    assert autoremat.report(model).solves <= 3


@pytest.mark.mock_gpu(MOCK_MIB=512)
@pytest.mark.parametrize("budget", ["100%", "4GiB"])
def test_a_plan_that_needs_more_than_is_free_is_refused_with_both_figures(budget):
    model = kit.optimize(blocks(), budget)
    with pytest.raises(autoremat.BudgetError, match=r"needs 6\d\d.* MiB.* only 4\d\d.* MiB"):
        kit.step_of(model, rows(8192))()
    kit.step_of(kit.optimize(model, "auto"), rows(8192))()


@pytest.mark.mock_gpu(MOCK_MIB=256)
def test_running_out_of_memory_while_planning_leaves_the_model_as_it_was():
    model = kit.Net([nn.BatchNorm2d(4), nn.Dropout(), nn.Conv2d(4, 1024, 1)]).cuda()
    x = torch.zeros(32, 4, 64, 64, device="cuda")
    kit.warm_up()
    versions = [tensor._version for tensor in model.state_dict().values()]
    names, generator, held = set(vars(model)), torch.cuda.get_rng_state(), card().allocated_bytes()
    with pytest.raises(autoremat.BudgetError, match=r"at least 512.* MiB, and 1\d\d.* MiB is free"):
        kit.optimize(model, "50%", exact=True, example_inputs=(x,))
    gc.collect()
    assert set(vars(model)) == names and card().allocated_bytes() == held
    assert [tensor._version for tensor in model.state_dict().values()] == versions
    assert torch.equal(torch.cuda.get_rng_state(), generator)
    assert all(weight.grad is None for weight in model.parameters())
    kit.step_of(kit.optimize(copy.deepcopy(model), "min"), x[:2])()


def test_an_overrun_is_noticed_below_an_earlier_peak():
    model = kit.optimize(blocks(4), 128)
    kit.step_of(model, rows(4096))()
    reserve(1024)
    loss, _held = model(rows(4096)), reserve(256)
    with pytest.warns(autoremat.BudgetWarning):
        loss.backward()


def test_optimizer_state_on_the_host_is_not_charged_to_the_card():
    def room(has_optimizer):
        model = blocks(4)
        copies = [nn.Parameter(torch.zeros(weight.shape)) for weight in model.parameters()]
        optimizer = torch.optim.Adam(copies) if has_optimizer else None
        autoremat.optimize(model, autoremat.Budget(total="512MiB"), optimizer=optimizer)
        kit.step_of(model, rows(1024))()
        return autoremat.report(model).budget

    kit.warm_up()
    assert room(True) == room(False)


@pytest.mark.mock_gpu
def test_hybrid_sharding_fits_with_gradients_that_wait_for_their_all_reduce():
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    mesh = torch.distributed.init_device_mesh("cuda", (4, 2), mesh_dim_names=("copies", "shards"))
    with torch.device("cuda"):
        model = kit.Net(kit.block(2048) for _ in range(8)).bfloat16()
        x = torch.zeros(4096, 2048, dtype=torch.bfloat16)
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(x.dtype, torch.float32))
    with pytest.raises(autoremat.BudgetError) as refusal:
        kit.optimize(model, 900, example_inputs=(x,))
    autoremat.optimize(model, refusal.value.minimum, example_inputs=(x,), time_limit=1)
    assert kit.peak(lambda: model(x).backward()) <= refusal.value.minimum / MIB


@pytest.mark.mock_gpu(MOCK_MIB=2048)
def test_auto_does_not_count_a_private_pool_as_free_and_prints_no_failed_mapping(capfd):
    kit.warm_up()
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        reserve(1280)
    model = kit.optimize(blocks(12), "auto")
    for _ in range(2):
        kit.step_of(model, rows(8192))()
    assert autoremat.report(model).budget < (2048 - 1280) * MIB
    assert "mapping failed" not in capfd.readouterr().err
    assert torch.cuda.get_per_process_memory_fraction() == 1


@pytest.mark.mock_gpu(MOCK_MIB=1024)
def test_batch_size_finders_take_a_refusal_for_running_out_of_memory():
    from accelerate.utils import find_executable_batch_size
    from lightning.pytorch.utilities.memory import is_oom_error

    model, smaller = kit.optimize(blocks(4), "auto", exact=True), iter([2**15, 2**13, 2**11])

    def train(count):
        kit.step_of(model, rows(count))()
        return count

    with pytest.raises(autoremat.BudgetError) as refusal:
        train(2**17)
    assert is_oom_error(refusal.value)
    del refusal
    assert find_executable_batch_size(train, 2**17, smaller.__next__)() < 2**17
