"""Print what PyTorch computes for the cases of ops_test.go. `make engine-goldens` stores it."""

import json

import torch
from torch.nn import functional as F

MOST = 40  # values kept of a tensor, evenly spaced


def pattern(seed, shape):
    """Values that are 0.025 apart and never 0, so that a small step crosses no kink."""
    i = torch.arange(torch.Size(shape).numel()) + 7 * seed + 3
    return ((((i % 101) ** 3 % 101) - 50.5) / 40).float().view(shape)


def statement(write):
    """Turn a function that writes in place into one that returns what it wrote to."""

    def run(x, *others):
        x = x.clone()
        write(x, *others)
        return x

    return run


def stale_view(x, y):
    x = x.clone()
    row = x.select(0, 1).expand(2, 4)
    x.mul_(y)
    return row


def into_constant(x):
    out = torch.zeros(3, 4)
    out.select(1, 2).copy_(x)
    return out


def batch_norm(training):
    def run(x, weight, bias):
        mean, variance = pattern(5, weight.shape), pattern(6, weight.shape).exp()
        return F.batch_norm(x, mean, variance, weight, bias, training)

    return run


def running_statistics(x, weight, bias):
    mean, variance = torch.zeros(3), torch.ones(3)
    F.batch_norm(x, mean, variance, weight, bias, True)
    return F.batch_norm(x, mean, variance, weight, bias, False)


def two_lookups(first_sparse, second_sparse):
    return lambda w: (
        F.embedding(torch.tensor([4, 0, 4]), w, sparse=first_sparse)
        * F.embedding(torch.tensor([1, 4, 2]), w, sparse=second_sparse)
    )


def slogdet(x):
    sign, log_abs = torch.linalg.slogdet(x)
    return log_abs * sign.detach()


