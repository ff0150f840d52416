"""Steps of the kinds that real training has, in the default mode.

Each `make()` gives a model, its loss for a step's number, and the blocks that one would checkpoint.
The budget is a share of the plain peak, or the peak with those checkpoints if that is higher.
"""

import dataclasses
import functools
import itertools

import numpy
import pytest
import torch
import transformers as hf
from stream_kit import assert_within, copies, measured
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import autoremat

peft = pytest.importorskip("peft")

TIME_LIMIT = 2
both = pytest.mark.parametrize("in_block", [False, True], ids=["optimize", "within"])


@dataclasses.dataclass
class History:
    """What `train` saw, with an entry for each step."""

    results: list = dataclasses.field(default_factory=list)
    peaks: list = dataclasses.field(default_factory=list)
    solves: list = dataclasses.field(default_factory=list)
    opaque: tuple = ()
    """From the last step's report."""


def seed(number):
    torch.manual_seed(number)
    numpy.random.seed(number)


def train(make, steps, budget=None, by_hand=False, in_block=False):
    seed(0)
    model, loss_of, blocks = make()
    model.train()
    for block in blocks if by_hand else ():
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    if budget and not in_block:
        autoremat.optimize(model, budget, time_limit=TIME_LIMIT)

    def both_passes(number):
        loss = loss_of(number)
        loss.backward()
        return loss.detach()

    def step(number):
        """The loss, and what to ask for a report."""
        if not in_block:
            return both_passes(number), model
        with autoremat.within(budget, time_limit=TIME_LIMIT) as subject:
            return both_passes(number), subject

    history = History()
    for number in range(steps):
        seed(number + 1)
        (loss, subject), peak = measured(step, number)
        found = {"loss": loss, **dict(model.named_buffers())}
        for name, weight in model.named_parameters():
            found |= {f"grad {name}": weight.grad, f"weight {name}": weight}
        history.results.append(dict(zip(found, copies(found.values()), strict=True)))
        history.peaks.append(peak)
        model.zero_grad()
        if budget:
            report = autoremat.report(subject)
            history.solves.append(report.solves)
            history.opaque = report.opaque
    return history


def assert_close(ours, plain):
    """To 1e-4 of each tensor's norm, plus 1e-6."""
    for number, (found, expected) in enumerate(zip(ours, plain, strict=True)):
        for name, want in expected.items():
            got, place = found[name], f"step {number}, {name}"
            if got is None or want is None:
                assert got is want, place
                continue
            assert want.double().isfinite().all(), f"{place} is not finite in plain PyTorch"
            error = (got.double() - want.double()).norm() / (want.double().norm() + 1e-2)
            assert error.item() < 1e-4, place


def assert_holds(make, share=0.55, steps=6, in_block=False, by_hand=True):
    """Plain PyTorch's results within the budget, with few solves and nothing opaque."""
    plain = train(make, steps)
    floor = max(train(make, steps, by_hand=True).peaks) if by_hand else 0
    budget = int(max(share * max(plain.peaks), floor))
    ours = train(make, steps, budget, in_block=in_block)
    assert_close(ours.results, plain.results)
    assert_within(ours.peaks, budget)
    solving = sum(after > before for before, after in itertools.pairwise(ours.solves))
    assert solving <= 3, f"keeps solving: {ours.solves}"
    assert not ours.opaque


def of_kind(model, *suffixes):
    return [module for module in model.modules() if type(module).__name__.endswith(suffixes)]


def llama(layers=6, **changes):
    settings = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 192, "use_cache": False}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = hf.LlamaConfig(num_hidden_layers=layers, **heads, **settings | changes)
    return hf.LlamaForCausalLM(config)


def with_lora(model):
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
    for name, weight in model.named_parameters():
        if "lora_B" in name:  # At zero, as it starts, lora_A would get no gradient.
            nn.init.normal_(weight, std=0.02)
    return model


