"""Trains a real model, and prints what PyTorch itself says of its memory: `oracles.py resnet18|gpt2`."""

import collections
import json
import sys

import gradtrace
import torch
from torch.profiler import ProfilerActivity, profile


def resnet18():
    import torchvision

    model = torchvision.models.resnet18(num_classes=10)
    return model, lambda: torch.nn.functional.cross_entropy(model(torch.randn(4, 3, 64, 64)), torch.randint(10, (4,)))


def gpt2():
    import transformers

    config = transformers.GPT2Config(n_layer=3, n_head=4, n_embd=128, vocab_size=2000, n_positions=64, use_cache=False)
    model = transformers.GPT2LMHeadModel(config)

    def loss():
        tokens = torch.randint(2000, (2, 48))
        return model(tokens, labels=tokens).loss

    return model, loss


def saved_by(node):
    values = [getattr(node, name) for name in dir(node) if name.startswith("_saved_")]
    values.append(getattr(node, "variable", None))
    flat = [item for value in values for item in (value if isinstance(value, (tuple, list)) else [value])]
    return [value for value in flat if isinstance(value, torch.Tensor)]


def bytes_by_node_type(loss, model):
    """Each storage once, roles excluded, oldest node first."""
    nodes, pending = set(), [loss.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            pending += [following for following, _ in node.next_functions]
    counted = {tensor.untyped_storage().data_ptr() for tensor in [*model.parameters(), *model.buffers()]}
    totals = collections.Counter()
    for node in sorted(nodes, key=lambda node: node._sequence_nr()):
        for tensor in saved_by(node):
            storage = tensor.untyped_storage()
            if storage.nbytes() and storage.data_ptr() not in counted:
                counted.add(storage.data_ptr())
                totals[type(node).__name__] += storage.nbytes()
    return totals


def main():
    torch.manual_seed(0)
    model, next_loss = globals()[sys.argv[1]]()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    losses = []

    def finish(loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item().hex())

    finish(next_loss())
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        gradtrace.mark("window opens")
        for _ in range(2):
            finish(next_loss())
        gradtrace.mark("window closes")
    sizes = [event.nbytes() for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]

    loss = next_loss()
    gradtrace.step()  # the fourth step ends with the forward pass
    report = {"by_node": bytes_by_node_type(loss, model), "losses": losses}
    report["allocated"] = [size for size in sizes if size > 0]
    report["freed"] = [-size for size in sizes if size < 0]
    report["parameters"] = {name: parameter.nbytes for name, parameter in model.named_parameters()}
    print(json.dumps(report))


main()
