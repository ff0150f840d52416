"""timm's own training tools around an optimized model."""

import pytest
import torch

import autoremat

from helpers import assert_same, assert_trains_alike, outcome, twins

timm = pytest.importorskip("timm")

IMAGES = torch.randn(8, 3, 128, 128, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(8) % 4


def step(model):
    loss = torch.nn.functional.cross_entropy(model(IMAGES), LABELS)
    loss.backward()
    return loss.detach()


def vit():
    torch.manual_seed(0)
    return timm.create_model("test_vit", img_size=128, drop_path_rate=0.2, num_classes=10)


def test_checkpointing_an_average_and_a_new_head():
    model = vit()
    model.set_grad_checkpointing()
    model, plain = twins(model, "50%")
    with pytest.warns(UserWarning, match="takes it over"):
        assert_trains_alike(model, plain, step, steps=1)

    def averaged(model):
        average = timm.utils.ModelEmaV3(model, decay=0.5)
        model.reset_classifier(10)
        torch.nn.init.normal_(model.head.weight)
        step(model)
        torch.optim.SGD(model.parameters(), 0.1).step()
        average.update(model)
        return average(IMAGES)

    assert_same(outcome(model, averaged), outcome(plain, averaged))
    assert not autoremat.report(model).opaque


def test_features_and_head_called_apart():
    def apart(model):
        model.forward_head(model.forward_features(IMAGES)).logsumexp(1).mean().backward()

    assert_trains_alike(*twins(vit(), "60%"), apart, steps=3)
