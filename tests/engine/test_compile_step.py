import copy

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional

import autoremat

import meter
from helpers import QUICK, assert_same


def network(width=64, depth=6):
    torch.manual_seed(0)
    layers = [(nn.Linear(width, width), nn.GELU(), nn.Dropout(0.1)) for _ in range(depth)]
    return nn.Sequential(*(part for layer in layers for part in layer))


def batches(count, rows=256, width=64):
    generator = torch.Generator().manual_seed(1)
    return [tuple(torch.randn(2, rows, width, generator=generator)) for _ in range(count)]


def squared_error(model, x, y):
    return functional.mse_loss(model(x), y)


def plain_loop(model, optimizer, data, loss_fn, every=1, clip=None, autocast=None, scaler=None):
    scaler, losses = scaler or torch.amp.GradScaler("cpu", enabled=False), []
    for number, batch in enumerate(data, start=1):
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            loss = loss_fn(model, *batch)
        scaler.scale(loss / every).backward()
        losses.append(loss.detach())
        if number % every == 0:
            scaler.unscale_(optimizer)
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return losses


def assert_trains_as_plain(model, budget, data, make, loss_fn, plain_options=None, **options):
    plain = copy.deepcopy(model)
    step = autoremat.compile_step(
        model, budget, loss_fn=loss_fn, optimizer=make(model.parameters()), exact=True,
        time_limit=QUICK, **options,
    )  # fmt: skip
    torch.manual_seed(2)
    losses = [step(*batch) for batch in data]
    torch.manual_seed(2)
    expected = plain_loop(plain, make(plain.parameters()), data, loss_fn, **plain_options or {})
    assert_same(
        {"losses": losses, **model.state_dict()}, {"losses": expected, **plain.state_dict()}
    )
    assert not any(loss.requires_grad for loss in losses)
    assert all(parameter.grad is None for parameter in model.parameters())
    measured, report = meter.peak(lambda: step(*data[0])), autoremat.report(step)
    assert measured <= report.predicted_peak <= report.budget
    return report


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"accumulation_steps": 2, "max_grad_norm": 0.01}, {"every": 2, "clip": 0.01}),
        ({"autocast": torch.bfloat16}, {"autocast": torch.bfloat16}),
        ({"update_in_backward": True}, {}),
        ({"update_in_backward": True, "autocast": torch.bfloat16}, {"autocast": torch.bfloat16}),
    ],
)
def test_the_step_is_the_plain_loop(ours, theirs):
    model = network()
    assert_trains_as_plain(
        model, "60%", batches(4), torch.optim.AdamW, squared_error, theirs, **ours
    )
    assert "forward" not in vars(model)


def test_a_scaler():
    ours, theirs = (
        {"autocast": torch.float16, "scaler": torch.amp.GradScaler("cpu")} for _ in "ab"
    )
    ours["max_grad_norm"] = theirs["clip"] = 0.01
    assert_trains_as_plain(
        network(), "60%", batches(3), torch.optim.SGD, squared_error, theirs, **ours
    )


@pytest.mark.parametrize("foreach", [False, True])
def test_the_update_is_within_the_budget_and_early_updates_lower_it(foreach):
    def least(**options):
        def make(parameters):
            return torch.optim.Adam(parameters, weight_decay=0.1, foreach=foreach)

        model, data = network(128, 12), batches(2, 4, 128)
        return assert_trains_as_plain(model, "min", data, make, squared_error, **options).budget

    assert least(update_in_backward=True) < 0.45 * least()


def test_early_updates_with_tied_weights_and_nested_reruns():
    torch.manual_seed(0)
    config = hf.GPT2Config(
        vocab_size=64, n_embd=32, n_layer=3, n_head=2, bos_token_id=0, eos_token_id=0
    )
    data = [(torch.randint(64, (4, length)),) for length in (48, 48, 32, 40)]

    def own_loss(model, ids):
        return model(input_ids=ids, labels=ids, use_cache=False).loss

    model = hf.GPT2LMHeadModel(config)
    assert_trains_as_plain(model, "min", data, torch.optim.AdamW, own_loss, update_in_backward=True)


def test_the_models_own_loss_without_an_optimizer_and_after_optimize():
    config = hf.LlamaConfig(
        vocab_size=4096, hidden_size=16, intermediate_size=32, num_hidden_layers=1,
        num_attention_heads=2,
    )  # fmt: skip
    model, ids = hf.LlamaForCausalLM(config), torch.randint(4096, (2, 128))
    plain, inputs = copy.deepcopy(model), {"input_ids": ids, "labels": ids}
    autoremat.optimize(model, "90%")
    step = autoremat.compile_step(model, "25%", example_inputs=inputs, time_limit=QUICK)
    assert autoremat.report(step).solves == 1
    expected = plain(**inputs).loss
    expected.backward()
    torch.testing.assert_close(step(**inputs), expected.detach())
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, plain)))
    with pytest.raises(ValueError, match="The model returned no loss"):
        step(input_ids=ids)


def reads_a_value(model, x, y):
    return squared_error(model, x, y) * (2 if model[0](x).sum().item() > 0 else 3)


@pytest.mark.filterwarnings("ignore:autoremat cannot trace")
def test_a_loss_with_a_cut():
    assert_trains_as_plain(network(), "80%", batches(2), torch.optim.SGD, reads_a_value)
    model = network()
    before, optimizer = copy.deepcopy(model.state_dict()), torch.optim.SGD(model.parameters())
    step = autoremat.compile_step(
        model, "1GiB", loss_fn=reads_a_value, optimizer=optimizer, update_in_backward=True
    )
    with pytest.raises(RuntimeError, match="traced whole"):
        step(*batches(1)[0])
    assert_same(model.state_dict(), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"update_in_backward": True, "max_grad_norm": 1.0}, "max_grad_norm needs them all"),
        ({"update_in_backward": True, "accumulation_steps": 2}, "accumulation_steps needs them"),
        ({"update_in_backward": True, "optimizer": None}, "need an optimizer"),
        ({"accumulation_steps": 0}, "at least 1"),
        ({"max_grad_norm": float("nan")}, "above zero"),
        ({"autocast": True}, "torch.bfloat16"),
        ({"loss_fn": "mse"}, "is called as"),
    ],
)
def test_bad_options(options, message):
    model = network()
    with pytest.raises((TypeError, ValueError), match=message):
        autoremat.compile_step(
            model, "50%", **{"optimizer": torch.optim.SGD(model.parameters())} | options
        )


def test_the_update_gets_more_room_after_unfreezing():
    model, [batch] = network(128), batches(1, rows=4, width=128)
    model[:-3].requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, weight_decay=0.01, foreach=True)
    step = autoremat.compile_step(
        model, "min", loss_fn=squared_error, optimizer=optimizer, time_limit=QUICK
    )
    step(*batch)
    model.requires_grad_(True)
    step(*batch)
    assert meter.peak(lambda: step(*batch)) <= autoremat.report(step).budget
