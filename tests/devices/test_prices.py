"""The times in ms are from ai-dynamo/aiconfigurator (Apache-2.0), and were left out of the fit."""

import dataclasses

import pytest
import torch
from torch import nn

import autoremat
from autoremat import devices
from autoremat.devices import links, prices
from autoremat.ir.spec import Call, Operand, Spec
from autoremat.values import hardware

aten = torch.ops.aten


def milliseconds(card, op, *shapes, **kwargs):
    tensors = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes)
    operands = (Operand(Spec.of(tensor), n, False) for n, tensor in enumerate(tensors))
    device = devices.of(devices.HOST, hardware.find(card))
    return 1e3 * device.glance(Call(op, (*operands,), kwargs)).seconds


def test_most_products_are_near_their_measured_times():
    measured = [
        ("a100", 257, 256, 1536, (0.0097076)),
        ("a100", 3840, 3584, 65536, (7.1991)),
        ("b200", 257, 256, 1536, (0.0038747)),
        ("b200", 3840, 3584, 65536, (1.2062)),
        ("h100", 257, 256, 1536, (0.0054693)),
        ("h100", 3840, 3584, 65536, (2.5957)),
        ("h200", 257, 256, 1536, (0.0047316)),
        ("h200", 3840, 3584, 65536, (2.6087)),
        ("l40s", 257, 256, 1536, (0.00896)),
        ("l40s", 3840, 3584, 65536, (9.7719)),
    ]
    ratios = [milliseconds(c, aten.mm.default, (m, k), (k, n)) / ms for c, m, n, k, ms in measured]
    assert sum(abs(ratio - 1) <= 0.15 for ratio in ratios) >= 0.75 * len(ratios), ratios


@pytest.mark.parametrize(
    ("card", "batch", "tokens", "heads", "kv_heads", "size", "ms"),
    [
        ("a100", 16, 2048, 40, 2, 128, (4.2344)),
        ("b200", 16, 1536, 16, 16, 64, (0.26439)),
        ("h100", 16, 2048, 4, 1, 128, (0.20699)),
        ("h200", 16, 2048, 4, 1, 128, (0.20167)),
        ("l40s", 16, 1536, 48, 4, 128, (2.9242)),
    ],
)
def test_attention_is_near_its_measured_times(card, batch, tokens, heads, kv_heads, size, ms):
    shapes = ((batch, count, tokens, size) for count in (heads, kv_heads, kv_heads))
    op = aten._scaled_dot_product_flash_attention.default
    assert milliseconds(card, op, *shapes, is_causal=True) == pytest.approx(ms, rel=0.2)


def test_a_batch_of_products_costs_what_one_with_all_its_rows_does():
    batched = milliseconds("h100", aten.bmm.default, (8, 4096, 4096), (8, 4096, 4096))
    whole = milliseconds("h100", aten.mm.default, (8 * 4096, 4096), (4096, 4096))
    assert batched == pytest.approx(whole, rel=0.05)


@pytest.mark.parametrize(("card", "relative"), [("l4", "l40s"), ("rtx4090", "a100"), ("h200", "")])
def test_a_report_says_when_its_times_are_scaled_from_another_card(card, relative):
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh())
    notes = autoremat.plan(model, "100%", torch.ones(8, 64), hardware=card).notes
    found = [note for note in notes if "scaled from" in note]
    assert len(found) == bool(relative) and all(relative in note for note in found)


def test_another_edition_of_a_card_has_its_curves():
    smaller = prices.of(dataclasses.replace(hardware.find("a100"), memory=40e9, name="other"))
    assert (smaller.products, smaller.basis) == (prices.CURVES["a100"][0], "")


def test_collectives_go_over_the_cards_own_link():
    def speed(card, ranks=8):
        return links.assumed_link(ranks, devices.of(devices.HOST, hardware.find(card))).bandwidth

    assert speed("rtx4090") == 25e9 < speed("h100", 64) < speed("a100") < speed("h100")


@pytest.mark.parametrize(
    ("name", "capability", "card"),
    [
        ("NVIDIA A100-SXM4-80GB", 8.0, "a100"),
        ("NVIDIA A10G", 8.6, "a10"),
        ("NVIDIA L40S", 8.9, "l40s"),
        ("NVIDIA GeForce RTX 4090", 8.9, "rtx4090"),
        ("NVIDIA H800", 9.0, "h100"),
    ],
)
def test_a_real_card_is_priced_as_the_known_one_like_it(name, capability, card):
    assert hardware.like(name, capability).name == card
