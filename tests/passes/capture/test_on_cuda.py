"""What only CUDA's operators, streams and graphs bring to a trace."""

import gc
import random
import weakref

import pytest
import torch
from capture_kit import Tracing
from torch import nn

import autoremat
from autoremat.passes.capture import launches

from helpers import assert_same, outcome, train_step, twins
from mock_gpu import kit

CARDS = [pytest.param(n, marks=pytest.mark.mock_gpu(MOCK_MAJOR=n)) for n in (9, 8)]


def padded(length):
    ids = torch.zeros(2, length, dtype=torch.long, device="cuda")
    return {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}


@pytest.mark.cuda
def test_padded_batches_of_many_lengths_train():
    """cuDNN's and flash attention return the lengths as numbers, for their backward."""
    model = kit.optimize(kit.llama(layers=1), "1GiB", exact=True)
    with kit.masks_have_padding():
        for length in (512, 384, 448, 301):
            kit.text_step(model, length, masked=True)()
    report = autoremat.report(model)
    assert report.captures <= 3 and not report.opaque


@pytest.mark.parametrize("major", CARDS)
def test_two_captures_serve_twenty_lengths_with_lora(major):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], lora_dropout=0.05)
    tracing = Tracing(peft.get_peft_model(kit.llama(layers=1), settings))
    lengths = [512, 384, *random.Random(0).sample(range(9, 8193), 15), 8192, 64, 33]
    with kit.masks_have_padding(), torch.autocast("cuda", torch.bfloat16, enabled=major == 9):
        for length in lengths:
            tracing(**padded(length))
    assert tracing.captures == 2


@pytest.mark.parametrize(("masked", "second"), [(False, 384), (True, 384), (True, 301)])
@pytest.mark.parametrize("major", CARDS)
def test_attention_is_not_traced_for_each_length(major, masked, second):
    class Attention(nn.Linear):
        def forward(self, x, mask):
            query, key, value = super().forward(x).unflatten(-1, (3, 4, 64)).permute(2, 0, 3, 1, 4)
            return nn.functional.scaled_dot_product_attention(query, key, value, mask).sum()

    model = kit.optimize(Attention(256, 768, device="cuda", dtype=torch.bfloat16), "1GiB")
    for length in (512, second, 448, 256, 320, 500, 301, 7):
        x = torch.zeros(4, length, 256, device="cuda", dtype=torch.bfloat16)
        mask = torch.ones(4, 1, length, length, device="cuda", dtype=torch.bool)
        kit.step_of(model, x, mask if masked else None)()
    report = autoremat.report(model)
    assert report.captures <= 3 and not report.opaque


@pytest.mark.cuda
@pytest.mark.parametrize(("kind", "dropout"), [(nn.LSTM, 0.1), (nn.GRU, 0.0)])
def test_a_cudnn_recurrent_layer_is_traced_and_fits(kind, dropout):
    model = recurrent_net(kind, dropout)
    step = kit.step_of(model, torch.zeros(128, 32, 256, device="cuda"))
    step()
    kit.optimize(model, 300)
    assert max(kit.peak(step) for _ in range(2)) <= 300
    report = autoremat.report(model)
    assert not report.opaque
    assert "rnn_dropout_state" not in str([layer.reruns for layer in report.layers])


@pytest.mark.real_gpu
@pytest.mark.parametrize(("kind", "dropout"), [(nn.LSTM, 0.1), (nn.GRU, 0.0)])
def test_a_cudnn_recurrent_layer_gives_the_same_bits(kind, dropout):
    (model, plain), x = twins(recurrent_net(kind, dropout), "min"), torch.randn(16, 8, 256).cuda()
    for seed in range(2):
        assert_same(*(outcome(m, lambda m: train_step(m, (x,)), seed) for m in (model, plain)))


def recurrent_net(kind, dropout):
    class Recurrent(kind):
        def forward(self, x):
            return super().forward(x)[0]

    pairs = ((Recurrent(256, 256, 2, dropout=dropout), kit.block()) for _ in range(4))
    return kit.Net(layer for pair in pairs for layer in pair).cuda()


def in_a_side_stream(stream, x):
    with torch.cuda.stream(stream):
        return x * 2


def in_a_generic_stream(stream, x):
    with torch.Stream(stream.stream_id, stream.device_index, stream.device_type):
        return x * 2


STREAMS = {
    "wait_stream": lambda stream, x: torch.cuda.current_stream().wait_stream(stream),
    "wait for an event": lambda stream, x: stream.ready.wait(),
    "record an event": lambda stream, x: stream.ready.record(),
    "synchronize": lambda stream, x: torch.cuda.synchronize(),
    "record_stream": lambda stream, x: x.record_stream(stream),
    "side stream": in_a_side_stream,
    "generic side stream": in_a_generic_stream,
}


