"""Run a .pte on this machine's runtime, in a child process."""

import atexit
import contextlib
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ettap.backends import Backend, Interior
from ettap.devtools.record.inputs import Call
from ettap.devtools.run.stored import TensorFile
from ettap.errors import NoRuntimeError, RunError, Stage

_LOG_LINES = 8
_CHATTER = re.compile(r"^\s*$|cpuinfo|arg \d+ with type id")


@dataclass(frozen=True)
class Request:
    program: Path
    method: str
    calls: list[Call]
    data: Path | None = None
    debug_buffer_size: int = 0
    """If not 0, the run leaves the files `etdump` and `debug_buffer` in its folder."""
    timeout: float | None = None


@dataclass(frozen=True)
class Result:
    """Of one call."""

    values: Sequence[Callable[[], Any]]
    """Each output, read when it is asked for."""
    seconds: float | None = None
    interiors: Sequence[Interior | None] = ()
    """Of each output, from a simulator."""


def run_job(job: Request, folder: Path, *, in_process: bool = False) -> list[Result]:
    """`folder` is scratch space. `in_process` is for a caller that may itself crash."""
    for name in ("values", "stage"):  # The readers of an earlier run keep their own file.
        (folder / name).unlink(missing_ok=True)
    torch.save(
        {
            "program": str(job.program.resolve()),
            "data": job.data and str(job.data.resolve()),
            "method": job.method,
            "calls": job.calls,
            "debug_buffer_size": job.debug_buffer_size,
            "libraries": sorted(map(str, torch.ops.loaded_libraries)),
            "environment": dict(os.environ),
        },
        folder / "job.pt",
    )
    status: int | None
    if in_process:
        from ettap.devtools.run import worker

        status = worker.run_logged(folder)
    else:
        status = _WORKER.submit(folder, job.timeout)
    if status != 0:
        raise failure(folder, status, job.timeout)
    file = TensorFile(folder / "values")

    def reader(entry: Any) -> Callable[[], Any]:
        return file.reader(**entry) if isinstance(entry, dict) else lambda: entry

    stored = torch.load(folder / "results.pt", weights_only=True)
    return [Result(list(map(reader, entries)), seconds) for entries, seconds in stored]


def ending(status: int | None, timeout: float | None) -> str:
    """How a process ended: its exit status, negative for a signal, or None if time ran out."""
    if status is None:
        return f"did not finish within {timeout:g} s"
    return f"crashed with {signal.Signals(-status).name}" if status < 0 else "failed"


def failure(folder: Path, status: int | None, timeout: float | None) -> RunError:
    """What became of the job in `folder`."""
    stage: Stage = "execute" if _text(folder / "stage") == "execute" else "load"
    doing, what = "running" if stage == "execute" else "loading", ending(status, timeout)
    message = f"The runtime {what} while {doing} the program.{last_words(folder / 'log')}"
    said = [*last_lines(folder / "log"), *([] if what == "failed" else [f"It {what}."])]
    return RunError(message, stage, "\n".join(said))


def has_runtime(backend: Backend) -> bool:
    from executorch.runtime import Runtime

    return backend.backend_id in Runtime.get().backend_registry.registered_backend_names


def require_runtime(backend: Backend) -> None:
    if not has_runtime(backend):
        raise NoRuntimeError(
            f"The installed runtime does not have {backend.title}. {backend.runtime_hint}"
        )
    backend.set_up()


def warm_up() -> None:
    """Start the worker now, so that its start-up overlaps with lowering."""
    _WORKER.start()


def _text(path: Path) -> str:
    return path.read_text(errors="replace") if path.exists() else ""


def last_lines(log: Path) -> list[str]:
    return [line for line in _text(log).splitlines() if not _CHATTER.search(line)][-_LOG_LINES:]


def last_words(log: Path) -> str:
    lines = last_lines(log)
    return " It said:\n  " + "\n  ".join(lines) if lines else ""


class _Worker:
    """One worker.py for the life of this process, started again if it dies."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> "subprocess.Popen[bytes]":
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self.stop()
                self._answers, their_end = os.pipe()
                self._scratch = tempfile.TemporaryDirectory(prefix="ettap-")
                with open(Path(self._scratch.name, "log"), "wb") as log:
                    self._process = subprocess.Popen(
                        [
                            sys.executable,
                            "-P",
                            Path(__file__).with_name("worker.py"),
                            str(their_end),
                        ],
                        stdin=subprocess.PIPE,
                        stdout=log,
                        stderr=log,
                        bufsize=0,
                        pass_fds=[their_end],
                        start_new_session=True,
                        env={
                            **os.environ,
                            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
                            # Or Core ML would keep each program of a search in the user's cache.
                            "CFFIXED_USER_HOME": self._scratch.name,
                        },
                    )
                os.close(their_end)
            return self._process

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(ProcessLookupError, PermissionError), process:
                os.killpg(process.pid, signal.SIGKILL)
            os.close(self._answers)
            self._scratch.cleanup()

    def submit(self, folder: Path, timeout: float | None) -> int | None:
        """The job's exit status, negative for a signal, or None if it ran out of time."""
        with self._lock:
            process, answer = self.start(), b""
            assert process.stdin is not None
            try:
                with contextlib.suppress(BrokenPipeError):
                    process.stdin.write(os.fsencode(folder) + b"\n")
                if not select.select([self._answers], [], [], timeout)[0]:
                    return None
                if answer := os.read(self._answers, 64):
                    return int(answer)
                said = last_words(Path(self._scratch.name, "log"))
                raise RunError(f"The process that hosts the ExecuTorch runtime died.{said}")
            finally:
                if not answer:  # Also after Ctrl-C: the job must not go on alone.
                    self.stop()


_WORKER = _Worker()
atexit.register(_WORKER.stop)
os.register_at_fork(after_in_child=_WORKER.forget)
