"""Healthy training of a deep, narrow network: many events a second, and a live state that does not grow."""

import sys

import torch
from torch import nn

torch.manual_seed(0)
torch.set_num_threads(1)
model = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(32, 32), nn.ReLU())))
optimizer = torch.optim.Adam(model.parameters())
for _ in range(int(sys.argv[1])):
    batch = torch.randn(16, 32)
    optimizer.zero_grad()
    nn.functional.mse_loss(model(batch), batch).backward()
    optimizer.step()
