"""Who owns the bytes under each of PyTorch's ways of saving a tensor."""

import collections

import pytest
from conftest import ROOT, analyze, warnings

pytestmark = pytest.mark.probe
UNIT = 64 * 64 * 4


@pytest.fixture(scope="module")
def owned(record):
    """Returns the units that each kind of owner, or each node type, has at a moment. Scalars are left out."""
    recorded = record(ROOT / "tests/programs/features.py", env={"PYTHONPATH": str(ROOT / "python")})

    def owned(moment):
        result = analyze("attribute", recorded.trace, "--at", f"step:{recorded.printed[moment]}")
        assert not warnings(result)
        totals = collections.Counter()
        for owner in result["devices"][0]["owners"]:
            if owner["name"] != "0":  # the leaf and its gradient
                totals[owner["name"] if owner["kind"] == "node" else owner["kind"]] += owner["bytes"]
        return {name: round(size / UNIT, 2) for name, size in totals.items() if size > 64}

    return owned


@pytest.mark.parametrize(
    ("moment", "expected"),
    [
        ("saved", {"ExpBackward0": 1}),
        ("kept by retain_graph", {"ExpBackward0": 1}),
        ("released but alive", {"tensor": 1}),
        ("backward threw", {"FailsBackward": 1}),
        ("function", {"SquareBackward": 2}),
        ("function after backward", {"SquareBackward": 1}),
        ("copy slices", {"CopySlices": 2, "tensor": 1}),
        ("hooks", {"SinBackward0": 0.5}),
        ("checkpoint reentrant=True", {"CheckpointFunctionBackward": 1}),
        ("checkpoint reentrant=True after backward", {}),
        ("checkpoint reentrant=False after backward", {}),
        ("autocast", {"MmBackward0": 1}),
        ("sparse", {"SparseAddmmBackward0": 5}),
        ("mkldnn", {"ToMkldnnBackward0": 1, "ReluBackward0": 1}),
        ("subclass", {"SinBackward0": 1, "AccumulateGrad": 1}),
        ("foreach", {"ExpBackward0": 2}),
        ("vjp", {"ExpBackward0": 1, "AccumulateGrad": 1}),
        ("resized to nothing", {}),
        ("resized, and a bare storage", {"tensor": 4}),
        ("threads", {"ExpBackward0": 1, "TanhBackward0": 4}),
        ("gradient", {"parameter": 1, "gradient": 1}),
        ("former gradient", {"parameter": 1, "tensor": 1}),
        ("nothing", {}),
    ],
)
def test_owners(owned, moment, expected):
    assert owned(moment) == expected


def test_a_checkpoint_keeps_only_its_input(owned):
    ((node, units),) = owned("checkpoint reentrant=False").items()
    assert node in ("SinBackward0", "_NoopSaveInputsBackward")  # by release
    assert units == 1


def test_an_extensions_function_retains_its_boxes(owned):
    (units,) = [units for name, units in owned("cpp function").items() if "roi" in name.lower()]
    assert units == round(64 * 5 * 4 / UNIT, 2)
