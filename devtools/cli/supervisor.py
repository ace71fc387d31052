"""A command that crashes in native code takes ettap with it, so another process waits outside.

If the crash was in a step of lowering or in the runtime, the command is run again and stopped just
before that step. All that was recorded until then can be diagnosed.
"""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ettap.devtools.cli.terminal import BAD_INPUT

_NOTES, _STOP = "ETTAP_STEP_FILE", "ETTAP_STOP_AT"
_CRASHES = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE", "SIGTRAP")


def is_supervised() -> bool:
    return _NOTES in os.environ


def supervise(arguments: Sequence[str]) -> int:
    """Run ettap with these arguments, and return its exit code."""
    with tempfile.TemporaryDirectory(prefix="ettap-") as folder:
        notes = Path(folder, "step")
        notes.touch()
        status = _run(arguments, {_NOTES: str(notes)})
        if status < 0 and (name := signal.Signals(-status).name) in _CRASHES and notes.read_text():
            print(
                f"The command crashed with {name}. Running it up to there again.", file=sys.stderr
            )
            status = _run(arguments, {_NOTES: str(notes), _STOP: f"{notes.read_text()} {name}"})
    if status >= 0:
        return status
    if (name := signal.Signals(-status).name) not in _CRASHES:
        print(f"Error: the process was ended by {name}.", file=sys.stderr)
        return 128 - status
    print(
        f"Error: the process crashed with {name}, in no step of a lowering that ettap can make "
        "again. See whether the command runs by itself.",
        file=sys.stderr,
    )
    return BAD_INPUT


def _run(arguments: Sequence[str], variables: dict[str, str]) -> int:
    command = [sys.executable, "-P", "-m", "ettap", *arguments]
    with subprocess.Popen(command, env=os.environ | variables) as child:
        signal.signal(signal.SIGINT, lambda *_: None)  # The terminal sends it to both.
        signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    return child.returncode


def guard(crash: type[BaseException]) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """For a watcher: tells the supervisor which step is under way."""
    notes, (stop, _, name) = os.environ.pop(_NOTES, None), os.environ.pop(_STOP, "").partition(" ")
    steps, process = map(str, itertools.count(1)), os.getpid()

    def note(step: str) -> None:
        if notes and os.getpid() == process:
            Path(notes).write_text(step)

    @contextlib.contextmanager
    def guarded() -> Iterator[None]:
        if (step := next(steps)) == stop:
            raise crash(f"It crashed with {name}.")
        note(step)
        try:
            yield
        finally:
            note("")

    return guarded
