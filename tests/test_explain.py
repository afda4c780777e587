"""explain on real PyTorch programs: planted faults, their repairs, and healthy look-alikes."""

import json
import re

import pytest
from conftest import ROOT, analyze, problems

FAULTS = ROOT / "fixtures" / "faults"
CASES = ROOT / "fixtures" / "cases"
KIB, MIB = 1 << 10, 1 << 20

# For each program, each problem's kind, holder, a line that it must show, and bytes a step.
EXPECTED = {
    "running_total": [("retained-graph", "main.<locals>.total", "total +=", None)],
    "hidden_state": [("retained-graph", "hidden", "hidden = cell", 512 * KIB)],
    "several_faults": [
        ("pinned-view", "trainer.first_rows[*]", "first_rows.append", MIB),
        ("retained-tensor", "trainer.activations[*]", "activations.append", 512 * KIB),
        ("retained-graph", "trainer.average[", "self.average[name] =", None),
    ],
    "generator_local": [("retained-tensor", '["seen"][*]', "seen.append", MIB)],
    "closures": [("retained-tensor", 'deferred[*].__closure__["hidden"]', "deferred.append", MIB)],
    "kept_exceptions": [("retained-tensor", "failures[*].__traceback__", "failures.append", MIB)],
    "hook_every_step": [("retained-tensor", "_forward_hooks[*]", "noise =", 512 * KIB)],
    "begins_late": [("retained-tensor", "main.<locals>.bank[*]", "bank.append", MIB)],
    "each_epoch": [("retained-graph", 'report[*]["confidence"]', "report[", (4 * MIB + 144 * KIB) / 8)],
    "evaluation_after_training": [("retained-graph", "test_loss", "test_loss +=", None)],
    "chunked_inference": [("pinned-view", "rows[*]", "rows.append", 600 * 512 * 4)],
    "arrays": [("non-tensor-growth", "logger.images", "images.append", MIB)],
    "parent_and_child": [("python-cycle", "", "self.frame =", None)],
    "healthy_lookalikes": [],
    "healthy_unfreezing": [],
}


@pytest.mark.parametrize("name", EXPECTED)
def test_each_fault_is_named(record, name):
    found = {finding["kind"]: finding for finding in problems(record(FAULTS / f"{name}.py").trace)}
    assert sorted(found) == sorted(kind for kind, *_ in EXPECTED[name])
    for kind, holder, line, rate in EXPECTED[name]:
        assert holder in found[kind]["holder"]
        assert any(line in site["source"] for site in found[kind]["sites"])
        assert rate is None or found[kind]["bytes_per_step"] == pytest.approx(rate, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, expected in EXPECTED.items() if expected])
def test_its_repair_has_no_problem(record, name):
    assert problems(record(FAULTS / f"{name}.py", "--fixed").trace) == []


@pytest.mark.slow
@pytest.mark.parametrize("case", json.loads((CASES / "expected.json").read_text()), ids=lambda case: case["file"])
def test_publicly_reported_faults(record, case):
    findings = analyze("explain", record(CASES / case["file"]).trace)["findings"]
    if case["kinds"] != ["high-peak"]:
        findings = [finding for finding in findings if finding["severity"] == "problem"]
    if not case["kinds"]:
        assert findings == []
        return
    (finding,) = findings
    assert finding["kind"] in case["kinds"]
    assert (case["holder"] or "") in finding["holder"]
    assert not case["lines"] or set(case["lines"]) & {site["line"] for site in finding["sites"]}
    assert not case["nodes"] or any(want in node for want in case["nodes"] for node in finding["nodes"])
    assert all(finding["bytes_per_step"] == pytest.approx(rate, rel=0.01) for rate in case["bytes_per_step"])
    assert problems(record(CASES / case["fixed"]).trace) == []


def example(kind):
    """Returns the program on a finding's page, and the same with the page's fix applied."""
    page = (ROOT / "docs" / "findings" / f"{kind}.md").read_text()
    program = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    fix = re.search(r"```diff\n(.*?)```", page, re.DOTALL)
    lines = fix[1].splitlines(keepends=True) if fix else []
    removed, added = ("".join(line[1:] for line in lines if line[0] == sign) for sign in "-+")
    assert removed in program
    return program, program.replace(removed, added)


PAGES = [
    "retained-graph",
    "retained-tensor",
    "graph-cycle",
    "python-cycle",
    "pinned-view",
    "non-tensor-growth",
    "heap-fragmentation",
    "high-peak",
]


