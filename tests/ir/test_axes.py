import dataclasses

import torch
from axis_table import Checker, check_samples
from torch.nn import functional
from torch.testing._internal.common_methods_invocations import op_db

from autoremat.ir import axes
from autoremat.kernels import ops

ONLY_ON_CUDA = {
    name + ending
    for name in (
        *axes.ATTENTION - {"_scaled_dot_product_flash_attention_for_cpu"},
        "_fused_rms_norm",
    )
    for ending in ("", "_backward")
}
SAMPLED = (
    *("__getitem__", "add", "cross_entropy", "conv2d", "layer_norm", "select"),
    *("adaptive_avg_pool2d", "elu", "hardsigmoid", "hardtanh", "leaky_relu", "log_softmax", "mish"),
    *("narrow", "nll_loss", "softmax", "softplus", "to", "where"),
)


def fused_and_grouped():
    x, weight, heads = torch.randn(3, 4, 8), torch.randn(8), torch.randn(2, 4, 5, 8)
    y, _, rstd = ops.rms_norm(x, x.sin(), weight, 1e-5, 0.0)
    ops.rms_norm_backward(y, x.cos(), x, weight, rstd, 0.0, True)
    y, _, mean, rstd = ops.layer_norm(x, None, weight, weight, 1e-5, 0.0)
    ops.layer_norm_backward(y, None, x, weight, mean, rstd, 0.0, True, True)
    ops.gated_backward(ops.gated(x, y, "silu"), x, y, "silu")
    ops.rotary(heads, heads[:1, :1].cos(), heads[:1, :1].sin(), False)
    heads.requires_grad_()
    rows, experts = (torch.randn(shape, requires_grad=True) for shape in ((9, 8), (3, 8, 4)))
    ends = torch.tensor([2, 2, 9], dtype=torch.int32)
    functional.grouped_mm(rows, experts, offs=ends).square().sum().backward()
    functional.max_pool2d(heads, 2).sum().backward()
    torch.ops.aten._safe_softmax(x, 1), torch.linalg.vector_norm(x, dim=1)
    for keys in (heads[:, :2], heads[:, :1]):
        mask = torch.randn(2, 1, 5, 5)
        made = functional.scaled_dot_product_attention(
            heads, keys, keys.sin(), mask, enable_gqa=True
        )
        made.square().sum().backward()


def test_every_entry_agrees_with_its_kernel():
    names = {*axes._TABLE["aten"], *SAMPLED}
    checker = check_samples([info for info in op_db if info.name.rpartition(".")[2] in names], 12)
    with checker:
        fused_and_grouped()
    assert checker.wrong == []
    assert {*axes._TABLE["aten"], *axes._TABLE["autoremat"]} - ONLY_ON_CUDA - {
        *checker.tried
    } == set()


def test_a_wrong_entry_is_found(monkeypatch):
    def as_if_pointwise(name, given):
        return dataclasses.replace(axes._pointwise(name, given), takes_gaps=False)

    monkeypatch.setitem(axes._TABLE["aten"], "cumsum", as_if_pointwise)
    with Checker() as checker:
        torch.rand(3, 4).cumsum(1)
    assert len(checker.wrong) == 1
