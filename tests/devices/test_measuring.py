"""What operators are measured on, and how much memory that takes."""

import copy
import os
import platform
import subprocess
import sys
import types

import pytest
import torch
from torch import nn
from torch.nn import functional

import autoremat
from autoremat import devices
from autoremat.devices import cpu, heap, randomness, sampling, stand_ins
from autoremat.devices.measure import least_seconds
from autoremat.ir.spec import Call, Operand, Outcome, Spec, substitute
from autoremat.passes.variants.fuse import costs as fused_costs

import meter
from helpers import QUICK, check

aten = torch.ops.aten
CPU = devices.of(devices.HOST)


def call_of(op, *args, **kwargs):
    storages = {}

    def operand(tensor):
        number = storages.setdefault(id(tensor.untyped_storage()), len(storages))
        return Operand(Spec.of(tensor, tensor.storage_offset()), number, False)

    return Call(op, *substitute((args, kwargs), torch.Tensor, operand))


def floats(*shape):
    return torch.empty(shape)


def integers(*shape, dtype=torch.long):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("left", "right"), [((256, 32), (4, 32, 64)), ((32, 256), (256, 64)), ((4, 32, 64), (64, 256))]
)
def test_the_groups_of_a_grouped_product_share_all_of_its_work(left, right):
    offsets = integers(4, dtype=torch.int32)
    call = call_of(aten._grouped_mm.default, floats(*left), floats(*right), offsets)
    assert stand_ins.of_call(call)[2].tolist() == [64, 128, 192, 256]


@pytest.mark.parametrize(
    "call",
    [
        call_of(aten.embedding.default, floats(50, 4), integers(3, 20)),
        call_of(aten.embedding_dense_backward.default, floats(60, 4), integers(60), 50, -1, False),
        call_of(aten.index_select.default, floats(4, 50), 1, integers(60)),
        call_of(aten.index_add.default, floats(50, 4), 0, integers(60), floats(60, 4)),
        call_of(aten.index.Tensor, floats(4, 50), [None, integers(60)]),
        call_of(aten.gather.default, floats(50, 4), 0, integers(60, 1).expand(60, 4)),
        call_of(aten.nll_loss_forward.default, floats(60, 50), integers(60), None, 1, -100),
    ],
    ids=lambda call: call.op.__name__,
)
def test_indices_are_spread_over_what_they_pick_from(call):
    [index] = (tensor for tensor in stand_ins.of_call(call) if tensor.dtype == torch.long)
    assert index.unique().tolist() == list(range(50))


@pytest.mark.parametrize(
    "call",
    [
        call_of(aten.repeat_interleave.Tensor, integers(7), output_size=100),
        call_of(aten.remainder.Tensor, integers(7), integers(7)),
        call_of(aten.floor_divide.default, integers(7), integers(7)),
        call_of(aten.segment_reduce.default, floats(30, 2), "sum", lengths=integers(4)),
        call_of(aten._embedding_bag.default, floats(9, 2), integers(30), integers(4)),
        call_of(aten.linalg_lu_solve.default, floats(4, 4), integers(4).int(), floats(4, 2)),
        call_of(aten.index.Tensor, floats(9, 3), [*integers(20, 2).unbind(1)]),
    ],
    ids=lambda call: call.op.__name__,
)
def test_operators_are_not_measured_on_integers_that_they_reject(call):
    assert CPU.glance(call).returns is not None


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(32, 4)
        self.weight, self.bias = (
            nn.Parameter(torch.randn(4, 32, 32)),
            nn.Parameter(torch.randn(4, 32)),
        )

    def forward(self, x):
        scores = self.router(x)
        expert, order = scores.argmax(1).sort()
        counts = (expert[:, None] == torch.arange(4)).sum(0)
        y = functional.grouped_mm(x[order], self.weight, offs=counts.cumsum(0).int())
        y = y + self.bias.repeat_interleave(counts, dim=0, output_size=len(x))
        return y.square().mean() + scores.square().mean()


def test_a_mixture_of_experts_is_traced_whole():
    report, _ = check(Experts(), (torch.randn(256, 32),), "min")
    assert not report.opaque


