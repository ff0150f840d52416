"""Trains a ResNet under Lightning, within a memory budget.

    pip install lightning transformers
    python examples/lightning_vision.py
    python examples/lightning_vision.py --size 32 --width 8 --steps 4    # a quick run on a CPU

The images are noisy stripes in one of four directions, so nothing is downloaded.
"""

import argparse
import math

import lightning
import torch
import transformers
from torch.utils.data import DataLoader, TensorDataset

import autoremat

DIRECTIONS = 4


def stripes(count, size):
    labels = torch.randint(DIRECTIONS, (count,))
    angles = (labels * math.pi / DIRECTIONS).view(-1, 1, 1, 1)
    pixels = torch.arange(size)
    across = angles.cos() * pixels + angles.sin() * pixels[:, None]
    waves = torch.sin(across + 2 * math.pi * torch.rand_like(angles))
    return TensorDataset(waves + torch.randn(count, 3, size, size), labels)


class Classifier(lightning.LightningModule):
    def __init__(self, width):
        super().__init__()
        config = transformers.ResNetConfig(
            embedding_size=width,
            hidden_sizes=[4 * width, 8 * width, 16 * width],
            depths=[3, 4, 3],
            num_labels=DIRECTIONS,
        )
        self.network = transformers.ResNetForImageClassification(config)

    def forward(self, images):
        return self.network(images).logits

    def training_step(self, batch, index):
        images, labels = batch
        loss = torch.nn.functional.cross_entropy(self(images), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, index):
        images, labels = batch
        self.log("accuracy", (self(images).argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=2e-3)


def parse():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--budget", default="50%", help='such as "50%%", "2GiB" or "min"')
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--size", type=int, default=64, help="of an image's side")
    parser.add_argument("--width", type=int, default=16, help="channels in the first layer")
    parser.add_argument("--plain", action="store_true", help="without autoremat, for comparison")
    return parser.parse_args()


def main():
    arguments = parse()
    lightning.seed_everything(0)
    model = Classifier(arguments.width)
    training, validation = (
        DataLoader(stripes(batches * arguments.batch_size, arguments.size), arguments.batch_size)
        for batches in (arguments.steps, 4)
    )

    if not arguments.plain:
        autoremat.optimize(model, arguments.budget)

    trainer = lightning.Trainer(max_epochs=1, devices=1, logger=False, enable_checkpointing=False)
    trainer.fit(model, training, validation)
    metrics = trainer.callback_metrics
    print(f"last loss {metrics['loss']:.4f}, validation accuracy {metrics['accuracy']:.0%}")
    if not arguments.plain:
        print(autoremat.report(model))


if __name__ == "__main__":
    main()
