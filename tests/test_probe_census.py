"""The census finds each way that Python holds a tensor, runs none of the program's code, and keeps nothing alive."""

import pytest
from conftest import analyze

pytestmark = pytest.mark.probe

# Each tensor's size is its number, in thousands of bytes.
SOURCE = """
    import collections, functools, gc, sys, threading
    import torch

    def tensor(number):
        return torch.ones(number * 250)

    class Plain:
        shared = [tensor(1)]

    class Slotted:
        __slots__ = ("field",)

    class Touchy(dict):
        def fail(self, *_):
            sys.stderr.write("the census ran the program's code")
        __getattribute__ = __iter__ = __len__ = __repr__ = __getitem__ = fail

    def counter():
        seen = [tensor(2)]
        return lambda: seen

    def log(history=[tensor(3)]):
        pass

    def batches():
        pending = tensor(4)
        yield

    def fails():
        doomed = tensor(5)
        raise ValueError

    @functools.lru_cache(maxsize=8)
    def cached(key):
        return tensor(6)

    def in_a_thread():
        local = tensor(7)
        started.set()
        threading.Event().wait()

    closure, generator = counter(), batches()
    next(generator)
    try:
        fails()
    except ValueError as caught:
        error = caught
    cached(1)
    started = threading.Event()
    threading.Thread(target=in_a_thread, daemon=True).start()
    started.wait()
    plain, slotted = Plain(), Slotted()
    plain.attribute, slotted.field = tensor(8), tensor(9)
    with_dict = Plain()
    vars(with_dict)["spelled"] = tensor(10)
    array = tensor(11).numpy()[:2]
    storage = tensor(12).untyped_storage()
    queue = collections.deque([tensor(13)], maxlen=4)
    carrier = torch.ones(1)
    carrier.extra = tensor(14)
    hooked = torch.ones(1, requires_grad=True).clone()
    hooked.register_hook(functools.partial(lambda kept, gradient: None, tensor(15)))
    touchy = Touchy(key=tensor(16))
    first = second = tensor(17)
    größe = {"naïve": tensor(18)}
    gc.disable()
    garbage = [tensor(19)]
    garbage.append(garbage)
    del garbage

    def hook_on_itself():
        hidden = tensor(20).requires_grad_().clone()
        hidden.register_hook(lambda gradient: gradient * hidden)

    hook_on_itself()
"""


@pytest.fixture(scope="module")
def holders(record):
    recorded = record(SOURCE)
    assert recorded.done.stderr == ""
    (device,) = analyze("attribute", recorded.trace, "--at", "end", "--by", "holder")["devices"]
    return {owner["bytes"] // 1000: owner["name"] for owner in device["owners"]}


@pytest.mark.parametrize(
    ("number", "words"),
    [
        (1, ["Plain.shared"]),
        (2, ["closure", "seen"]),
        (3, ["log", "history"]),
        (4, ["generator", "pending"]),
        (5, ["error", "doomed"]),
        (6, ["cached"]),
        (7, ["local"]),
        (8, ["plain.attribute"]),
        (9, ["slotted.field"]),
        (10, ["with_dict.spelled"]),
        (11, ["array"]),
        (12, ["storage"]),
        (13, ["queue[*]"]),
        (14, ["carrier"]),
        (15, ["hooked"]),
        (16, ["touchy"]),
        (17, ["first", "second"]),
        (18, ['größe["naïve"]']),
        (19, ["cycle"]),
        (40, ["cycle"]),  # the leaf and its clone
    ],
)
def test_holder(holders, number, words):
    assert all(word in holders[number] for word in words), holders[number]
