"""Each option reruns exactly the stated operators in the stated layers, and trains the same."""

import functools

import pytest
import torch
from policy_kit import LAYERS, decoder, losses, planned, reruns
from torch import nn
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaMLP

import autoremat
from autoremat import Policy
from autoremat.distributed import PipelineLayout

import helpers

ALL = range(LAYERS)
COLUMNS = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
ROW = ("self_attn.o_proj",)
GATES = ("mlp.gate_proj", "mlp.up_proj")
DOWN = ("mlp.down_proj",)
FIVE = "attention_column_ln:-1,attention_row_ln:-1,mlp_column_ln:-1,mlp_row_ln:-1,flash_attn:-1"


def linears(names, layers=ALL):
    return {f"model.layers.{layer}.{name}": 1 for layer in layers for name in names}


def full(layers=ALL, without=()):
    """Nothing reads the down projection's result again, so a region that ends there stops early."""
    count = len(layers)
    found = linears(COLUMNS + ROW + GATES, layers)
    found |= {"attention": count, "silu": count, "rsqrt": 2 * count}
    return {name: runs for name, runs in found.items() if name not in without}


def uniform(count, **options):
    return Policy(recompute_method="uniform", recompute_num_layers=count, **options)


def selective(*parts):
    return Policy(recompute_granularity="selective", recompute_modules=parts)


CASES = [
    (Policy(), {}),
    (Policy(recompute_granularity="full"), full()),
    (Policy(recompute_granularity="full_attn"), linears(COLUMNS) | {"attention": LAYERS}),
    (Policy(recompute_granularity="core_attn"), {"attention": LAYERS}),
    (selective(), {"attention": LAYERS}),
    (selective("mlp"), linears(GATES) | {"silu": LAYERS}),
    (selective("layernorm", "core_attn"), {"rsqrt": 2 * LAYERS, "attention": LAYERS}),
    (Policy(recompute_granularity="full", no_recompute_layers=[0, 2]), full([1, 3])),
    (Policy(recompute_method="block", recompute_num_layers=3), full([0, 1, 2])),
    (uniform(3), full() | linears(DOWN, [0, 1])),
    (uniform(4, no_recompute_layers=[1]), full([0, 2, 3]) | linears(DOWN, [2])),
    (Policy(refined_recompute="flash_attn:-1"), full(without=["attention"])),
    (Policy(refined_recompute="attention_column_ln:1"), full(without=linears(COLUMNS, [0]))),
    (Policy(refined_recompute="attention_row_ln:2"), full(without=linears(ROW, [0, 1]))),
    (Policy(refined_recompute="mlp_column_ln:9"), full(without=linears(GATES))),
    (uniform(2, refined_recompute="mlp_row_ln:1"), full() | linears(DOWN, [2])),
    (Policy(refined_recompute=FIVE), {"silu": LAYERS, "rsqrt": 2 * LAYERS}),
    (
        Policy(
            refined_recompute="attention_row_ln:1", pipeline=PipelineLayout(layers=4, pp=2, vpp=2)
        ),
        full(without=linears(ROW, [2, 3])),
    ),
    (
        Policy(
            recompute_method="block",
            recompute_num_layers=1,
            pipeline=PipelineLayout(layers=4, pp=2),
        ),
        full([0, 2]),
    ),
    (Policy(recompute=LlamaDecoderLayer), full()),
    (Policy(recompute="model.layers.[12]"), full([1, 2])),
    (Policy(recompute="*.up_proj"), linears(GATES[1:])),
    (Policy(recompute=[torch.ops.aten.silu.default, "rsqrt"]), {"silu": LAYERS, "rsqrt": 9}),
    (Policy(recompute=LlamaMLP, keep="*.gate_proj"), linears(GATES[1:]) | {"silu": LAYERS}),
    (
        Policy(recompute_granularity="full", keep=nn.Linear),
        {"attention": LAYERS, "silu": LAYERS, "rsqrt": 2 * LAYERS},
    ),
]


@functools.cache
def plain_losses():
    return losses(*decoder())


@pytest.mark.parametrize(("policy", "expected"), CASES, ids=[repr(case[0]) for case in CASES])
def test_exactly_the_stated_operators_rerun_and_ten_losses_are_identical(policy, expected):
    plain, inputs = decoder()
    model = planned(plain, policy)
    assert reruns(model, plain, inputs) == expected
    assert losses(model, inputs) == plain_losses()


def test_a_policy_as_written_has_its_own_peak_as_the_budget():
    model, inputs = decoder()
    report, measured = helpers.check(model, inputs, None, policy=Policy(refined_recompute=FIVE))
    assert report.budget == report.predicted_peak < report.unplanned_peak
    assert measured > 0.9 * report.predicted_peak


def test_a_policy_stays_out_of_the_config_and_the_weights(tmp_path):
    plain, inputs = decoder(layers=1)
    model = planned(plain, Policy(refined_recompute="flash_attn:-1"), example_inputs=inputs)
    plain.save_pretrained(tmp_path / "plain")
    model.save_pretrained(tmp_path / "planned")
    for path in (tmp_path / "plain").iterdir():
        assert path.read_bytes() == (tmp_path / "planned" / path.name).read_bytes()
    assert autoremat.report(model).overhead > 0
