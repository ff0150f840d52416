"""What only CUDA can show. test_kernel_results has the comparisons with float64."""

import pytest
import torch
from kernel_kit import backend, python

from autoremat.kernels import ops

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


@pytest.mark.real_gpu
def test_a_label_out_of_range_trips_a_device_side_assertion():
    assert "device-side assert" in python("-c", OUT_OF_RANGE)


def loss_and_gradients():
    torch.manual_seed(0)
    x, weight = torch.randn(2, 3000, 64, dtype=torch.bfloat16)
    args = x, weight, None, torch.randint(3000, (3000,)), -100, 512, [True, True, False]
    return ops.linear_cross_entropy_and_gradients(*args)


@pytest.mark.cuda
def test_the_loss_never_waits_for_the_device():
    loss_and_gradients()  # The first call checks the kernel, which does wait.
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(loss_and_gradients()) == 4
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.real_gpu
def test_the_loss_is_deterministic():
    assert all(map(torch.equal, loss_and_gradients(), loss_and_gradients()))


def last_rows_past_two_billion():
    """Each kernel's last row of a large tensor, and its result for that row alone."""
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
        yield function(x)[-1:], function(tail)


@pytest.mark.cuda
def test_kernels_launch_on_over_two_billion_elements():
    for last, alone in last_rows_past_two_billion():
        assert last.shape == alone.shape


@pytest.mark.real_gpu
def test_elements_past_two_billion():
    for last, alone in last_rows_past_two_billion():
        torch.testing.assert_close(last, alone)


@pytest.mark.mock_gpu(MOCK_GPUS=2)
def test_a_kernel_launches_on_its_operands_device():
    x = torch.randn(5, 7, device="cuda:1")
    assert ops.gated(x, x, "silu").device == x.device
    assert torch.cuda.current_device() == 0


@pytest.mark.real_gpu
def test_operands_on_another_device_than_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    x = torch.randn(5, 7, device="cuda:1")
    torch.testing.assert_close(ops.gated(x, x, "silu"), torch.nn.functional.silu(x) * x)
