"""A command that crashes in native code takes ettap with it, so another process waits outside.

If the crash was in a step of lowering or in the runtime, the command is run again and stopped just
before that step. All that was recorded until then can be diagnosed.
"""

import contextlib
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ettap._files import scratch
from ettap._processes import Process, cause_of_death, is_from_outside
from ettap.cli.ending import BAD_INPUT, on_signals, signalled_code

_NOTES, _STOP = "ETTAP_STEP_FILE", "ETTAP_STOP_AT"


def is_supervised() -> bool:
    return _NOTES in os.environ


def supervise(arguments: Sequence[str]) -> int:
    """Run ettap with these arguments, and return its exit code."""
    with scratch() as folder:
        (notes := folder / "step").touch()
        status = _run(arguments, {_NOTES: str(notes)})
        if (name := cause_of_death(status)) and not is_from_outside(status) and notes.read_text():
            print(
                f"The command crashed with {name}. Running it up to there again.", file=sys.stderr
            )
            status = _run(arguments, {_NOTES: str(notes), _STOP: f"{notes.read_text()} {name}"})
    if (name := cause_of_death(status)) is None:
        return status
    if is_from_outside(status):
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
    with Process(command, variables=variables, apart=False, close_fds=False) as child:
        on_signals(child.terminate)
        child.wait()
        if signalled_code():
            child.end()  # What the command has started, too.
    return signalled_code() or child.returncode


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