@pytest.mark.parametrize(
    "call",
    [
        call_of(aten.gelu_backward.default, floats(4, 999, 64), floats(4, 999, 64)),
        call_of(aten.mul.Tensor, floats(999, 4, 64).transpose(0, 1), floats(64)),
        call_of(aten.mul.Tensor, *floats(999, 512).chunk(2, 1)),
        call_of(aten.add.Tensor, floats(999, 256).bfloat16(), floats(999, 1)),
        call_of(aten.slice_backward.default, floats(1, 255, 999), [1, 256, 999], 1, 0, -1, 1),
        call_of(aten._log_softmax.default, floats(999, 256), 1, False),
        call_of(aten._log_softmax.default, floats(999, 256)[:, :200], 1, False),
        call_of(aten.mm.default, floats(999, 256).T, floats(999, 16)),
    ],
    ids=lambda call: call.op.__name__,
)
def test_a_sample_of_rows_fits_and_tells_what_all_of_them_do(call, empty_cache):
    found, room = [], 1 << 19
    sampler = sampling.Sampler(CPU.probe(), CPU, room)
    assert meter.peak(lambda: found.append(sampler(call))) <= room
    [sampled], whole = found, CPU.probe()(call)
    assert sampled.returns.spec.same_layout(whole.returns.spec)
    assert (sampled.returns.nbytes, sampled.reusable) == (whole.returns.nbytes, whole.reusable)
    assert whole.workspace <= sampled.workspace <= 1.1 * whole.workspace


@pytest.mark.parametrize(("rows", "seconds"), [(8191, 0), (8192, 32)])
def test_a_sample_s_time_has_the_page_faults_of_the_whole_result(
    rows, seconds, empty_cache, monkeypatch
):
    monkeypatch.setattr(heap, "fresh_byte_seconds", lambda: 1 / 2**20)
    call = call_of(aten.neg.default, floats(rows, 1024))
    outcome = sampling.Sampler(CPU.probe(), CPU, 1 << 20)(call)
    assert outcome.seconds == pytest.approx(seconds, abs=8)
    assert outcome.seconds * outcome.saved_in_place >= 0.99 * seconds
    assert sampling.Sampler(CPU.glance, CPU, 1 << 20)(call).seconds == 0


@pytest.mark.cuda
def test_a_small_sample_on_a_card_is_not_priced_as_if_each_row_read_the_weight():
    device = devices.of(torch.device("cuda", 0))
    weight = Spec((4096, 4096), (4096, 1), torch.bfloat16, device.place)
    operands = Operand(weight.contiguous((1 << 16, 4096)), 0, False), Operand(weight, 1, False)
    call = Call(aten.mm.default, operands, {})
    sampled = sampling.Sampler(device.probe(), device, weight.nbytes + (1 << 20))(call)
    assert sampled.seconds <= 3 * device.probe()(call).seconds


def test_the_price_of_fresh_memory_is_the_same_in_the_next_process(empty_cache):
    first = CPU.mapping_seconds(heap.ALWAYS_MAPPED)
    cpu._fresh_byte.cache_clear()
    assert CPU.mapping_seconds(heap.ALWAYS_MAPPED) == first > 0


def test_a_loss_head_that_is_measured_in_smaller_chunks_is_priced_for_its_own():
    def probe(call):
        x, *_, chunk = call.args
        chunks.append(chunk)
        return Outcome([], seconds=x.spec.shape[0] * (1 + 64 / chunk))

    chunks, labels = [], torch.zeros(1024, dtype=torch.long)
    op = torch.ops.autoremat.linear_cross_entropy.default
    call = call_of(op, floats(1024, 8), floats(4096, 8), None, labels, -100, 256)
    seconds = fused_costs._in_smaller_chunks(probe, 1 << 20, call).seconds
    assert max(chunks) == 32
    assert seconds == pytest.approx(probe(call).seconds)


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(2003, 32), nn.Linear(32, 2003)
        self.mlp = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32))

    def forward(self, ids):
        return functional.cross_entropy(self.head(self.mlp(self.embed(ids))), ids)


@pytest.mark.parametrize(
    ("budget", "options"),
    [
        ("4MiB", {}),
        (autoremat.Budget(total="4MiB"), {}),
        ("10%", {}),
        ("min", {}),
        ("min", {"exact": True}),
        ("min", {"policy": autoremat.Policy()}),
    ],
    ids=str,
)
def test_the_steps_that_plan_are_within_the_budget(budget, options, empty_cache):
    model = autoremat.optimize(Language(), budget, time_limit=QUICK, **options)
    for rows in (1024, 1500, 1300):
        ids = torch.randint(2003, (rows,))
        peak = meter.peak(lambda ids=ids: (model(ids).backward(), model.zero_grad()))
        assert peak <= autoremat.report(model).budget, rows


def test_an_elementwise_chain_is_measured_in_the_room_that_it_runs_in(empty_cache):
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.SiLU(), nn.Linear(256, 1))
    autoremat.optimize(model, "min", exact=True, time_limit=QUICK)
    x = torch.randn(4096, 64)
    assert meter.peak(lambda: model(x).sum().backward()) <= autoremat.report(model).budget


