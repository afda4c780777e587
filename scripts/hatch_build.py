"""Builds `record` and `analyze` into the wheel."""

import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

NO_GO = "building gradtrace needs Go (https://go.dev/dl) on PATH; a wheel from `make wheel` installs without it"


class GoPrograms(BuildHookInterface):  # type: ignore[misc]
    """Compiles the Go programs for this machine."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.scratch = tempfile.TemporaryDirectory()
        if version == "editable":  # the package then uses the checkout's bin/
            return
        if not shutil.which("go"):
            raise SystemExit(NO_GO)
        # go-nvml's bindings call functions that its own header deprecates.
        self.compile("record", {"CGO_CFLAGS": "-O2 -g -Wno-deprecated-declarations", **os.environ})
        self.compile("analyze", {**os.environ, "CGO_ENABLED": "0"})
        for program in Path(self.scratch.name).iterdir():
            build_data["force_include"][str(program)] = f"gradtrace/bin/{program.name}"
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")

    def compile(self, name: str, environment: dict[str, str]) -> None:
        flags = ["-trimpath", "-buildvcs=false", "-ldflags=-s -w", "-o", self.scratch.name + os.sep]
        subprocess.run(["go", "build", *flags, f"./cmd/{name}"], cwd=self.root, env=environment, check=True)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()
