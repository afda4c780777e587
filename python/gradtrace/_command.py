"""The `gradtrace` command. It hands over to one of two programs, whose own names are too plain for a PATH."""

import os
import signal
import subprocess
import sys

from ._binaries import find
from ._version import __version__

PROGRAMS = {
    "record": "Record a program's memory into a trace",
    "analyze": "Say who holds the memory in a trace, a PyTorch snapshot or a profiler trace",
}
SHELLS = ("bash", "zsh", "fish", "powershell")
USAGE = f"""\
gradtrace says who holds a PyTorch program's memory.

Usage:
  gradtrace record -o trace.arrow -- python train.py
  gradtrace analyze explain trace.arrow

Commands:
  record      {PROGRAMS["record"]}
  analyze     {PROGRAMS["analyze"]}
  completion  Print the completion script for a shell: {", ".join(SHELLS)}

Use "gradtrace COMMAND --help" for more about one, and "gradtrace --version" for the release."""


def main() -> int:
    """Run the command line, and return its exit status."""
    try:
        return _dispatch(*(sys.argv[1:] or ["--help"]))
    except OSError as error:
        return _fail(str(error))


def _dispatch(command: str, *arguments: str) -> int:
    if command in PROGRAMS:
        return _become(command, *arguments)
    if command == "help" and arguments and arguments[0] in PROGRAMS:
        return _become(*arguments, "--help")
    if command in ("help", "--help", "-h"):
        print(USAGE)
    elif command in ("--version", "-v"):
        print(f"gradtrace version {__version__}")
    elif command == "completion":
        return _print_completion_script(arguments)
    elif command in ("__complete", "__completeNoDesc"):
        return _complete(command, arguments)
    else:
        return _fail(f"unknown command {command!r}: use `gradtrace record` or `gradtrace analyze`")
    return 0


def _become(name: str, *arguments: str) -> int:
    """Replace this process, so that signals, the terminal and the exit status are the program's own."""
    program = str(find(name))
    os.environ["GRADTRACE_COMMAND"] = "gradtrace"
    if sys.platform == "win32":  # its exec does not wait
        signal.signal(signal.SIGINT, lambda *_: None)
        return subprocess.call([program, *arguments])
    # Python ignores these at its start, and an ignored signal would stay so in the recorded job.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    os.execv(program, [program, *arguments])


def _print_completion_script(arguments: tuple[str, ...]) -> int:
    if len(arguments) != 1 or arguments[0] not in SHELLS:
        return _fail(f"completion takes one shell: {', '.join(SHELLS)}")
    # The script knows nothing of a program but its name: it asks `NAME __complete` for the rest.
    script = subprocess.check_output([find("analyze"), "completion", *arguments], text=True)
    print(script.replace("analyze", "gradtrace"), end="")
    return 0


def _complete(request: str, words: tuple[str, ...]) -> int:
    """Answer a completion script, as cobra does: a candidate a line, then a directive."""
    if len(words) > 1 and words[0] in PROGRAMS:
        return _become(words[0], request, *words[1:])
    if len(words) == 1:
        for name, summary in PROGRAMS.items():
            if name.startswith(words[0]):
                print(f"{name}\t{summary}" if request == "__complete" else name)
    print(":4")  # offer no files
    return 0


def _fail(message: str) -> int:
    print(f"gradtrace: {message}", file=sys.stderr)
    return 2
