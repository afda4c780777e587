"""The probe against PyTorch's own accounts of real models."""

import collections
import json
import sys

import pytest
from conftest import ROOT, analyze, read_rows, run

pytestmark = pytest.mark.probe
ORACLES = ROOT / "tests/programs/oracles.py"
WITH_API = {"PYTHONPATH": str(ROOT / "python")}


@pytest.fixture(scope="module", params=["resnet18", "gpt2"])
def trained(request, record):
    return record(ORACLES, request.param, env=WITH_API)


def test_allocations_and_frees_are_the_profilers(trained):
    allocated, freed, born_inside, inside = [], [], set(), False
    for row in read_rows(trained.trace):
        if row["kind"] == "mark":
            inside = row["text"] == "window opens"
        elif inside and row["kind"] == "alloc":
            allocated.append(row["bytes"])
            born_inside.add(row["id"])
        elif inside and row["kind"] == "free" and row["id"] in born_inside:
            freed.append(row["bytes"])
    assert len(allocated) > 1000
    assert allocated == trained.printed["allocated"]
    assert freed == trained.printed["freed"]


def test_bytes_per_node_type_are_those_of_a_walk_in_python(trained):
    (device,) = analyze("attribute", trained.trace, "--at", "step:4")["devices"]
    by_node = collections.Counter()
    for owner in device["owners"]:
        if owner["kind"] == "node":
            by_node[owner["name"]] += owner["bytes"]
    assert len(by_node) >= 5
    assert by_node == trained.printed["by_node"]


def test_roles_have_pytorchs_names_and_sizes(trained):
    (device,) = analyze("attribute", trained.trace, "--at", "step:3")["devices"]
    by_kind = collections.defaultdict(dict)
    for owner in device["owners"]:
        by_kind[owner["kind"]][owner["name"]] = owner["bytes"]
    parameters = trained.printed["parameters"]
    assert by_kind["parameter"] == by_kind["gradient"] == parameters
    assert sum(by_kind["optimizer"].values()) == 2 * sum(parameters.values()) + 4 * len(parameters)


def test_owners_add_up_to_the_live_bytes_of_the_rows(trained):
    live, at_step = 0, {}
    for row in read_rows(trained.trace):
        live += {"alloc": row["bytes"], "free": -row["bytes"]}.get(row["kind"], 0)
        if row["kind"] == "step":
            at_step[f"step:{row['id']}"] = live
    for moment, expected in {**at_step, "end": live}.items():
        result = analyze("attribute", trained.trace, "--at", moment)
        (device,) = result["devices"]
        assert sum(owner["bytes"] for owner in device["owners"]) == device["live_bytes"] == expected
        assert not result.get("warnings")


def test_losses_are_those_of_a_bare_run_to_the_bit(trained):
    bare = run(sys.executable, ORACLES, trained.done.args[-1], env=WITH_API)
    assert json.loads(bare.stdout.splitlines()[-1]) == trained.printed
