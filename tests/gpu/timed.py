"""Print the median seconds of a training step on the card: timed.py WIDTH STEPS [history]."""

import statistics
import sys
import time

import torch
from torch import nn

width, steps = int(sys.argv[1]), int(sys.argv[2])
if sys.argv[3:]:
    torch.cuda.memory._record_memory_history(max_entries=100_000)
model = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(width, width), nn.GELU()))).cuda()
optimizer = torch.optim.AdamW(model.parameters())
batch = torch.randn(width, width, device="cuda")
seconds = []
for _ in range(steps):
    began = time.perf_counter()
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
    torch.cuda.synchronize()
    seconds.append(time.perf_counter() - began)
print(statistics.median(seconds[steps // 5 :]))
