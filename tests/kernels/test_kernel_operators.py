"""What the planner relies on: schemas, fakes, workspace and clear refusals."""

import pytest
import torch
from kernel_kit import ROOT, python

from autoremat.kernels import ops

import meter


def calls(dtype):
    x, other = torch.randn(2, 6, 5, dtype=dtype).mT
    weight, bias, gain = torch.randn(6, 9, dtype=dtype).T, x.new_ones(9), x.new_ones(6)
    head, stat = (x, weight, bias, torch.arange(5)), torch.ones(5, 1)
    heads = torch.randn(2, 5, 3, 6, dtype=dtype).transpose(1, 2)
    yield ops.linear_cross_entropy, *head, -100, 2
    yield ops.linear_cross_entropy_backward, stat[0, 0], *head, stat[:, 0], -100, 2, [True] * 3
    yield ops.linear_cross_entropy_and_gradients, *head, -100, 2, [False, True, True]
    yield ops.pack_mask, x
    yield ops.pack_positive, x
    yield ops.unpack_mask, ops.pack_mask(x), [5, 6], [1, 5], dtype, 2.0
    yield ops.rms_norm, x, None, gain, 1e-5, 0.0
    yield ops.rms_norm_backward, x, None, other, gain, stat, 0.0, False
    yield ops.layer_norm, x, other, gain, gain, 1e-5, 0.0
    yield ops.layer_norm_backward, x, x, other, gain, stat, stat, 0.0, True, True
    yield ops.gated, x, other, "silu"
    yield ops.gated_backward, x, x, other, "gelu"
    yield ops.rotary, heads, x, other, False


def layouts(results):
    results = [results] if isinstance(results, torch.Tensor) else results
    return [(t.dtype, t.shape, t.stride(), t.untyped_storage().nbytes()) for t in results]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_operators_are_functional_and_fakes_tell_the_truth(dtype):
    for op, *args in calls(dtype):
        torch.library.opcheck(op, tuple(args), test_utils="test_schema")
        meta = [arg.to("meta") if isinstance(arg, torch.Tensor) else arg for arg in args]
        assert layouts(op(*meta)) == layouts(op(*args)), op


def test_operands_may_require_gradients():
    for op, *args in calls(torch.float32):
        leaves = [
            a.detach().requires_grad_(a.is_floating_point()) if isinstance(a, torch.Tensor) else a
            for a in args
        ]
        torch.testing.assert_close(op(*leaves), op(*args), rtol=0, atol=0)


def test_the_loss_holds_one_chunk_of_logits():
    x, weight, labels = torch.randn(256, 8), torch.randn(2048, 8), torch.randint(2048, (256,))
    wanted, chunk = [True, True, False], 32
    peak = meter.peak(
        lambda: ops.linear_cross_entropy_and_gradients(x, weight, None, labels, -100, chunk, wanted)
    )
    logits = chunk * 2048 * 4
    assert logits <= peak - x.nbytes - weight.nbytes <= 1.05 * logits


def test_long_masks_are_packed_in_little_workspace():
    x = torch.randn(3 * 2**20 + 5)
    bits = ops.pack_positive(x)
    assert torch.equal(ops.unpack_mask(bits, x.shape, [1], torch.bool, 1), x > 0)
    assert meter.peak(lambda: ops.pack_positive(x)) < x.nbytes / 4


def test_malformed_calls_are_refused():
    x, labels = torch.ones(4, 6), torch.zeros(4, dtype=torch.int64)
    for message, op, *args in [
        ("at least one row", ops.linear_cross_entropy, x, x, None, labels, -100, 0),
        (r"labels\[N\]", ops.linear_cross_entropy, x, x, None, labels[1:], -100, 2),
        ("no bias", ops.linear_cross_entropy_and_gradients, x, x, None, labels, 0, 2, [True] * 3),
        (r"uint8\[3\]", ops.unpack_mask, labels.byte(), [4, 6], [6, 1], torch.bool, 1),
        ("x's shape", ops.rms_norm, x, x[0], None, 1e-5, 0.0),
        ("'relu'", ops.gated, x, x, "relu"),
        ("one shape", ops.gated, x, x[0], "silu"),
        ("D even", ops.rotary, torch.ones(1, 1, 1, 3), x, x, False),
    ]:
        with pytest.raises(ValueError, match=message):
            op(*args)


def test_the_folder_does_not_shadow_the_kernels_package(tmp_path):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels" / "__init__.py").write_text("OWNER = 'theirs'")
    code = (
        f"import sys; sys.path.append({str(tmp_path)!r}); import kernels; print(kernels.__file__)"
    )
    found = python("-c", code).strip()
    assert found.endswith("__init__.py") and not found.startswith(str(ROOT / "kernels"))
