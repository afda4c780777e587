"""Times `analyze attribute` on a large snapshot, beside Python's pickle.load of the same file."""

import argparse
import os
import pickle
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MIB = 1 << 20
SITES = 2000
SLOTS = 4000  # blocks of 2 MiB, ten to a segment
BASE = 0x7F00_0000_0000
LOAD = "import os, pickle, sys; snapshot = pickle.load(open(sys.argv[1], 'rb')); os._exit(0)"


def make_stacks(rng, depth):
    """Stacks as PyTorch gives them: C++ frames innermost, then Python's, from one pool of frames."""
    native = [{"filename": "??", "line": 0, "name": f"at::_ops::op{i}::call(at::Tensor const&)"} for i in range(300)]
    python = [{"filename": f"/project/model{i % 20}.py", "line": i + 1, "name": "forward"} for i in range(600)]
    callers = [rng.sample(python, depth // 3) for _ in range(100)]
    return [
        [*rng.sample(native, depth - depth // 3 - 1), rng.choice(python), *rng.choice(callers)] for _ in range(SITES)
    ]


def make_snapshot(events, depth):
    rng = random.Random(1)
    stacks = make_stacks(rng, depth)
    history, live = [], {}

    def record(action, address, size, frames):
        entry = {"action": action, "addr": address, "size": size, "stream": 0, "time_us": 1_760_000_000_000_000}
        entry["time_us"] += 20 * len(history)
        history.append(entry | {"compile_context": "N/A", "user_metadata": "", "frames": frames})

    while len(history) < events:
        address = BASE + rng.randrange(SLOTS) * 2 * MIB
        frames = list(rng.choice(stacks))  # each capture is a list of its own
        if live.pop(address, None):
            record("free_requested", address, 2 * MIB, frames)
            record("free_completed", address, 2 * MIB, frames)
        else:
            live[address] = frames
            record("alloc", address, 2 * MIB, frames)

    def block(address):
        state = "active_allocated" if address in live else "inactive"
        return {"size": 2 * MIB, "requested_size": 2 * MIB, "state": state, "frames": live.get(address, [])}

    segments = [
        {"device": 0, "address": start, "total_size": 20 * MIB, "stream": 0, "segment_type": "large"}
        | {"blocks": [block(address) for address in range(start, start + 20 * MIB, 2 * MIB)]}
        for start in range(BASE, BASE + SLOTS * 2 * MIB, 20 * MIB)
    ]
    return {"segments": segments, "device_traces": [history]}


def write_snapshot(path, events, depth):
    """Write it in a child, since a process's peak memory is inherited by those that it starts."""
    if (child := os.fork()) == 0:
        with path.open("wb") as file:
            pickle.dump(make_snapshot(events, depth), file)
        os._exit(0)
    if os.waitpid(child, 0)[1] != 0:
        sys.exit("could not make the snapshot")


def measure(command):
    """Return a command's wall seconds, CPU seconds and peak MiB."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"failed: {command}")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--analyze", default="bin/analyze")
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    print(f"{args.events:,} events; medians of {args.rounds} interleaved rounds")
    for label, depth in (("Python stacks", 12), ("Python and C++ stacks", 60)):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "snapshot.pickle")
            write_snapshot(path, args.events, depth)
            commands = {
                "pickle.load": [sys.executable, "-c", LOAD, path],
                "attribute": [args.analyze, "attribute", path],
            }
            rounds = [[measure(command) for command in commands.values()] for _ in range(args.rounds)]
            peer, ours = ([statistics.median(values) for values in zip(*runs)] for runs in zip(*rounds))
            print(f"\n{label}, {depth} frames deep ({path.stat().st_size / MIB:.0f} MiB)")
        print(f"  {'':12}{'wall':>9}{'CPU':>9}{'peak memory':>13}")
        for name, (wall, cpu, peak) in zip(commands, (peer, ours)):
            print(f"  {name:12}{wall:7.2f} s{cpu:7.2f} s{peak:9.0f} MiB")
        wall, cpu, peak = (a / b for a, b in zip(ours, peer))
        print(f"  {'ratio':12}{wall:8.2f}x{cpu:8.2f}x{peak:12.2f}x")


if __name__ == "__main__":
    main()
