"""Trains a small transformer in 40% of the memory that plain PyTorch needs. No download."""

import torch
from torch import nn

import autoremat

torch.manual_seed(0)
layers = [nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(6)]
model = nn.Sequential(*layers, nn.Linear(128, 1))
x = torch.randn(16, 128, 128)
y = x[..., :1].sin()

autoremat.optimize(model, "40%", exact=True)  # The only change to the loop.

optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
for step in range(8):
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.4f}")

print(autoremat.verify(model, (x,)))
print(autoremat.report(model))
