"""What-if from the command line: on the engine, where an answer can be tried, and on snapshots from real cards."""

import json

import pytest
from conftest import ANALYZE, RECORD, ROOT, analyze, run

PUBLISHED = ROOT.parent / "shared/gpu-traces"


def embedding_oom(trace, *options):
    return run(RECORD, "workload", "embedding-oom", "--device", "cpu", "--scale", "0.01", "-o", trace, *options)


def test_embedding_oom_passes_at_the_smallest_capacity(tmp_path):
    trace, rerun = tmp_path / "trace.arrow", tmp_path / "rerun.arrow"
    assert "out of memory" in embedding_oom(trace).stderr
    (oom,) = analyze("attribute", trace, "--at", "oom")["ooms"]
    tables = [(owner["kind"], owner["blocks"]) for owner in oom["owners"] if owner["bytes"] >= oom["requested_bytes"]]
    assert (oom["verdict"], oom["backward"]) == ("true-peak", "EmbeddingBackward0")
    assert sorted(tables) == [("gradient", 1), ("parameter", 1), ("tensor", 2)]

    (replay,) = analyze("whatif", trace)["devices"]
    assert not replay["fits"] and replay["ends_at_oom"] and not replay["estimate"]
    smallest = replay["smallest_capacity_bytes"]
    assert f"--capacity {smallest >> 20}MiB" in run(ANALYZE, "whatif", trace).stdout
    assert embedding_oom(rerun, "--capacity", smallest).returncode == 0
    assert "out of memory" in embedding_oom(rerun, "--capacity", smallest - 1).stderr

    for options, complaint in [
        (["--alloc-conf", "pinned_num_register_threads:8"], '"pinned_num_register_threads" is not modelled'),
        (["--capacity", "0"], "more than 0"),
        (["--drop", "nobody"], "the largest holders are"),
        (["--device", "cuda:3"], "the trace has cpu"),
    ]:
        done = run(ANALYZE, "whatif", trace, *options)
        assert done.returncode == 2 and complaint in done.stderr, done.stderr


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="other people's snapshots are not part of the checkout")
def test_replays_reproduce_published_snapshots():
    snapshots = [want for want in json.loads((PUBLISHED / "expected.json").read_text()) if want["kind"] == "snapshot"]
    assert snapshots
    for want in snapshots:
        for replay in analyze("whatif", PUBLISHED / want["file"])["devices"]:
            expected = replay["recorded"] | want.get("whatif", {}).get(replay["device"], {})
            assert {key: replay[key] for key in expected} == expected and not replay["estimate"], want["file"]
