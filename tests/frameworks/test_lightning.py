"""Lightning's Trainer, whose `training_step` may or may not call the module's own forward."""

import pytest
import torch
from torch import nn

import autoremat

import meter
import models
from helpers import assert_same, twins

lightning = pytest.importorskip("lightning")

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Classifier(lightning.LightningModule):
    def __init__(self, through_forward):
        super().__init__()
        self.save_hyperparameters()
        self.trunk = nn.Sequential(nn.BatchNorm1d(32), *models.mlp(dropout=0.1)[0][:-1])
        self.head = nn.Linear(32, 2)

    def forward(self, x):
        return self.head(self.trunk(x))

    def training_step(self, batch, index):
        x, y = batch
        logits = self(x) if self.hparams.through_forward else self.head(self.trunk(x))
        loss = nn.functional.cross_entropy(logits, y)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, index):
        self.log("validation", nn.functional.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


class Logs(Classifier):
    def forward(self, x):
        hidden = self.trunk(x)
        self.log("activity", hidden.detach().abs().mean(), batch_size=len(x))
        return self.head(hidden) * (1 + self.global_step)


def loader():
    generator = torch.Generator().manual_seed(0)
    rows = torch.utils.data.TensorDataset(
        torch.randn(1000, 32, generator=generator), torch.arange(1000) % 2
    )
    return torch.utils.data.DataLoader(rows, batch_size=256)


def fit(model, start=None, save=None, **settings):
    torch.manual_seed(0)
    trainer = lightning.Trainer(
        accelerator="cpu",
        accumulate_grad_batches=2,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"max_epochs": 2} | settings,
    )
    trainer.fit(model, loader(), loader(), ckpt_path=start)
    if save:
        trainer.save_checkpoint(save)
    return dict(model.state_dict()) | dict(trainer.callback_metrics)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("through_forward", [True, False])
def test_fit(through_forward, precision):
    model, plain = twins(Classifier(through_forward), "70%")
    assert_same(fit(model, precision=precision), fit(plain, precision=precision))
    report = autoremat.report(model)
    assert report.overhead > 0
    assert not report.opaque


@pytest.mark.parametrize("through_forward", [True, False])
def test_each_step_holds_the_budget(through_forward):
    model, plain = Classifier(through_forward), Classifier(through_forward)
    batch = next(iter(loader()))

    def peak(model):
        model.zero_grad()
        return meter.peak(lambda: model.training_step(batch, 0).backward())

    budget = int(0.6 * peak(plain))
    twins(model, budget, exact=False)
    assert max(peak(model) for _ in range(3)) <= budget


@pytest.mark.filterwarnings("ignore:autoremat cannot trace")
def test_a_forward_that_logs_and_reads_the_trainer():
    model, plain = twins(Logs(True), "70%")
    assert_same(fit(model, max_epochs=4), fit(plain, max_epochs=4))


def test_resuming_from_a_checkpoint(tmp_path):
    path = tmp_path / "epoch.ckpt"
    fit(twins(Classifier(True), "70%")[0], save=path, max_epochs=1)
    model, plain = twins(Classifier.load_from_checkpoint(path), "70%")
    assert_same(fit(model, start=path), fit(plain, start=path))
