"""The training loop of diffusers' own examples: noise, a loss outside the model, and an average."""

import pytest
import torch
from architectures import ARCHITECTURES

import autoremat

from helpers import assert_same, assert_trains_alike, twins

diffusers = pytest.importorskip("diffusers")


def test_denoising_with_checkpointing_left_on_an_average_and_saving(tmp_path):
    from diffusers.training_utils import EMAModel

    torch.manual_seed(0)
    model, draw = ARCHITECTURES["diffusers/unet"].build()
    model.enable_gradient_checkpointing()
    model, plain = twins(model, "50%")
    clean, times = draw(0)
    noise = torch.randn_like(clean)
    noisy = diffusers.DDPMScheduler().add_noise(clean, noise, times)

    def step(model):
        loss = torch.nn.functional.mse_loss(model(noisy, times).sample, noise)
        loss.backward()
        return loss.detach()

    with pytest.warns(UserWarning, match="takes it over"):
        assert_trains_alike(model, plain, step, steps=1)
    for twin in (model, plain):
        average, optimizer = EMAModel(twin.parameters()), torch.optim.Adam(twin.parameters())
        for _ in range(2):
            step(twin)
            optimizer.step()
            average.step(twin.parameters())
        average.copy_to(twin.parameters())
    model.save_pretrained(tmp_path)
    assert_same(diffusers.UNet2DModel.from_pretrained(tmp_path).state_dict(), plain.state_dict())
    assert (autoremat.report(model).captures, autoremat.report(model).opaque) == (1, ())
