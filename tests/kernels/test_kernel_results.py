"""Every operator against autograd in float64. The interpreter's turn is in test_kernel_triton."""

import math

import kernel_cases as cases
import pytest
import torch
import torch.nn.functional as F
from kernel_kit import BACKENDS, INTERPRETING, backend, each_float

from autoremat.kernels import dispatch, ops

ALL = [True] * 3


@pytest.fixture(params=BACKENDS, scope="module")
def where(request):
    with backend(request.param):
        yield request.param


@pytest.fixture(autouse=True)
def _seeded(where):
    torch.manual_seed(0)


@pytest.fixture
def kernels_only(where, monkeypatch):
    """Fails a test whose calls were left to the references, where there are kernels."""
    if where == "reference":
        return

    def run(reference, *args):
        first = next(arg for arg in args if isinstance(arg, torch.Tensor))
        assert dispatch.is_accelerated(first.device)
        return dispatch.load(reference)(*args)

    monkeypatch.setattr(ops, "run", run)


def check(case, dtype):
    before = [t.clone() for t in case.inputs if t is not None]
    (error,) = case.errors(case.fused)
    assert error <= cases.TOLERANCE[dtype]
    assert all(map(torch.equal, before, [t for t in case.inputs if t is not None]))


def head(rows, classes, dtype=torch.float32, width=12):
    x = torch.randn(rows, width + 3, dtype=dtype)[:, 1:-2]
    weight = (torch.randn(width, classes) / math.sqrt(width)).to(dtype).T
    labels = torch.randint(classes, (rows + 1, 2))[1:, 0]
    labels[1::4] = -100
    return x, weight, torch.randn(classes, dtype=dtype), labels


def both_ways(x, weight, bias, labels, scale=1.0, ignore=-100, chunk=4, wanted=ALL):
    """[loss_sum, count, *gradients], from the pair of operators and from the single one."""
    args = x, weight, bias, labels
    total, count, lse = ops.linear_cross_entropy(*args, ignore, chunk)
    scale = torch.tensor(scale)
    grads = ops.linear_cross_entropy_backward(scale, *args, lse, ignore, chunk, wanted)
    single = ops.linear_cross_entropy_and_gradients(*args, ignore, chunk, wanted)
    return [total, count, *grads], single


@each_float
def test_self_checks_pass(where, dtype):
    device = torch.empty(0).device
    assert {ops.uses_triton(op, device, dtype) for op in ops.OPERATORS} == {where != "reference"}


@each_float
@pytest.mark.parametrize("one_pass", [False, True])
@pytest.mark.parametrize(
    ("rows", "classes", "chunk", "biased"),
    [(7, 4099, 3, True), (9, 33, 64, False), (1, 5, 1, True)],
)
def test_loss(kernels_only, dtype, one_pass, rows, classes, chunk, biased):
    x, weight, bias, labels = head(rows, classes, dtype)
    check(cases.loss(x, weight, bias if biased else None, labels, chunk, one_pass), dtype)


@pytest.mark.parametrize("wanted", [[True, False, False], [False, True, True], [False] * 3])
def test_loss_returns_only_the_wanted_gradients(wanted):
    args = head(6, 11)
    for full, some in zip(both_ways(*args), both_ways(*args, wanted=wanted), strict=True):
        kept = [t for t, want in zip(full, [True, True, *wanted], strict=True) if want]
        torch.testing.assert_close(some, kept, rtol=0, atol=0)


def test_a_real_class_can_be_ignored():
    x, weight, bias, _ = head(6, 11)
    labels = torch.tensor([0, 3, 0, 10, 1, 0])
    logits = F.linear(x, weight, bias)
    total, count, lse = ops.linear_cross_entropy(x, weight, bias, labels, 0, 4)
    assert count == 3
    torch.testing.assert_close(total / count, F.cross_entropy(logits, labels, ignore_index=0))
    torch.testing.assert_close(lse, logits.logsumexp(1))


@pytest.mark.parametrize("scale", [math.inf, math.nan])
@pytest.mark.parametrize("rows", [0, 5])
def test_with_no_live_label_the_mean_is_nan_and_gradients_are_zero(scale, rows):
    x, weight, bias, labels = head(rows, 11)
    for total, count, *grads in both_ways(x, weight, bias, labels.fill_(-100), scale):
        assert total == 0 and count == 0
        torch.testing.assert_close(grads, [torch.zeros_like(t) for t in (x, weight, bias)])


