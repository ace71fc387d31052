"""One process of a watched command: its place among the others, and its last act."""

import atexit
import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from ettap._cpython import libraries_not_collected, on_a_roomy_stack
from ettap._logs import output_hidden
from ettap.errors import EttapError, first_line
from ettap.recording.exchange import (
    REQUEST,
    SCRIPT_ENDED,
    STEP,
    SUMMARY,
    Summary,
    WatchRequest,
    claimed,
    numbered,
)
from ettap.recording.hooks import unheard
from ettap.recording.watcher import KnownCrash, WatchedProcess, not_followed


class CommandProcess(WatchedProcess):
    """A process that reports to the ettap which started its command."""

    def __init__(self, shared: Path) -> None:
        self.request, self._shared = WatchRequest.read(shared / REQUEST), shared
        self._number, self._steps = claimed(shared, "process"), itertools.count(1)
        self.folder, self._id = shared / f"process {self._number}", os.getpid()
        self._has_ended = False

    def at_the_end(self, summary: Callable[[], Summary]) -> None:
        """`summary` does what is left to do once the script has ended."""

        def end_and_call(function: Any, *arguments: Any) -> Any:
            self._end(summary)
            return function(*arguments)

        atexit.register(self._end, summary)
        for name in ("_exit", "execv", "execve"):  # These pass over atexit.
            setattr(os, name, partial(end_and_call, getattr(os, name)))

    def next_number(self) -> int:
        return len(numbered(self._shared, "lowering")) + 1

    def take_number(self) -> int:
        return claimed(self._shared, "lowering")

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """A native crash leaves the step's number behind, and the next run stops before it."""
        step, crash = next(self._steps), self.request.crash
        if crash and tuple(crash[:2]) == (self._number, step):
            raise KnownCrash(crash[2])
        self._note_step(str(step))
        try:
            yield
        finally:
            self._note_step("")

    def _note_step(self, step: str) -> None:
        with contextlib.suppress(OSError):  # The process may have outlived its command.
            (self.folder / STEP).write_text(step)

    def _end(self, summary: Callable[[], Summary]) -> None:
        if self._has_ended or os.getpid() != self._id or not self.folder.exists():
            return
        self._has_ended = True
        with contextlib.suppress(OSError):  # Writing the recording will say what is wrong.
            (self.folder / SCRIPT_ENDED).touch()
        try:
            with unheard(), output_hidden(), libraries_not_collected():
                said = on_a_roomy_stack(summary)
        except EttapError as error:
            said = Summary(str(error))
        except Exception as error:
            said = Summary(not_followed(first_line(error)))
        said.write(self.folder / SUMMARY)
