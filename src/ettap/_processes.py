"""Child processes and temporary files. None outlives ettap, on any system."""

import contextlib
import json
import os
import secrets
import shlex
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from ettap import _janitor, _watch

Value = TypeVar("Value")
MARK = "ETTAP_PROCESS_"
end_at_once = os._exit
"""The function itself, which a watched process replaces."""
_POLL = 0.1
_WINDOWS_EXCEPTIONS = 0xC0000000
# So that the terminal's Ctrl-C reaches ettap alone. Each system ignores the other's setting.
_APART: Any = {
    "start_new_session": True,
    "creationflags": getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
}


class _Ledger:
    """A list of what this process has to clear away. A janitor holds a copy, in case it cannot."""

    def __init__(self) -> None:
        self.owner, self._lock = os.getpid(), threading.RLock()
        self._names: set[str] = set()
        self._janitor: subprocess.Popen[bytes] | None = None

    def note(self, name: str, is_due: bool) -> None:
        with self._lock:
            (self._names.add if is_due else self._names.discard)(name)
            if is_due and _needs_janitor and (not self._janitor or self._janitor.poll()):
                self._janitor = subprocess.Popen(
                    [sys.executable, "-P", _janitor.__file__],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    bufsize=0,
                    env={**os.environ, _janitor.IS_JANITOR: "1"},
                    **_APART,
                )
                weakref.finalize(self, _Ledger._close, self.owner, self._names, self._janitor)
            if self._janitor and self._janitor.stdin:
                with contextlib.suppress(OSError, ValueError):  # It is closed as Python exits.
                    self._janitor.stdin.write(json.dumps(list(self._names)).encode() + b"\n")

    @staticmethod
    def _close(owner: int, names: set[str], janitor: "subprocess.Popen[bytes]") -> None:
        if owner == os.getpid():
            _janitor.sweep(list(names))
            with janitor:
                janitor.kill()


_LEDGER, _needs_janitor = _Ledger(), True


def _ledger() -> _Ledger:
    """The user's program may have forked."""
    global _LEDGER
    if _LEDGER.owner != os.getpid():
        _LEDGER = _Ledger()
    return _LEDGER


def leave_clearing_to_the_parent() -> None:
    global _needs_janitor
    _needs_janitor = False


@contextlib.contextmanager
def removed_at_the_end(path: os.PathLike[str]) -> Iterator[None]:
    """Enter it before the file or folder is made."""
    ledger, name = _ledger(), os.path.abspath(path)
    ledger.note(name, True)
    try:
        yield
    finally:
        if ledger.owner == os.getpid():
            _janitor.remove(name)
            ledger.note(name, os.path.lexists(name))  # Windows keeps a file that is still open.


class Process(subprocess.Popen[bytes]):
    """A child process. Leaving its block ends it and all that it started, unless it has ended."""

    def __init__(
        self,
        words: Sequence[str],
        *,
        variables: Mapping[str, str] | None = None,
        apart: bool = True,
        **options: Any,
    ) -> None:
        self._mark = MARK + secrets.token_hex(8).upper()
        _ledger().note(self._mark, True)
        inherited = {name: value for name, value in os.environ.items() if name != _watch.VARIABLE}
        environment = {**inherited, **(variables or {}), self._mark: "1"}
        super().__init__(words, env=environment, **(_APART if apart else {}), **options)
        self._identity = _janitor.identity(self.pid) or self._mark
        _ledger().note(self._identity, True)

    def end(self) -> None:
        _janitor.end_marked([self._mark, self._identity])
        self.kill()
        self.wait()

    def ends_within(self, seconds: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(seconds)
        return self.returncode is not None

    def __exit__(self, *error: Any) -> None:
        if error[0] or self.poll() is None:
            self.end()
        for name in (self._mark, self._identity):
            _ledger().note(name, False)
        with contextlib.suppress(OSError):
            super().__exit__(None, None, None)


def status_of(
    words: Sequence[str], log: os.PathLike[str], timeout: float, **options: Any
) -> int | None:
    """Run a command. None if its time ran out."""
    with open(log, "wb") as file:
        streams: Any = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
        with Process(words, **streams, **options) as process:
            return process.returncode if comes_true(process.ends_within, timeout) else None


_THREAD = threading.local()


def comes_true(within: Callable[[float], bool], timeout: float | None) -> bool:
    """Wait in short steps, so that Ctrl-C is felt on every system, and in `Waiters` too."""
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    while not within(max(0.0, min(_POLL, deadline - time.monotonic()))):
        if (given_up := getattr(_THREAD, "given_up", None)) and given_up.is_set():
            raise CancelledError
        if time.monotonic() >= deadline:
            return False
    return True


class Waiters(ThreadPoolExecutor):
    """Threads that wait for processes. Leaving the block ends those, and starts no more."""

    def __init__(self, count: int) -> None:
        self._given_up = threading.Event()
        super().__init__(count, "ettap", setattr, (_THREAD, "given_up", self._given_up))

    def __exit__(self, *error: Any) -> None:
        self._given_up.set()
        self.shutdown(cancel_futures=True)


def result_of(future: Future[Value]) -> Value:
    comes_true(lambda seconds: bool(wait([future], seconds).done), None)
    return future.result()


def cores() -> int:
    """Those that this process may use."""
    allowed = getattr(os, "sched_getaffinity", None)
    return len(allowed(0)) if allowed else os.cpu_count() or 1


def cause_of_death(status: int) -> str | None:
    """The signal, or the exception of Windows, that an exit status stands for."""
    if status < 0:
        return next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
    return f"exception 0x{status:08X}" if status >= _WINDOWS_EXCEPTIONS else None


def is_from_outside(status: int) -> bool:
    return cause_of_death(status) in ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP")


def words_of(line: str) -> list[str]:
    """As this system's shell would split it. On Windows a backslash is part of a path."""
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    lexer.escape = "" if sys.platform == "win32" else lexer.escape
    return list(lexer)


def line_of(words: Sequence[str]) -> str:
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)