def test_padding_free_batches():
    """One flat row whose length and documents change at every step, with LoRA."""

    def make():
        model = with_lora(llama())
        collate = hf.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
        lengths = [torch.randint(20, 130, (5 + n % 3,)).tolist() for n in range(10)]
        batches = [
            collate([{"input_ids": torch.randint(128, (n,)).tolist()} for n in row])
            for row in lengths
        ]
        return model, lambda n: model(**batches[n]).loss, of_kind(model, "DecoderLayer")

    assert_holds(make, steps=10)


@both
def test_controlnet_through_a_frozen_unet(in_block):
    """Gradients reach a ControlNet through the frozen UNet's decoder."""
    diffusers = pytest.importorskip("diffusers")

    def make():
        unet = diffusers.UNet2DConditionModel(
            sample_size=32, block_out_channels=(16, 32), layers_per_block=1, norm_num_groups=8,
            cross_attention_dim=16, attention_head_dim=4,
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        )  # fmt: skip
        control = diffusers.ControlNetModel.from_unet(
            unet, conditioning_embedding_out_channels=(8, 16)
        )
        for weight in control.parameters():
            if not weight.any():
                nn.init.normal_(weight, std=0.05)
        model = nn.ModuleDict({"control": control, "unet": unet.requires_grad_(False)})
        images, noise = torch.randn(6, 4, 4, 32, 32), torch.randn(4, 4, 32, 32)
        hint, text = torch.rand(4, 3, 64, 64), torch.randn(4, 8, 16)

        def loss_of(number):
            times = torch.randint(1000, (4,))
            down, middle = control(images[number], times, text, hint, return_dict=False)
            guess = unet(
                images[number],
                times,
                text,
                down_block_additional_residuals=list(down),
                mid_block_additional_residual=middle,
            )
            return functional.mse_loss(guess.sample, noise)

        return model, loss_of, of_kind(model, "ResnetBlock2D", "Transformer2DModel")

    assert_holds(make, in_block=in_block)


@both
def test_a_context_cache_is_reused_in_training(in_block):
    """One context's keys and values serve two continuations, with gradients."""

    def make():
        model = llama(use_cache=True)
        contexts, tails = torch.randint(128, (6, 2, 192)), torch.randint(128, (2, 2, 96))

        def loss_of(number):
            cache, total = model(contexts[number], logits_to_keep=1).past_key_values, 0
            for tail in tails:
                total = total + model(tail, labels=tail, past_key_values=cache).loss
                cache.crop(-tail.shape[1])
            return total

        return model, loss_of, of_kind(model, "MLP", "RMSNorm")

    assert_holds(make, in_block=in_block)


def test_a_read_of_a_value_does_not_cost_the_step_its_tiles():
    """Without the hook this budget is met by tiling the MLP."""

    def zero_unless_finite(module, inputs, output):
        return None if output.isfinite().all() else 0 * output

    def make():
        model, ids = llama(2, intermediate_size=2048), torch.randint(128, (6, 1, 2048))
        model.model.norm.register_forward_hook(zero_unless_finite)
        model = with_lora(model)
        return model, lambda n: model(ids[n], labels=ids[n]).loss, []

    assert_holds(make, 0.15, steps=3, by_hand=False)


def test_a_coefficient_that_changes_at_every_step_is_planned_once():
    def make():
        model, ids, now = llama(), torch.randint(128, (10, 4, 128)), [0]
        model.model.layers[2].mlp.register_forward_hook(lambda _, __, made: made * 0.99 ** now[0])

        def loss_of(number):
            now[0] = number
            return model(ids[number], labels=ids[number]).loss

        return model, loss_of, []

    assert_holds(make, steps=10, by_hand=False)


@both
def test_hooks_that_update_each_weight_and_free_its_gradient(in_block):
    """The gradients alone would not fit. The head is tied to the embedding."""

    def update(optimizer, _):
        optimizer.step()
        optimizer.zero_grad()

    def make():
        sizes = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 512}
        model, data = llama(8, **sizes, tie_word_embeddings=True), torch.randint(512, (4, 2, 64))
        for weight in model.parameters():
            optimizer = torch.optim.SGD([weight], lr=0.1)
            weight.register_post_accumulate_grad_hook(functools.partial(update, optimizer))
        return model, lambda n: model(data[n], labels=data[n]).loss, model.model.layers

    assert_holds(make, steps=4, in_block=in_block)
