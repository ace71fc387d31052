"""Run a .pte on this machine's runtime, in a worker."""

import contextlib
import copy
import os
import re
import secrets
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from executorch.exir import schema

from ettap._files import existing, is_out_of_space
from ettap.backends import Backend, Interior, backend_for
from ettap.errors import (
    EttapError,
    NoRuntimeError,
    RunError,
    RuntimeNotInstalledError,
    Stage,
    first_line,
)
from ettap.targets.runtime import RunRequest, execute, load_kernels
from ettap.targets.tensor_file import TensorFile
from ettap.workers.pool import WorkerResult, isolated, last_lines, last_words
from ettap.workers.worker import job_folder

LIBRARIES = "ETTAP_RUNTIME_LIBRARIES"
_UNAVAILABLE = re.compile(r"Backend (\w+) is not available")


@dataclass(frozen=True)
class CallResult:
    """The outputs of one call, and how long it took."""

    values: Sequence[Callable[[], Any]]
    """Each output, read when it is asked for."""
    seconds: float | None = None
    interiors: Sequence[Interior | None] = ()
    """Of each output, from a simulator."""


def run_job(job: RunRequest, folder: Path) -> list[CallResult]:
    """`folder` is scratch space. A worker runs the program itself, and logs to its job's."""
    folder = job_folder() or folder
    (folder / "stage").unlink(missing_ok=True)
    values = folder / f"values-{secrets.token_hex(4)}"  # Readers of earlier runs keep theirs.
    libraries = sorted(map(str, torch.ops.loaded_libraries))
    if job_folder():  # The program may write to its inputs.
        job = replace(job, calls=copy.deepcopy(job.calls))
    work = partial(execute, job, libraries, folder, values)
    ended = _here(work) if job_folder() else isolated(work, load_kernels, folder, job.timeout)
    if ended.status != 0:
        error = failure(folder, ended, job.timeout)
        if found := _UNAVAILABLE.search(error.said):  # No fault of the program's.
            backend = backend_for(found[1])
            raise NoRuntimeError(f"{backend.title} does not start here. {backend.runtime_hint}")
        raise error
    file = TensorFile(values, is_temporary=True)

    def reader(entry: Any) -> Callable[[], Any]:
        return file.reader(**entry) if isinstance(entry, dict) else lambda: entry

    return [CallResult(list(map(reader, entries)), seconds) for entries, seconds in ended.result]


def _here(work: Callable[[], Any]) -> WorkerResult:
    try:
        return WorkerResult(0, work())
    except Exception as error:
        if is_out_of_space(error):
            raise
        print(*traceback.format_exception_only(error), file=sys.stderr, flush=True)
        return WorkerResult(1)


def failure(folder: Path, ended: WorkerResult, timeout: float | None) -> RunError:
    """What became of the job in `folder`."""
    has_loaded = (folder / "stage").exists() and (folder / "stage").read_bytes() == b"execute"
    stage: Stage = "execute" if has_loaded else "load"
    doing, what = "running" if has_loaded else "loading", ended.words(timeout)
    message = f"The runtime {what} while {doing} the program.{last_words(folder / 'log')}"
    said = [*last_lines(folder / "log"), *([] if what == "failed" else [f"It {what}."])]
    return RunError(message, stage, "\n".join(said))


def runtime_libraries() -> list[str]:
    """The user's own builds of backends or kernels, which register themselves as they load."""
    listed = filter(None, os.environ.get(LIBRARIES, "").split(os.pathsep))
    files = (existing(os.path.expanduser(path), f"{LIBRARIES} file") for path in listed)
    return [str(file.resolve()) for file in files]


def has_runtime(backend: Backend) -> bool:
    from executorch.runtime import Runtime

    for library in sorted(set(runtime_libraries()) - torch.ops.loaded_libraries):
        try:
            torch.ops.load_library(library)
        except OSError as error:
            raise EttapError(
                f"{library!r} does not load ({first_line(error)}). Build it against the installed "
                f"executorch, or take it out of {LIBRARIES}."
            ) from error
    return backend.backend_id in Runtime.get().backend_registry.registered_backend_names


def require_runtime(backend: Backend) -> None:
    if not has_runtime(backend):
        raise RuntimeNotInstalledError(backend.title, backend.runtime_hint)
    backend.set_up()
    backend.runtime_variables()


def load_kernels_for(plan: schema.ExecutionPlan) -> None:
    """An exporter of shards defines the operator between them in Python, and loads no kernel."""
    if any(operator.name == "llama::fallback" for operator in plan.operators):
        with contextlib.suppress(
            ImportError, AssertionError
        ):  # Then the runtime says what it lacks.
            import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401


def variables_for(backend_ids: Iterable[str]) -> dict[str, str]:
    backends = map(backend_for, backend_ids)
    return {name: value for each in backends for name, value in each.runtime_variables().items()}
