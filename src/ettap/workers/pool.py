"""Warm workers. One is started when none is idle, and kept until it fails or ettap ends."""

import contextlib
import json
import os
import pickle
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ettap._files import is_full, scratch
from ettap._processes import Process, cause_of_death, comes_true
from ettap.errors import EttapError, NoSpaceError
from ettap.workers.worker import NO_SPACE

_SERVE = "from ettap.workers.worker import serve; serve()"
RUNNING, LOWERING = "executorch.runtime", "ettap.lowering.background"
"""The kinds of worker, by what each imports as it starts."""
_START_UP = 600.0
_LOG_LINES = 8
_CHATTER = re.compile(r"^\s*$|cpuinfo|arg \d+ with type id")
# With its weight cache, XNNPACK adds this to a failure to load, if another delegate had loaded.
_AFTERMATH = re.compile(r"(; |^.*\] )delete_packed_data called before finalize_for_runtime", re.M)


@dataclass(frozen=True)
class WorkerResult:
    """How a worker's job ended, and what it returned."""

    status: int | None
    """0 if the work returned; otherwise as of a process, or None if its time ran out."""
    result: Any = None

    def words(self, timeout: float | None) -> str:
        if self.status is None:
            return f"did not finish within {timeout:g} s"
        return f"crashed with {cause}" if (cause := cause_of_death(self.status)) else "failed"


def isolated(
    work: Callable[[], Any],
    prepare: Callable[[], Any],
    folder: Path,
    timeout: float | None,
    kind: str = RUNNING,
) -> WorkerResult:
    """Both are pickled. `prepare` imports, and is not timed. The output is in `folder`/log."""
    (folder / "result").unlink(missing_ok=True)
    with (folder / "job").open("wb") as job:
        for part in ((sys.path, os.getcwd(), dict(os.environ)), prepare, work):
            pickle.dump(part, job)
    worker, status = _taken(kind), None
    try:
        status = worker.do(folder, timeout)
    finally:
        if status is None or worker.is_gone:
            worker.end()
        else:
            _idle(kind).append(worker)
    if status == NO_SPACE or (status != 0 and is_full()):
        raise NoSpaceError(tempfile.gettempdir())
    if status != 0 or not (folder / "result").exists():
        return WorkerResult(1 if status == 0 else status)
    return WorkerResult(0, pickle.loads((folder / "result").read_bytes()))


def warm_up(kind: str = RUNNING) -> None:
    """Start a worker now, so that its start-up overlaps with lowering."""
    _idle(kind).append(_taken(kind))


def last_lines(log: Path) -> list[str]:
    text = log.read_text("utf-8", "replace") if log.exists() else ""
    text = _AFTERMATH.sub("", text)
    return [line for line in text.splitlines() if not _CHATTER.search(line)][-_LOG_LINES:]


def last_words(log: Path) -> str:
    lines = last_lines(log)
    return " It said:\n  " + "\n  ".join(lines) if lines else ""


class _Worker:
    """One worker process, which takes a job at a time."""

    def __init__(self, kind: str) -> None:
        with contextlib.ExitStack() as stack:
            self._home = home = stack.enter_context(scratch())
            variables = {
                "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
                "PYTHONIOENCODING": "utf-8",
                "OPENBLAS_NUM_THREADS": "1",  # NumPy would start threads as it is imported.
                # Without the last, Core ML would keep each program of a search in the user's cache.
                **dict.fromkeys(("TMPDIR", "TEMP", "TMP", "CFFIXED_USER_HOME"), str(home)),
            }
            with (home / "log").open("wb") as log:
                streams: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
                words = [sys.executable, "-P", "-c", _SERVE, kind]
                self._process = Process(words, variables=variables, bufsize=0, **streams)
            stack.enter_context(self._process)
            self._held = stack.pop_all()

    @property
    def is_gone(self) -> bool:
        return self._process.poll() is not None or not self._home.exists()

    def end(self) -> None:
        self._process.end()
        self._held.close()

    def do(self, folder: Path, timeout: float | None) -> int | None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):
            self._process.stdin.write(json.dumps(str(folder)).encode() + b"\n")
        if not self._answer(_START_UP):
            if is_full():
                return NO_SPACE
            raise EttapError(f"A worker process did not start.{last_words(self._home / 'log')}")
        answer = self._answer(timeout)
        return None if answer is None else int(answer) if answer else self._process.wait()

    def _answer(self, timeout: float | None) -> bytes | None:
        """Empty if the process has ended. Windows can wait for a pipe only by reading it."""
        lines, has_come, pipe = [b""], threading.Event(), self._process.stdout
        assert pipe is not None

        def read() -> None:
            with contextlib.suppress(OSError, ValueError):
                lines.append(pipe.readline())
            has_come.set()

        threading.Thread(target=read, daemon=True).start()
        return lines[-1] if comes_true(has_come.wait, timeout) else None


_IDLE: dict[tuple[int, str], list[_Worker]] = {}
"""By the process that they serve, since the user's program may fork, and by their kind."""


def _idle(kind: str) -> list[_Worker]:
    return _IDLE.setdefault((os.getpid(), kind), [])


def _taken(kind: str) -> _Worker:
    with contextlib.suppress(IndexError):
        while (worker := _idle(kind).pop()).is_gone:
            worker.end()
        return worker
    return _Worker(kind)
