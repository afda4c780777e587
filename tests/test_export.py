"""Exports, as pprof, DuckDB and Dask read them, and a redacted recording."""

import collections
import re
import socket
import sys

import duckdb
import pytest
from conftest import ANALYZE, ROOT, analyze, run
from manual import run_example

PROGRAM = """
import os, torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 16))
optimizer = torch.optim.Adam(model.parameters())
history = []
for step in range(12):
    output = model(torch.randn(256, 16))  # a trade secret
    optimizer.zero_grad()
    output.square().mean().backward()
    optimizer.step()
    if os.environ["RANK"] == "1":
        history.append(output.detach())
del output
"""
KEPT = 10 * 256 * 16 * 4  # by rank 1, after its first two steps


@pytest.fixture(scope="module")
def traces(record, tmp_path_factory):
    """Two ranks, each with a recording of its own. Rank 1 leaks."""
    program = tmp_path_factory.mktemp("clinic") / "train.py"
    program.write_text(PROGRAM)
    return [record(program, "--study=bluebird", env={"RANK": str(rank)}).trace for rank in range(2)]


def owners(traces, at):
    """Attribution's bytes, by rank, kind and name."""
    return {
        (device["rank"], owner["kind"], owner["name"]): owner["bytes"]
        for path in traces
        for device in analyze("attribute", path, "--at", at)["devices"]
        for owner in device["owners"]
    }


@pytest.fixture
def blocks(traces, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(ANALYZE, "export", *traces, "-o", "blocks.parquet", check=True)


@pytest.mark.usefixtures("blocks")
def test_duckdb_gives_attributions_totals(traces):
    for at, columns, live in (
        ("end", "kind, owner", "freed_us is null"),
        ("peak", "peak_kind, peak_owner", "live_at_peak"),
    ):
        rows = duckdb.sql(f"select rank, {columns}, sum(bytes) from 'blocks.parquet' where {live} group by all")
        assert {row[:3]: row[3] for row in rows.fetchall()} == owners(traces, at)


@pytest.mark.usefixtures("blocks")
def test_cluster_wide_query_finds_the_rank_and_its_holder():
    assert run_example("export.md", "import duckdb")["kept"][0][:5] == (
        socket.gethostname(),
        1,
        "cpu",
        "history[*]",
        KEPT,
    )
    assert next(run_example("export.md", "import dask")["kept"].items()) == (
        (socket.gethostname(), 1, "cpu", "history[*]"),
        KEPT,
    )


def test_pprof_gives_attributions_totals(traces, tmp_path):
    run(ANALYZE, "export", *traces, "--format", "pprof", "--at", "step:9", "-o", tmp_path / "profile", check=True)
    command = ["go", "tool", "pprof", "-top", "-unit=B", "-nodefraction=0", tmp_path / "profile"]
    table = run(*command, cwd=ROOT, check=True).stdout
    flat = {name: int(size) for size, name in re.findall(r"^ *(\d+)B(?: +\S+){4} +(.*)$", table, re.MULTILINE)}
    want = collections.Counter()
    for (_, kind, name), size in owners(traces, "step:9").items():
        want[f"{kind} {name}"] += size
    assert flat == want


def test_redacted_recording_holds_no_secret(traces, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    secrets = [
        "clinic",
        "trade secret",
        "bluebird",
        f'"{socket.gethostname()}"',
        str(traces[1].parent.parent),
        sys.prefix,
    ]
    for flags, remaining in (([], secrets), (["--redact"], [])):
        analyze("trim", traces[1], "-o", "share.arrow", *flags)
        text = "\n".join(run_example("export.md", "texts =")["texts"])
        assert [secret for secret in secrets if secret in text] == remaining
        assert owners(["share.arrow"], "end") == owners(traces[1:], "end")
    assert not re.search(r"""(^|[\s"':=])/\w""", text)