M, IMAGES = (3, 4), (2, 3, 5, 6)
CASES = {
    "add": ([M, (4,)], lambda x, y: x + y),
    "add to itself": ([M], lambda x: x + x),
    "sub": ([(3, 1), (2, 1, 4)], lambda x, y: x - y),
    "mul": ([M, (3, 1)], lambda x, y: x * y),
    "mul by a constant": ([M], lambda x: x * pattern(4, M)),
    "div": ([M, ()], lambda x, y: x / y.exp()),
    "neg": ([M], lambda x: -x),
    "scalars": ([M], lambda x: x * 2.5 + 3),
    "pow": ([M], lambda x: x**0 + x**1 + x**2 + x**3 + x.exp() ** -0.7),
    "relu": ([(5, 300)], lambda x: x.relu()),
    "clamp_min": ([M], lambda x: x.clamp_min(0.3)),
    "exp log sqrt": ([M], lambda x: (x.exp() + 1).log().sqrt()),
    "tanh": ([M], lambda x: x.tanh()),
    "sigmoid": ([M], lambda x: x.sigmoid()),
    "long strided rows": ([(1100, 2), (2, 1100)], lambda x, y: x.t() * y),
    "sum": ([(3, 700)], lambda x: x.sum()),
    "sum of dims": ([(2, 3, 4, 5)], lambda x: x.sum((0, -2))),
    "sum of a long dim": ([(2, 300, 3)], lambda x: x.sum(1, keepdim=True)),
    "sum of a wide matrix": ([(3, 600)], lambda x: x.sum(0)),
    "mean": ([M], lambda x: x.t().mean()),
    "mean of dims": ([IMAGES], lambda x: x.mean((0, 2, 3), keepdim=True)),
    "mean of a unit dim": ([(3, 1)], lambda x: x.mean(1)),
    "view": ([M], lambda x: x.view(2, -1, 3)),
    "reshape": ([(2, 3, 4)], lambda x: x.transpose(0, -1).clone(memory_format=torch.contiguous_format).view(6, 4)),
    "expand": ([(3, 1)], lambda x: x.expand(2, 3, 4)),
    "select and narrow": ([(3, 4, 5)], lambda x: x.narrow(2, 1, 3).select(1, 2)),
    "detach": ([M], lambda x: x + (x - x).detach().exp()),
    "matmul": ([(19, 35), (35, 18)], lambda x, y: x @ y),
    "matmul of transposes": ([(5, 3), (4, 5)], lambda x, y: x.t() @ y.t()),
    "matmul of parts": ([(4, 6), (1, 2)], lambda x, y: x.narrow(1, 1, 3) @ y.expand(3, 2)),
    "matmul of vectors": ([(4, 1), (1, 3)], lambda x, y: x @ y),
    "linear": ([M, (5, 4), (5,)], F.linear),
    "linear without bias": ([M, (5, 4)], F.linear),
    "conv2d": ([IMAGES, (4, 3, 3, 3), (4,)], lambda x, w, b: F.conv2d(x, w, b, 1, 1)),
    "conv2d with a stride": ([IMAGES, (2, 3, 3, 3)], lambda x, w: F.conv2d(x, w, None, 2, 0)),
    "conv2d mostly padding": ([(2, 1, 2, 1), (2, 1, 7, 7)], lambda x, w: F.conv2d(x, w, None, 2, 3)),
    "conv2d of a transpose": ([IMAGES, (2, 3, 1, 1)], lambda x, w: F.conv2d(x.transpose(2, 3), w, None, 2, 0)),
    "conv2d in chunks": ([(3, 1, 100, 100), (1, 1, 7, 7)], lambda x, w: F.conv2d(x, w, None, 1, 3)),
    "batch norm": ([(4, 3, 9, 8), (3,), (3,)], batch_norm(True)),
    "batch norm of rows": ([(6, 4), (4,), (4,)], batch_norm(True)),
    "batch norm in evaluation": ([IMAGES, (3,), (3,)], batch_norm(False)),
    "running statistics": ([IMAGES, (3,), (3,)], running_statistics),
    "max pool": ([IMAGES], lambda x: F.max_pool2d(x, 3, 2, 1)),
    "average pool": ([IMAGES], lambda x: F.avg_pool2d(x, 3, 2, 1)),
    "embedding": ([(5, 3)], lambda w: F.embedding(torch.tensor([[4, 0], [4, 2]]).t(), w)),
    "dense lookups": ([(5, 3)], two_lookups(False, False)),
    "sparse lookups": ([(5, 3)], two_lookups(True, True)),
    "sparse then dense lookup": ([(5, 3)], two_lookups(True, False)),
    "dense then sparse lookup": ([(5, 3)], two_lookups(False, True)),
    "log softmax": ([(2, 2, 300)], lambda x: F.log_softmax(x * 3, -1)),
    "cross entropy": ([M], lambda x: F.cross_entropy(x, torch.tensor([3, 0, 3]))),
    "slogdet": ([(4, 3, 3)], slogdet),
    "slogdet of one": ([(5, 5)], slogdet),
    "add in place": ([M, (4,)], lambda x, y: x.clone().add_(y)),
    "mul in place": ([M, (4,)], lambda x, y: x.clone().mul_(y)),
    "relu in place": ([M], lambda x: x.clone().relu_()),
    "copy": ([M, (4,)], statement(lambda x, y: x.copy_(y))),
    "fill": ([M], statement(lambda x: x.fill_(2))),
    "copy to a row": ([M, (4,)], statement(lambda x, y: x.select(0, 1).copy_(y))),
    "copy between columns": ([M], statement(lambda x: x.select(1, 0).copy_(x.select(1, 2)))),
    "mul a slice in place": ([M, (2,)], statement(lambda x, y: x.narrow(1, 1, 2).mul_(y))),
    "relu a slice in place": ([M], statement(lambda x: x.t().narrow(0, 1, 2).relu_())),
    "copy into a constant": ([(3,)], into_constant),
    "stale view": ([M, (4,)], stale_view),
}


def sample(tensor):
    values = tensor.detach().to_dense().flatten()
    return [float(f"{value:.6g}") for value in values[:: -(-len(values) // MOST)].tolist()]


def node_names(tensor):
    seen, pending = set(), [tensor.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return sorted(type(node).__name__ for node in seen)


def operation(shapes, function):
    inputs = [pattern(i, shape).requires_grad_() for i, shape in enumerate(shapes)]
    out = function(*inputs)
    nodes = node_names(out)
    (out * pattern(9, out.shape)).sum().backward()
    return {
        "inputs": shapes,
        "shape": list(out.shape),
        "nodes": nodes,
        "values": sample(out),
        "gradients": [sample(x.grad) for x in inputs],
    }


def optimized(make):
    weight = pattern(0, (5, 3)).requires_grad_()
    optimizer = make([weight])
    for _ in range(4):
        optimizer.zero_grad()
        (two_lookups(False, False)(weight) ** 2).sum().backward()
        torch.nn.utils.clip_grad_norm_([weight], 1.5)
        optimizer.step()
    return {"values": sample(weight)}


results = {name: operation(*case) for name, case in CASES.items()}
results["SGD"] = optimized(lambda weights: torch.optim.SGD(weights, lr=0.1))
results["SGD with momentum"] = optimized(lambda weights: torch.optim.SGD(weights, lr=0.1, momentum=0.9))
results["Adam"] = optimized(lambda weights: torch.optim.Adam(weights, lr=0.1))
print("{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(result)}" for name, result in results.items()) + "\n}")
