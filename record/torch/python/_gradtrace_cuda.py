"""Follows the CUDA allocator's settings, which a program can change as it runs. Block sizes depend on them."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Callable
from typing import Any

# In PyTorch's order of precedence.
VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
SETTERS = ("_accelerator_setAllocatorSettings", "_cuda_cudaCachingAllocator_set_allocator_settings")
# A new string of settings resets the options that it leaves out, except these.
LASTING = ("expandable_segments", "large_segment_size_mb", "per_process_memory_fraction")


class AllocatorSettings:
    """Tells the probe the settings in force, in PyTorch's syntax. It wraps functions of torch._C, so make only one."""

    def __init__(self, probe: Any, native: Any) -> None:
        self.probe = probe
        self.options: list[str] | None = None
        for name in SETTERS:
            self.after(native, name, self.replace)
        self.after(native, "_cuda_setMemoryFraction", self.limit)

    def after(self, native: Any, name: str, observe: Callable[[Any], None]) -> None:
        if not (original := getattr(native, name, None)):
            return

        @functools.wraps(original)
        def observed(*arguments: Any, **keywords: Any) -> Any:
            result = original(*arguments, **keywords)
            if arguments:
                observe(arguments[0])
                self.report()
            return result

        setattr(native, name, observed)

    def current(self) -> list[str]:
        # PyTorch reads the environment at first need, so a program may set it after importing torch.
        if self.options is None:
            self.options = split(next((os.environ[name] for name in VARIABLES if name in os.environ), ""))
        return self.options

    def replace(self, text: str) -> None:
        kept = [option for option in self.current() if (name := option.split(":")[0]) in LASTING and name not in text]
        self.options = kept + split(text)

    def limit(self, fraction: float) -> None:
        name = "per_process_memory_fraction"
        others = [option for option in self.current() if not option.startswith(name)]
        self.options = [*others, f"{name}:{float(fraction)!r}"]

    def report(self) -> None:
        self.probe.describe(json.dumps({"cuda.alloc_conf": ",".join(self.current())}))


def split(text: str) -> list[str]:
    """Cuts at every comma. The pieces of a list in brackets stay together, since none of them lasts."""
    return [option for option in "".join(text.split()).split(",") if option]