class Streamed(kit.Net):
    def forward(self, x):
        self.use(self.stream, x)
        return super().forward(x)


def streamed(use):
    model = Streamed([kit.block()]).cuda()
    model.use, model.stream = use, torch.cuda.Stream()
    model.stream.ready = model.stream.record_event()
    return model, torch.zeros(512, 256, device="cuda")


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:autoremat cannot trace")
@pytest.mark.parametrize("name", STREAMS)
def test_streams_and_events_are_cuts_or_need_the_tape(name):
    model, x = streamed(STREAMS[name])
    kit.step_of(kit.optimize(model, "1GiB"), x)()
    assert bool(autoremat.report(model).opaque) == ("stream" in name and name != "wait_stream")
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


@pytest.mark.mock_gpu
@pytest.mark.filterwarnings("ignore:autoremat cannot trace")
def test_a_wait_for_another_stream_is_kept():
    model, x = streamed(STREAMS["wait_stream"])
    kit.optimize(model, "1GiB")
    for _ in range(2):
        kit.step_of(model, x)()
    assert kit.count("waits", lambda: model(x)) >= 1


def in_a_cuda_graph(step):
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
        step()


@pytest.mark.cuda
@pytest.mark.parametrize("masked", [False, True])
def test_a_planned_step_can_be_captured_in_a_cuda_graph(masked, recwarn):
    model = kit.optimize(kit.llama(layers=1), "1GiB", exact=True)
    in_a_cuda_graph(kit.text_step(model, 512, masked=masked))
    assert any("value is assumed" in str(warning.message) for warning in recwarn) == masked
    assert autoremat.report(model).captures == 1


@pytest.mark.mock_gpu
def test_the_first_attention_of_a_process_gets_the_kernel_that_plain_pytorch_picks():
    model = kit.optimize(kit.llama(layers=1), "1GiB", exact=True)
    kit.text_step(model, 256)()
    assert "cudnn_attention" in autoremat.report(model).fx_code()


@pytest.mark.cuda
def test_a_draw_is_not_recomputed_in_a_cuda_graph():
    from autoremat.devices import randomness

    source, x = randomness.default_generator(torch.device("cuda")), torch.ones(8, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.add_(1)
        saved = randomness.save(source)
    with pytest.raises(RuntimeError, match="cannot draw the same ones twice"):
        randomness.replay(source, saved, torch.ops.aten.rand_like.default, x)


@pytest.mark.cuda
def test_a_deleted_model_is_freed():
    kit.warm_up()
    gc.collect()
    before = torch.cuda.memory_allocated()
    model = kit.optimize(kit.llama(layers=1), "1GiB")
    for length in (512, 512, 384, 256):
        kit.text_step(model, length)()
    weight = weakref.ref(next(model.parameters()))
    del model
    gc.collect()
    assert weight() is None
    assert torch.cuda.memory_allocated() <= before + 2 * kit.MIB  # cuBLASLt's workspaces.


@pytest.mark.cuda
def test_a_triton_launch_is_one_operator_of_the_graph():
    swiglu = pytest.importorskip("liger_kernel.ops.swiglu")

    class Gated(nn.Linear):
        def forward(self, x):
            return swiglu.LigerSiLUMulFunction.apply(super().forward(x), x).sum()

    model = kit.optimize(Gated(64, 64, device="cuda"), "1GiB")
    for rows in (8, 8, 16):
        kit.step_of(model, torch.zeros(rows, 64, device="cuda"))()
    report = autoremat.report(model)
    assert not report.opaque and "swiglu_forward_kernel" in report.fx_code()


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["qwen3_moe", "vit", "resnet"])
def test_other_architectures_are_traced(name):
    from architectures import ARCHITECTURES

    model, draw = ARCHITECTURES[f"transformers/{name}"].build()
    tracing = Tracing(model.to("cuda", torch.bfloat16).train())
    with kit.masks_have_padding():
        for less in (0, 1, 2):
            batch = {key: x.cuda() for key, x in draw(less).items()}
            tracing(**{k: x.bfloat16() if x.is_floating_point() else x for k, x in batch.items()})
    assert tracing.captures <= 3 and not tracing.latest.captures.fixed_shapes


@pytest.mark.cuda
def test_a_kernels_stores_are_found_in_every_branch_on_a_number():
    triton, tl = map(pytest.importorskip, ("triton", "triton.language"))

    @triton.jit
    def kernel(source, count, small, scale, large):
        value = tl.load(source) * scale.to(tl.float32)
        if count > 100:
            tl.store(large, value)
        else:
            tl.store(small, value)

    x = torch.zeros(2, device="cuda")
    launch, _ = launches.prepared(kernel, (1,), (x, 7, x, 0.5, x), {})
    assert [launch.names[at - 1] for at in launch.written_arguments] == ["small", "large"]