@pytest.mark.parametrize("kind", PAGES)
def test_a_page_shows_its_finding(record, kind):
    assert [finding["kind"] for finding in analyze("explain", record(example(kind)[0]).trace)["findings"]] == [kind]


@pytest.mark.slow
@pytest.mark.parametrize("kind", PAGES)
def test_a_page_mends_its_finding(record, kind):
    findings = analyze("explain", record(example(kind)[1]).trace)["findings"]
    assert not [
        finding for finding in findings if finding["severity"] == "problem" or "embedding" in finding["summary"]
    ]


def test_a_library_load_is_a_one_time_step(record):
    (finding,) = analyze("explain", record(example("context")[0]).trace)["findings"]
    assert (finding["kind"], finding["severity"]) == ("context", "note")
    parts = {part["name"].split(".")[0]: part["bytes"] for part in finding["parts"]}
    assert sum(parts.values()) == finding["bytes"]
    assert parts["libcublasLt"] + parts["other mapped files"] == pytest.approx(128 * MIB, rel=0.1)
    assert parts["anonymous memory"] == pytest.approx(128 * MIB, rel=0.1)


@pytest.mark.probe
def test_dropping_a_holder_frees_what_was_said(record):
    """The program is recorded up to its end, and then drops each holder under PyTorch's own profiler."""
    source = """
        import gc, json, sys, types
        import torch
        from torch.profiler import profile

        def build():
            model = torch.nn.Sequential(torch.nn.Linear(64, 300), torch.nn.Tanh(), torch.nn.Linear(300, 1))
            run = types.SimpleNamespace(model=model, history=[], rows=[], total=0, first=None, second=None)
            for _ in range(6):
                run.history.append({"loss": model(torch.randn(100, 64)).sum()})
                run.rows.append(torch.randn(50, 70)[0])
                run.total = run.total + model(torch.randn(30, 64)).square().mean()
            run.first = run.second = torch.randn(999)
            run.last = run.history[-1]["loss"]
            return run

        drops = {
            'run.history[*]["loss"]': lambda run: run.history.clear(),
            "run.rows[*]": lambda run: run.rows.clear(),
            "run.total": lambda run: delattr(run, "total"),
            "run.first": lambda run: delattr(run, "first"),
            "run.first and run.second": lambda run: (delattr(run, "first"), delattr(run, "second")),
        }

        def live_after(drop):
            with profile(profile_memory=True) as profiled:
                kept = build()
                drop(kept)
            events = profiled.profiler.kineto_results.events()
            return sum(event.nbytes() for event in events if event.name() == "[memory]")

        whole = live_after(lambda run: None)
        print(json.dumps({holder: whole - live_after(drop) for holder, drop in drops.items()}))
        run = build()
    """
    recorded = record(source)
    (device,) = analyze("attribute", recorded.trace, "--at", "end", "--by", "holder")["devices"]
    said = {owner["name"]: owner["bytes"] for owner in device["owners"]}
    assert {holder: said.get(holder, 0) for holder in recorded.printed} == recorded.printed
    assert sum(freed > 0 for freed in recorded.printed.values()) == 4


def test_the_kept_loss_pins_the_heap(record):
    twin = ROOT / "fixtures" / "twins" / "retained_loss.py"
    (finding,) = problems(record(twin, "--scale", "0.3").trace)
    assert (finding["kind"], finding["holder"]) == ("retained-graph", "history[*]")
    rates = {part["name"]: part["bytes_per_step"] for part in finding["parts"]}
    assert rates["pinned heap"] > 3 * rates["graph nodes"] > 0
    assert problems(record(twin, "--scale", "0.3", "--fixed").trace) == []


def test_a_cycle_made_once(record):
    twin = ROOT / "fixtures" / "twins" / "graph_cycle.py"
    (finding,) = problems(record(twin, "--scale", "0.03125").trace)
    assert (finding["kind"], finding["bytes"]) == ("graph-cycle", 32 * MIB)
    assert finding["sites"][0]["source"] == "x[i] = y[i]"
    assert {"ClampMinBackward0", "PowBackward0", "CopySlices"} <= set(finding["nodes"])
    assert problems(record(twin, "--scale", "0.03125", "--fixed").trace) == []


@pytest.mark.parametrize("model", ["resnet18", "gpt2", pytest.param("lightning", marks=pytest.mark.slow)])
def test_healthy_training_has_no_problem(record, model):
    result = analyze("explain", record(FAULTS / "healthy_models.py", model).trace)
    assert [finding for finding in result["findings"] if finding["severity"] == "problem"] == []
    assert not result["processes"][0]["too_short"]
