"""Run this Python on a fake card: `python tests/fakecuda/run.py script.py ...`.

It compiles fake_cuda.c against the CUDA headers that came with PyTorch's wheel, and starts Python
again with the result preloaded. See that file for what the card can do.
"""

import hashlib
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

SOURCE = Path(__file__).with_name("fake_cuda.c")


def build() -> Path:
    """Return a folder that holds the fake under the names of the driver and of NVML."""
    packages = Path(sysconfig.get_path("purelib"))
    # The runtime's own headers fix the layout of its structs; only triton is sure to ship crt/.
    headers = sorted(packages.glob("nvidia/*/include/driver_types.h"))
    if not headers:
        sys.exit(f"{sys.executable} has no CUDA build of PyTorch from PyPI")
    key = hashlib.sha256(SOURCE.read_bytes() + headers[0].read_bytes()).hexdigest()[:16]
    folder = Path(sys.prefix, "fakecuda", key)
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "libcuda.so.1").exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            library, nvml = Path(scratch, "libcuda.so.1"), Path(scratch, "libnvidia-ml.so.1")
            flags = ["-shared", "-fPIC", "-O1", "-Wall", "-Werror", "-Wl,-soname,libcuda.so.1"]
            includes = [f"-isystem{headers[0].parent}", f"-isystem{packages}/triton/backends/nvidia/include"]
            subprocess.run(["cc", *flags, *includes, "-o", library, SOURCE, "-ldl", "-lpthread"], check=True)
            nvml.symlink_to(library.name)
            for made in (nvml, library):
                made.replace(folder / made.name)
    return folder


def main() -> None:
    folder = build()
    environment = {
        **os.environ,
        "LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {folder}/libcuda.so.1".strip(),
        "LD_LIBRARY_PATH": str(folder),
        "DISABLE_ADDMM_CUDA_LT": "1",  # plain cuBLAS needs fewer fakes than cuBLASLt
    }
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment)


if __name__ == "__main__":
    main()
