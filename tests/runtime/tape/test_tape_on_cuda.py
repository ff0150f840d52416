"""The tape under CUDA's allocator, generator, libraries and backward thread."""

import pytest
import torch
from torch import nn

import autoremat

from mock_gpu import kit

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.filterwarnings("ignore:autoremat cannot trace"),
]


class Reads(nn.Module):
    """Sends its model to the tape."""

    def forward(self, x):
        torch.zeros(1).data_ptr()
        return x


def mlps(*extra):
    return kit.Net([Reads(), *(kit.block(256, *extra) for _ in range(8))]).cuda()


def rows(count=8192):
    return torch.zeros(count, 256, device="cuda")


def plain_peak(step):
    step()
    return kit.peak(step)


def assert_fits(model, step, share):
    budget = share * plain_peak(step)
    kit.optimize(model, budget, exact=True)
    peaks = [kit.peak(step) for _ in range(4)]
    assert max(peaks) <= budget, [peak / budget for peak in peaks]
    assert autoremat.report(model).opaque


def under_within(step, mib):
    return autoremat.within(int(mib * kit.MIB), time_limit=1)(step)


@pytest.mark.parametrize("cache", [False, True])
def test_autocast_and_its_cache_of_weights(cache):
    model = kit.Net([Reads(), *(kit.block(1024) for _ in range(8))]).cuda()
    x = torch.zeros(8192, 1024, device="cuda")

    def step():
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=cache):
            loss = model(x)
        loss.backward()
        model.zero_grad()

    assert_fits(model, step, 0.5)


def test_dropout_is_recomputed_and_leaves_the_generator_as_plain_pytorch_does():
    model = mlps(nn.Dropout(0.1))
    step, states = kit.step_of(model, rows()), []

    def seeded():
        torch.manual_seed(0)
        step()
        states.append(torch.cuda.get_rng_state().tolist())

    assert_fits(model, seeded, 0.3)
    assert all(state == states[0] for state in states)
    assert "dropout" in str([layer.reruns for layer in autoremat.report(model).layers])


@pytest.mark.parametrize("masked", [False, True])
def test_within_holds_a_llama_at_changing_lengths(masked):
    model = kit.llama(attention_dropout=0.1)
    with kit.masks_have_padding():
        steps = [kit.text_step(model, n, masked=masked) for n in (1024, 1024, 1024, 900, 1100, 640)]
        budget = 0.45 * plain_peak(steps[0])
        run = under_within(lambda step: step(), budget)
        peaks = [kit.peak(lambda step=step: run(step)) for step in steps]
    assert max(peaks) <= budget, [peak / budget for peak in peaks]


def test_within_holds_convolutions():
    pairs = ((nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(True)) for _ in range(8))
    model = kit.Net(nn.Sequential(*pair) for pair in pairs).cuda()
    step = kit.step_of(model, torch.zeros(32, 64, 64, 64, device="cuda"))
    budget = 0.5 * plain_peak(step)
    step = under_within(step, budget)
    assert max(kit.peak(step) for _ in range(3)) <= budget


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_a_cudnn_lstm_fits(dropout):
    class Recurrent(nn.LSTM):
        def forward(self, x):
            return super().forward(x)[0]

    pairs = (nn.Sequential(Recurrent(256, 256, 2, dropout=dropout), kit.block()) for _ in range(4))
    model = kit.Net([Reads(), *pairs]).cuda()
    assert_fits(model, kit.step_of(model, torch.zeros(128, 32, 256, device="cuda")), 0.8)


@pytest.mark.parametrize("how", ["optimize", "within"])
def test_the_first_step_fits_with_cold_libraries(how):
    model = mlps()
    step = kit.step_of(model, rows())
    if how == "within":
        step = under_within(step, 300)
    else:
        kit.optimize(model, 300)
    assert max(kit.peak(step) for _ in range(3)) <= 300