@pytest.mark.parametrize("label", [11, -1, 2**32 + 1])
def test_a_label_out_of_range_raises_as_in_eager(where, label):
    if where == "cuda":
        pytest.skip("a device-side assertion ends the process: see test_kernel_cuda")
    x, weight, bias, labels = head(6, 11)
    labels[4] = label
    with pytest.raises(IndexError) as eager:
        F.cross_entropy(F.linear(x, weight, bias), labels)
    with pytest.raises(IndexError, match=str(eager.value)):
        ops.linear_cross_entropy(x, weight, bias, labels, -100, 4)
    with pytest.raises(IndexError, match=str(eager.value)):
        ops.linear_cross_entropy_and_gradients(x, weight, bias, labels, -100, 4, ALL)


@pytest.mark.parametrize("one_pass", [False, True])
def test_classes_masked_with_minus_infinity(one_pass):
    x, weight, bias, _ = head(3, 4200)
    bias[:4100] = -math.inf
    labels = torch.tensor([4100, -100, 4199])
    check(cases.loss(x, weight, bias, labels, 2, one_pass), torch.float32)


def test_an_overflow_reaches_the_loss_and_the_gradients():
    x, weight, bias, labels = head(6, 11, torch.float16)
    x[2, 0] = math.inf
    for total, _, *grads in both_ways(x, weight, bias, labels):
        assert not any(t.isfinite().all() for t in (total, *grads))


def test_confident_predictions_keep_their_small_gradients():
    x, weight, bias, labels = head(6, 11)
    bias[3] = 14
    case = cases.loss(x, weight, bias, labels.fill_(3), 4, one_pass=False)
    assert cases.worst_error(case.fused()[1:], case.eager(dtype=torch.float64)[1:]) < 1e-5


def test_many_16_bit_chunks_add_up(where):
    rows = 40 if where == "interpreter" else 600
    x, weight, bias, labels = head(1, 5, torch.bfloat16)
    one = both_ways(x, weight, bias, labels)[1]
    many = ops.linear_cross_entropy_and_gradients(
        x.expand(rows, -1), weight, bias, labels.expand(rows), -100, 1, ALL
    )
    assert cases.worst_error(many[3:], [rows * t.double() for t in one[3:]]) <= 2**-7


@each_float
@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize(
    ("shape", "added", "affine", "offset"),
    [((3, 13, 130), True, True, 0.0), ((5, 2051), False, True, 1.0), ((7,), True, False, 0.0)],
)
def test_norm(kernels_only, dtype, centered, shape, added, affine, offset):
    width = shape[-1]
    x = (torch.randn(*shape[:-1], 2 * width) + 1).to(dtype)[..., ::2]
    residual = torch.randn(shape[::-1], dtype=dtype).permute(*range(len(shape))[::-1])
    weight, bias = torch.randn(width, 2, dtype=dtype).T if affine else (None, None)
    args = x, residual if added else None, weight, bias if centered else None
    check(cases.norm(*args, centered, offset), dtype)


def test_norm_of_16_bit_values_on_an_fp32_stream(kernels_only):
    x, residual = torch.randn(4, 9, dtype=torch.bfloat16), torch.randn(4, 9)
    y, summed, _ = ops.rms_norm(x, residual, None, 1e-5, 0.0)
    assert torch.equal(summed, x + residual)
    torch.testing.assert_close(y, F.rms_norm(x + residual, (9,), eps=1e-5))


@each_float
@pytest.mark.parametrize("activation", cases.ACTIVATIONS)
@pytest.mark.parametrize("layout", ["dense", "halves", "transposed"])
def test_gated(kernels_only, dtype, activation, layout):
    gate, up = {
        "dense": lambda: torch.randn(2, 3, 347, dtype=dtype).mul(3),
        "halves": lambda: torch.randn(2, 2, 2 * 1027, dtype=dtype).mul(3).chunk(2, -1),
        "transposed": lambda: torch.randn(2, 7, 3, dtype=dtype).mT,
    }[layout]()
    check(cases.gated(gate, up, activation), dtype)


@each_float
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (3, 2, 0, 1)])
@pytest.mark.parametrize(
    ("shape", "table"), [((2, 3, 5, 6), (2, 1, 5, 6)), ((1, 1, 37, 80), (37, 80))]
)
def test_rotary(kernels_only, dtype, order, shape, table):
    x = torch.empty_permuted(shape, order, dtype=dtype).normal_()
    cos, sin = torch.randn(2, *table, dtype=dtype)
    check(cases.rotary(x, cos, sin), dtype)
    assert ops.rotary(x, cos, sin, False).stride() == x.stride()


