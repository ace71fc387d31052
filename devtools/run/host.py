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
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ettap.backends import Backend
from ettap.devtools.record.inputs import Call
from ettap.errors import NoRuntimeError, RunError

_LOG_LINES = 8
_CHATTER = re.compile(r"^\s*$|cpuinfo|arg \d+ with type id")


@dataclass(frozen=True)
class Job:
    program: Path
    method: str
    calls: list[Call]
    data: Path | None = None
    debug_buffer_size: int = 0
    """If not 0, the run leaves the files `etdump` and `debug_buffer` in its folder."""
    timeout: float | None = None


def run_job(job: Job, folder: Path) -> list[list[Any]]:
    """The outputs of each call. `folder` is scratch space."""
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
    status = _WORKER.submit(folder, job.timeout)
    if status == 0:
        results: list[list[Any]] = torch.load(folder / "results.pt", weights_only=True)
        return results
    if status is None:
        what = f"did not finish within {job.timeout} s"
    else:
        what = f"crashed with {signal.Signals(-status).name}" if status < 0 else "failed"
    stage = _text(folder / "stage") or "starting"
    raise RunError(f"The runtime {what} while {stage} the program.{last_words(folder / 'log')}")


def require_runtime(backend: Backend) -> None:
    from executorch.runtime import Runtime

    if backend.backend_id not in Runtime.get().backend_registry.registered_backend_names:
        raise NoRuntimeError(
            f"The installed runtime does not have {backend.title}. {backend.runtime_hint}"
        )
    backend.set_up()


def warm_up() -> None:
    """Start the worker now, so that its start-up overlaps with lowering."""
    _WORKER.start()


def _text(path: Path) -> str:
    return path.read_text(errors="replace") if path.exists() else ""


def last_words(log: Path) -> str:
    lines = [line for line in _text(log).splitlines() if not _CHATTER.search(line)]
    return " It said:\n  " + "\n  ".join(lines[-_LOG_LINES:]) if lines else ""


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
                        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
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