def test_the_step_that_plans_again_is_within_the_budget(empty_cache):
    """Another loss gives the backward other operators, one of which reads a weight of 4 MiB."""
    frozen = nn.Linear(1024, 1024).requires_grad_(False)
    model, x = nn.Sequential(nn.Linear(8, 1024), nn.Tanh(), frozen), torch.randn(32, 8)
    plain = copy.deepcopy(model)
    autoremat.optimize(model, "1MiB", exact=True, time_limit=QUICK)
    for loss in (lambda y: y.square().mean(), torch.sum):
        assert meter.peak(lambda loss=loss: loss(model(x)).backward()) <= 1 << 20
        loss(plain(x)).backward()
    assert torch.equal(model[0].weight.grad, plain[0].weight.grad)


@pytest.mark.parametrize("share", [False, True])
def test_a_backward_that_was_not_expected_is_measured_within_the_budget(share, empty_cache):
    """A loss on the first output alone gives an LSTM's backward other operands, and one of those is
    as large as all that a layer keeps."""
    plain, batches = nn.LSTM(32, 32, 4), [torch.randn(12, rows, 32) for rows in (64, 48)]
    model = copy.deepcopy(plain)

    def step(model, x):
        model.zero_grad()
        return meter.peak(lambda: model(x)[0].square().mean().backward())

    budget = 0.6 if share else int(0.6 * step(plain, batches[0]))
    autoremat.optimize(model, budget, exact=True, time_limit=QUICK)
    with pytest.warns(UserWarning, match="each new shape"):
        for x in batches:
            assert step(model, x) <= autoremat.report(model).budget < step(plain, x)
            assert torch.equal(model.weight_ih_l0.grad, plain.weight_ih_l0.grad)


def test_a_copy_of_a_weight_is_measured_in_the_room_of_that_copy(empty_cache):
    weight = torch.randn(256, 256)
    operand = Operand(Spec.of(weight), 0, False, resident=lambda: weight)
    assert (
        meter.peak(lambda: CPU.probe()(Call(aten.clone.default, (operand,), {})))
        <= weight.nbytes + 64
    )


def test_measuring_does_not_copy_the_state_of_a_generator_that_it_leaves_alone(empty_cache):
    call = call_of(aten.native_batch_norm.default, floats(4, 10), *[None] * 4, True, 0.5, 1e-5)
    assert meter.peak(lambda: CPU.probe()(call)) <= 1024 < CPU.replay_bytes


@pytest.mark.parametrize("draw", [torch.rand, torch.randn])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_every_draw_is_seen_to_move_a_generator(draw, dtype):
    """Every other normal number was held back from an earlier draw."""
    generator = torch.Generator()
    for _ in range(4):
        saved = randomness.save(generator)
        assert not randomness.has_moved(generator, saved)
        draw(1, dtype=dtype, generator=generator)
        assert randomness.has_moved(generator, saved)


def test_planning_under_the_profiler_and_autocast_ends(empty_cache):
    """In a process of its own, since the fault is a deadlock."""
    script = """if True:
        import torch, autoremat
        model = autoremat.optimize(torch.nn.Linear(8, 8), "min")
        with torch.profiler.profile(), torch.autocast("cpu", torch.bfloat16):
            model(torch.randn(4, 8)).float().mean().backward()
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], env=environment, timeout=120, check=True)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is glibc that trims its heap")
def test_an_operator_is_timed_without_the_faults_of_a_heap_that_was_trimmed():
    script = """
import resource, numpy as np
from autoremat.devices import heap

def run():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [np.ones(100 << 10, np.uint8) for _ in range(200)]
    faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)

faults = []
run(), run(), heap.seconds(run)
print(faults[1], faults[-1])
"""
    settings = os.environ | {"MALLOC_TRIM_THRESHOLD_": "131072"}
    output = subprocess.check_output([sys.executable, "-c", script], env=settings)
    alone, timed = map(int, output.split())
    assert timed < alone / 10


@pytest.mark.parametrize(
    ("timings", "least"),
    [([0.06, 0.03, 0.01], 0.01), ([0.6], 0.6), ([0.002] * 6 + [0.001], 0.001)],
)
def test_a_burst_of_other_work_does_not_become_an_operators_time(timings, least):
    left = iter(timings)
    device = types.SimpleNamespace(seconds=lambda call, run: next(left))
    assert least_seconds(lambda: None, device) == least
    assert not list(left)


def test_a_workspace_counts_what_each_of_a_kernel_s_threads_takes():
    x = torch.randn(12, 3, 197, 64)
    out, sums = aten._scaled_dot_product_flash_attention_for_cpu(x, x, x)

    def backward():
        op = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return op(out, x, x, x, out, sums, 0.0, False)

    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert 0 <= CPU.peak(backward) - max(meter.peak(backward) for _ in range(10)) <= 256
    finally:
        torch.set_num_threads(before)