@pytest.mark.parametrize("dtype", [*dispatch.FLOATS, torch.bool, torch.uint8], ids=str)
@pytest.mark.parametrize("shape", [(), (1, 1, 1, 7), (2, 4, 1, 8), (3, 5, 17, 19)])
def test_masks_come_back_whole(kernels_only, dtype, shape):
    mask = (torch.rand(shape) < 0.6).mul(3).to(dtype)
    mask = mask.to(memory_format=torch.channels_last) if shape else mask
    bits = ops.pack_mask(mask)
    assert (bits.dtype, bits.shape) == (torch.uint8, (math.ceil(mask.numel() / 8),))
    back = ops.unpack_mask(bits, shape, mask.stride(), dtype, 3.0)
    assert torch.equal(back, mask) and back.stride() == mask.stride()


def test_bits_are_in_memory_order(kernels_only):
    flags = torch.tensor([[1, 1, 0, 0, 0], [0, 0, 1, 0, 1]], dtype=torch.bool)
    assert ops.pack_mask(flags.T).tolist() == [0b11000001, 0b01000000]
    assert ops.pack_positive(flags.T.float()).tolist() == [0b11000001, 0b01000000]


@each_float
def test_positive_is_what_relu_passes(kernels_only, dtype):
    tiny = torch.finfo(dtype).tiny
    x = torch.tensor([0.0, -0.0, math.nan, math.inf, -math.inf, tiny, -tiny, 2, -2], dtype=dtype)
    passed = ops.unpack_mask(ops.pack_positive(x), [9], [1], dtype, 1.0)
    assert torch.equal(passed, torch.ops.aten.threshold_backward(torch.ones_like(x), x, 0))


@each_float
@pytest.mark.parametrize("value", [1 / 0.9, -2.5, math.inf])
def test_unpacked_values_are_exact_to_the_bit(kernels_only, dtype, value):
    flags = torch.rand(21) < 0.5
    expected = torch.zeros(21, dtype=dtype).masked_fill_(flags, value)
    back = ops.unpack_mask(ops.pack_mask(flags), [21], [1], dtype, value)
    assert torch.equal(back.view(torch.uint8), expected.view(torch.uint8))


def test_float64_is_left_to_the_references():
    x, other = torch.randn(2, 2, 3, 5, 6, dtype=torch.float64)
    for case in (
        cases.loss(*head(6, 11, torch.float64), 4, one_pass=True),
        cases.norm(x, other, x[0, 0, 0], x[0, 0, 1], centered=True),
        cases.gated(x, other, "gelu"),
        cases.rotary(x, other, other),
        cases.mask(x, positive=True),
    ):
        assert case.errors(case.fused)[0] < 1e-14


def test_other_layouts_are_left_to_the_references():
    check(cases.norm(torch.randn(2, 16385), None, None, None, centered=False), torch.float32)
    gapped = (torch.rand(5, 14) < 0.5)[:, :7]
    back = ops.unpack_mask(ops.pack_mask(gapped), gapped.shape, gapped.stride(), torch.bool, 1)
    assert torch.equal(back, gapped)


def test_empty_batches():
    x, weight = torch.empty(0, 2, 3, 4), torch.ones(4)
    for case in (
        cases.norm(x, x, weight, weight, centered=True),
        cases.gated(x, x, "silu"),
        cases.rotary(x, weight, weight),
        cases.mask(x, positive=False),
    ):
        torch.testing.assert_close(case.fused(), case.eager())


@pytest.mark.skipif(not INTERPRETING, reason="only Triton's launchers are recorded")
def test_a_recorded_call_computes_on_its_new_operands(monkeypatch):
    def results(seed):
        torch.manual_seed(seed)
        x, grad, weight = torch.randn(2, 3, 8), torch.randn(3, 2, 8).transpose(0, 1), torch.randn(8)
        y, summed, rstd = ops.rms_norm(x, grad, weight, 1e-6, 0.0)
        return y, *ops.rms_norm_backward(grad, None, summed, weight, rstd, 0.0, True)

    expected = results(1)
    monkeypatch.setattr(dispatch, "_RECORDED_AT", 1)
    monkeypatch.setattr(dispatch, "_replays", {})
    results(0)
    assert sum(map(callable, dispatch._replays.values())) == 2
    assert all(map(torch.equal, results(1), expected))
