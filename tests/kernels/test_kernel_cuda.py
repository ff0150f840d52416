"""What only a GPU can show. test_kernel_results has the comparisons with float64."""

import pytest
import torch
from kernel_kit import NO_GPU, backend, python

from autoremat.kernels import ops

pytestmark = NO_GPU
OUT_OF_RANGE = """
import torch
from autoremat.kernels import ops
x = torch.ones(2, 8, device="cuda")
try:
    ops.linear_cross_entropy(x, x, None, torch.tensor([0, 2], device="cuda"), -100, 2)
    torch.cuda.synchronize()
except RuntimeError as error:
    print(error)
"""


@pytest.fixture(autouse=True)
def _on_the_gpu():
    with backend("cuda"):
        yield


def test_a_label_out_of_range_trips_a_device_side_assertion():
    assert "device-side assert" in python("-c", OUT_OF_RANGE)


def test_the_loss_is_deterministic_and_never_waits_for_the_device():
    x, weight = torch.randn(2, 3000, 64, dtype=torch.bfloat16)
    args = x, weight, None, torch.randint(3000, (3000,)), -100, 512, [True, True, False]
    first = ops.linear_cross_entropy_and_gradients(*args)
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = ops.linear_cross_entropy_and_gradients(*args)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, first, second))


def test_elements_past_two_billion():
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 16 GiB of free GPU memory")
    x = torch.zeros(2**19 + 1, 4096, dtype=torch.bfloat16)
    tail = x[-1:].normal_()
    for function in (
        lambda t: ops.rms_norm(t, None, None, 1e-5, 0.0)[0],
        lambda t: ops.gated(t, t, "silu"),
        lambda t: ops.rotary(t.view(1, -1, 32, 128), tail[0, :128], tail[0, -128:], False)[0],
        lambda t: ops.unpack_mask(ops.pack_positive(t), t.shape, t.stride(), t.dtype, 2.0),
    ):
        torch.testing.assert_close(function(x)[-1:], function(tail))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_operands_on_another_device_than_the_current_one():
    x = torch.randn(5, 7, device="cuda:1")
    torch.testing.assert_close(ops.gated(x, x, "silu"), torch.nn.functional.silu(x) * x)
