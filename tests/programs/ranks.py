"""Two ranks on gloo: `ranks.py ddp` leaks on rank 1, and `ranks.py fsdp` prints what the profiler saw."""

import json
import sys

import gradtrace
import torch
import torch.distributed as dist
from torch import nn
from torch.profiler import ProfilerActivity, profile


def train(model, steps, outputs=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(steps):
        output = model(torch.randn(512, 256))
        optimizer.zero_grad()
        output.square().mean().backward()
        optimizer.step()
        if outputs is not None:
            outputs.append(output.detach())


def fsdp(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2,))
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh)
    train(model, 2)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        gradtrace.mark("window opens")
        train(model, 2)
        gradtrace.mark("window closes")
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    if dist.get_rank() == 0:
        print(json.dumps(sorted(event.nbytes() for event in events if event.nbytes() > 0)))


dist.init_process_group("gloo")
net = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 512))
if sys.argv[1] == "fsdp":
    fsdp(net)
else:
    predictions = []
    train(nn.parallel.DistributedDataParallel(net), 20, predictions if dist.get_rank() == 1 else None)
dist.barrier()
dist.destroy_process_group()
