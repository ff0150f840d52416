"""Layers and roles come from the graph, whatever the modules are called."""

import functools

import policy_kit as kit
import pytest
import torch
from policy_kit import losses, planned, reruns

import autoremat
from autoremat import Policy

import helpers
import models

LLAMA = (["q_proj", "k_proj", "v_proj"], ["o_proj"], ["gate_proj", "up_proj"], ["down_proj"])
POEM = (["alpha"], ["beta"], ["gamma"], ["delta"])
FAMILIES = {
    "qwen2": (functools.partial(kit.decoder, "Qwen2", 2), LLAMA),
    "lora": (kit.lora, LLAMA),
    "gpt2": (kit.gpt2, (["c_attn"], ["attn.c_proj"], ["c_fc"], ["mlp.c_proj"])),
    "bert": (kit.bert, (["query", "key", "value"], ["attention.output"], ["intermediate"], [])),
    "vit": (kit.vit, (["q_proj", "k_proj", "v_proj"], ["o_proj"], ["fc1"], ["fc2"])),
    "other names": (functools.partial(kit.poem, 2), POEM),
    "no block modules": (functools.partial(kit.poem, 2, run=lambda v, x: v.forward(x)), POEM),
}
ROLES = ("attention_column_ln", "attention_row_ln", "mlp_column_ln", "mlp_row_ln")


def attention_runs(found):
    return found.get("attention", 0) + found.get("softmax", 0)


@pytest.mark.parametrize("family", FAMILIES)
def test_refined_operators_are_kept_in_the_first_layer_only(family):
    build, names = FAMILIES[family]
    plain, inputs = build()
    # One region of both layers, so that every linear of the first has to rerun.
    region = {"recompute_method": "uniform", "recompute_num_layers": 2}
    everything = reruns(planned(plain, Policy(**region)), plain, inputs)
    first = {name for name in everything if ".0." in name}
    linears = {n for n, m in plain.named_modules() if ".0." in n and hasattr(m, "weight")}
    assert first == {name for name in linears if plain.get_submodule(name).weight.dim() == 2} - {
        name for name in linears if f"{name}.base_layer" in linears
    }
    assert attention_runs(everything) == 2

    by_role = [{name for name in first if any(word in name for word in words)} for words in names]
    by_role[3] = first.difference(*by_role[:3])
    for chosen, flash in (((0, 3), 1), ((1, 2), 0)):
        text = ",".join(f"{ROLES[role]}:1" for role in chosen) + f",flash_attn:{flash}"
        model = planned(plain, Policy(**region, refined_recompute=text))
        found = reruns(model, plain, inputs)
        gone = {name for name in everything if "." in name} - found.keys()
        assert gone == set().union(*(by_role[role] for role in chosen))
        assert attention_runs(found) == 2 - flash
    assert losses(model, inputs) == losses(plain, inputs)


@pytest.mark.parametrize("family", ["gpt2", "bert", "lora"])
def test_full_attn_stops_at_the_attention(family):
    build, (columns, *_) = FAMILIES[family]
    plain, inputs = build()
    policy = Policy(recompute_granularity="full_attn", no_recompute_layers=[0])
    found = reruns(planned(plain, policy), plain, inputs)
    linears = [name for name in found if "." in name]
    assert attention_runs(found) == 1 == len(found) - len(linears)
    assert all(".1.att" in name or ".1.self_attn" in name for name in linears)
    assert all(any(word in name for name in linears) for word in columns)


def test_attention_that_is_spelled_out_is_a_core_but_no_fused_call():
    plain, inputs = kit.poem(2, fused=False)
    model = planned(plain, Policy(recompute_granularity="core_attn"))
    assert reruns(model, plain, inputs) == {"softmax": 2}
    with pytest.raises(ValueError, match=r"flash_attn:-1' matches nothing.*sdpa"):
        planned(plain, Policy(refined_recompute="flash_attn:-1"), example_inputs=inputs)


@pytest.mark.parametrize(
    ("part", "expected"),
    [("moe_act", {"silu": 2}), ("moe", {"silu": 2, "softmax": 2})],
)
def test_parts_of_a_mixture_of_experts(part, expected):
    plain, inputs = kit.decoder("Mixtral", 2, num_local_experts=4)
    model = planned(plain, Policy(recompute_granularity="selective", recompute_modules=[part]))
    assert reruns(model, plain, inputs) == expected
    assert losses(model, inputs) == losses(plain, inputs)


def test_each_call_of_a_shared_block_is_a_layer_and_a_region():
    plain, inputs = kit.poem(1, run=lambda verse, x: verse(verse(verse(x))))
    for policy, calls in (
        (Policy(recompute_method="block", recompute_num_layers=2), 2),
        (Policy(recompute=kit.Stanza), 3),
    ):
        found = reruns(planned(plain, policy), plain, inputs)
        assert found["verses.0.alpha"] == found["attention"] == calls
        assert "verses.0.delta" not in found


def test_repeated_blocks_are_the_layers_of_a_model_without_attention():
    plain, inputs = models.mlp(depth=3, rows=8)
    model = planned(plain, Policy(recompute_granularity="full", no_recompute_layers=[1]))
    assert reruns(model, plain, inputs) == {"0.0": 1, "2.0": 1}


def test_roles_are_found_under_autocast():
    plain, inputs = kit.decoder(layers=2)
    model = planned(plain, Policy(refined_recompute="flash_attn:1,mlp_column_ln:-1"))

    def step(model):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**inputs).loss
        loss.backward()
        return loss.detach()

    helpers.assert_trains_alike(model, plain, step)
    layers = {layer.name: dict(layer.reruns) for layer in autoremat.report(model).layers}
    for index in (0, 1):
        counts = layers[f"model.layers.{index}"]
        assert counts["mm"] == 4
        assert sum(n for op, n in counts.items() if "attention" in op) == index
