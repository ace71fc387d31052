"""What the watchers in a command's process share: the numbering, and their last act."""

import atexit
import contextlib
import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ettap._logs import output_hidden
from ettap.errors import EttapError, first_line
from ettap.recording.exchange import (
    REQUEST,
    STEP,
    SUMMARY,
    Summary,
    WatchRequest,
    claimed,
    numbered,
)
from ettap.recording.exports import Exports
from ettap.recording.hooks import unheard
from ettap.recording.watcher import KnownCrash, Watcher, not_followed


class CommandWatcher(Watcher, ABC):
    """A watcher that reports to the ettap which started the command, as its process ends."""

    def __init__(self, shared: Path, exports: Exports | None) -> None:
        super().__init__(exports)
        self.request, self._shared = WatchRequest.read(shared / REQUEST), shared
        self._number, self._steps = claimed(shared, "process"), itertools.count(1)
        self.folder, self._process = shared / f"process {self._number}", os.getpid()
        self._has_ended = False
        atexit.register(self._end)
        for name in ("_exit", "execv", "execve"):  # These pass over atexit.
            setattr(os, name, self._ending_first(getattr(os, name)))

    @abstractmethod
    def summary(self) -> Summary:
        """Do what is left to do once the script has ended."""

    def next_number(self, *, take: bool = False) -> int:
        taken = claimed(self._shared, "lowering") if take else 0
        return taken or len(numbered(self._shared, "lowering")) + 1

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

    def _ending_first(self, function: Any) -> Any:
        def end_and_call(*arguments: Any) -> Any:
            self._end()
            return function(*arguments)

        return end_and_call

    def _end(self) -> None:
        if self._has_ended or os.getpid() != self._process or not self.folder.exists():
            return
        self._has_ended = True
        try:
            with unheard(), output_hidden():
                summary = self.summary()
        except EttapError as error:
            summary = Summary(str(error))
        except Exception as error:
            summary = Summary(not_followed(first_line(error)))
        summary.write(self.folder / SUMMARY)