@pytest.mark.mock_gpu(MOCK_MIB=1536)
@pytest.mark.parametrize("how", ["optimize", "within"])
def test_auto_trains_what_does_not_fit_the_card(how):
    model = mlps()
    step = kit.step_of(model, rows(32768))
    if how == "within":
        step = autoremat.within("auto", time_limit=1)(step)
    else:
        kit.optimize(model, "auto")
    assert max(kit.peak(step) for _ in range(3)) < 8 * 2 * 128


@pytest.mark.parametrize("how", ["optimize", "within"])
@pytest.mark.parametrize("earlier_peak", [0, 4096])
def test_going_over_warns_once_with_the_peak(how, earlier_peak):
    kit.warm_up()
    model = mlps()
    step = kit.step_of(model, rows())
    subject = step = under_within(step, 40) if how == "within" else step
    if how == "optimize":
        subject = kit.optimize(model, 40)
    torch.empty(earlier_peak * kit.MIB, dtype=torch.uint8, device="cuda")
    before = torch.cuda.memory_allocated()
    with pytest.warns(autoremat.BudgetWarning, match="above its budget") as caught:
        step()
    assert sum(w.category is autoremat.BudgetWarning for w in caught) == 1
    if not earlier_peak:
        measured = autoremat.report(subject).measured_peak
        assert measured == torch.cuda.max_memory_allocated() - before


@pytest.mark.mock_gpu
def test_a_step_waits_for_the_device_no_more_than_a_plain_one():
    model = kit.llama(layers=2)
    step = kit.text_step(model, 1024)
    budget, plain = 0.6 * plain_peak(step), kit.count("syncs", step)
    model.register_forward_pre_hook(lambda *_: torch.zeros(1).data_ptr() and None)
    step = under_within(step, budget)
    assert max(kit.count("syncs", step) for _ in range(3)) <= plain + 2


def test_a_step_can_be_captured_in_a_cuda_graph():
    step, stream = (
        under_within(kit.step_of(kit.Net(kit.block() for _ in range(8)).cuda(), rows()), 400),
        torch.cuda.Stream(),
    )
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        step()
    assert torch.cuda.max_memory_allocated() - before <= 400 * kit.MIB


def checkpointed_peak(model, step):
    model.gradient_checkpointing_enable()
    peak = plain_peak(step)
    model.gradient_checkpointing_disable()
    model.disable_input_require_grads()
    return peak


@pytest.mark.parametrize("budget", ["min", "checkpointing's"])
def test_a_llama_with_liger_kernels_saves_what_checkpointing_does(budget):
    pytest.importorskip("liger_kernel.transformers").apply_liger_kernel_to_llama()
    model = kit.llama()
    step = kit.text_step(model, 2048)
    theirs = checkpointed_peak(model, step)
    kit.optimize(model, budget if budget == "min" else theirs)
    peaks = [kit.peak(step) for _ in range(3)]
    assert max(peaks) <= theirs, [peak / theirs for peak in peaks]


def test_a_triton_kernel_that_is_first_launched_in_the_step():
    pytest.importorskip("triton")
    from gpu_checks.raw_kernel import Scaled

    kit.warm_up()
    model = kit.Net(kit.block(256, Scaled()) for _ in range(6)).cuda()
    step = kit.step_of(kit.optimize(model, 400), rows())
    assert max(kit.peak(step) for _ in range(3)) <= 400


def test_bitsandbytes_layers_fit():
    bnb = pytest.importorskip("bitsandbytes")

    def quantized(*sizes):
        return bnb.nn.Linear4bit(*sizes, compute_dtype=torch.float32, quant_type="nf4")

    blocks = (
        (quantized(256, 1024), nn.GELU(), quantized(1024, 256), nn.Linear(256, 256))
        for _ in range(12)
    )
    model = kit.Net([Reads(), *(nn.Sequential(*block) for block in blocks)]).cuda()
    assert_fits(model, kit.step_of(model, rows()), 0.5)
