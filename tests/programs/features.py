"""Uses one feature of PyTorch after another, and ends a step while each one's graph is alive.

Sizes are in units of one (64, 64) float32 tensor.
"""

import json
import threading

import gradtrace
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

moments = {}


def moment(name):
    gradtrace.step()
    moments[name] = len(moments) + 1


def fresh():
    """A tensor with a history, whose nodes save nothing."""
    return leaf + 1


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.doubled = 2 * x
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.doubled


class Fails(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sum()

    @staticmethod
    def backward(ctx, gradient):
        raise ValueError


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return Wrapper(op(*[a.inner if isinstance(a, Wrapper) else a for a in args], **(kwargs or {})))


def releases():
    loss = fresh().exp().sum()
    moment("saved")
    loss.backward(retain_graph=True)
    moment("kept by retain_graph")
    result = loss.grad_fn.next_functions[0][0]._saved_result.detach()
    loss.backward()
    moment("released but alive")
    del result


def failed_backward():
    loss = Fails.apply(fresh())
    try:
        loss.backward()
    except ValueError:
        moment("backward threw")


def python_function():
    loss = Square.apply(fresh()).sum()
    moment("function")
    loss.backward()
    moment("function after backward")


def cpp_function():
    import torchvision

    pooled = torchvision.ops.roi_align(fresh()[None, None], torch.zeros(64, 5), 1)
    moment("cpp function")
    del pooled


def in_place_on_a_view():
    base = fresh()
    base[:].mul_(fresh())
    moment("copy slices")


def user_hooks():
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: ("half", t.detach().half()), lambda packed: packed[1].float()
    ):
        loss = fresh().sin().sum()
    moment("hooks")
    del loss


def checkpoints():
    for reentrant in (True, False):
        loss = checkpoint(
            lambda x: x.sin().cos().sin(), fresh(), use_reentrant=reentrant, preserve_rng_state=False
        ).sum()
        moment(f"checkpoint reentrant={reentrant}")
        loss.backward()
        moment(f"checkpoint reentrant={reentrant} after backward")


def autocast():
    with torch.autocast("cpu", dtype=torch.bfloat16):
        loss = torch.mm(fresh(), fresh()).sum()
    moment("autocast")
    del loss


def layouts():
    loss = torch.sparse.mm(torch.ones(64, 64).to_sparse(), fresh()).sum()
    moment("sparse")
    loss = fresh().to_mkldnn().relu().to_dense().sum()
    moment("mkldnn")
    loss = Wrapper(torch.ones(64, 64)).requires_grad_().add(1).sin().sum()
    moment("subclass")
    del loss


def foreach():
    tensors = [fresh(), fresh()]
    torch._foreach_exp_(tensors)
    loss = torch.stack(tensors).sum()  # these operators return nothing, so their nodes are met at first use
    moment("foreach")
    del loss


def transforms():
    _, pull_back = torch.func.vjp(lambda x: (x + 1).exp().sum(), torch.ones(64, 64))
    moment("vjp")
    del pull_back


def resized():
    tensor = torch.ones(64, 64)
    tensor.untyped_storage().resize_(0)
    moment("resized to nothing")
    tensor.untyped_storage().resize_(3 * 64 * 64 * 4)
    storage = torch.UntypedStorage(64 * 64 * 4)
    moment("resized, and a bare storage")
    del storage


def threads():
    shared, losses = fresh().exp(), []

    def work():
        for _ in range(200):
            shared.sin().cos()
        losses.append(shared.tanh().sum())

    workers = [threading.Thread(target=work) for _ in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    moment("threads")


def lost_role():
    model = nn.Linear(64, 64, bias=False)
    model(torch.ones(1, 64)).sum().backward()
    moment("gradient")
    kept = model.weight.grad
    model.zero_grad()
    moment("former gradient")
    del kept


leaf = nn.Parameter(torch.ones(64, 64))
holder = nn.ParameterList([leaf])
leaf.grad = torch.zeros(64, 64)
for feature in (
    *(releases, failed_backward, python_function, cpp_function, in_place_on_a_view, user_hooks, checkpoints),
    *(autocast, layouts, foreach, transforms, resized, threads, lost_role),
):
    feature()
moment("nothing")
print(json.dumps(moments))
