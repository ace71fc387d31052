"""A worker's own process. A job is a folder, named on a line of standard input.

A job's `prepare` imports what it needs, once for all later jobs. On Linux, while this process has
one thread, it then forks, so that each job starts from clean memory. Otherwise it does the job
itself. It answers with a line as the job begins, and with its status at the end.
"""

import contextlib
import faulthandler
import gc
import json
import logging
import os
import pickle
import sys
import tempfile
import traceback
import warnings
from collections.abc import Mapping
from pathlib import Path

from ettap import _processes, _watch
from ettap._cpython import import_for_good, on_a_roomy_stack
from ettap._files import is_out_of_space

NO_SPACE = 28
"""The status of a job that could not write."""
OWN_VARIABLES = ("CFFIXED_USER_HOME", "OPENBLAS_NUM_THREADS", "TMPDIR", "TEMP", "TMP")

_folder: Path | None = None


def job_folder() -> Path | None:
    """None except in a worker."""
    return _folder


def log_to(path: Path) -> None:
    with path.open("wb") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)


def _may_fork() -> bool:
    return sys.platform == "linux" and len(os.listdir("/proc/self/task")) == 1


def _take_on(variables: Mapping[str, str]) -> None:
    for name in os.environ.keys() | variables.keys():
        if name not in (*OWN_VARIABLES, _watch.VARIABLE) and not name.startswith(_processes.MARK):
            os.environ.pop(name, None)
            os.environ.update({name: variables[name]} if name in variables else {})


def _do(folder: Path, work: bytes) -> int:
    global _folder
    _folder, before = folder, tempfile.tempdir
    try:
        tempfile.tempdir = str(folder)
        (folder / "result").write_bytes(pickle.dumps(pickle.loads(work)()))
    except (Exception, SystemExit) as error:
        with contextlib.suppress(OSError):
            print(*traceback.format_exception_only(error), file=sys.stderr, flush=True)
        return NO_SPACE if is_out_of_space(error) else 1
    finally:
        _folder, tempfile.tempdir = None, before
    return 0


def _in_this_process(folder: Path, work: bytes) -> int:
    gc.collect()  # A class that came with the last job must be gone.
    return _do(folder, work)


def _in_a_fork(folder: Path, work: bytes, answers: int) -> int:
    try:
        child = os.fork()
    except (AttributeError, OSError):
        return _in_this_process(folder, work)
    if child == 0:
        status = 1
        try:
            gc.freeze()  # Or collecting would copy most of the parent's memory.
            os.close(answers)
            status = _do(folder, work)
        finally:
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def serve() -> None:
    """The command line names a module to import while there is no job yet."""
    on_a_roomy_stack(_serve)


def _serve() -> None:
    jobs, answers = open(os.dup(0), "rb"), os.dup(1)  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    own_log = os.dup(2)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    _processes.leave_clearing_to_the_parent()
    faulthandler.disable()
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    import_for_good(sys.argv[1])
    for line in jobs:
        folder = Path(json.loads(line))
        with (folder / "job").open("rb") as job:
            sys.path[:], working_folder, variables = pickle.load(job)
            os.chdir(working_folder)
            _take_on(variables)
            pickle.load(job)()
            work = job.read()
        log_to(folder / "log")
        os.write(answers, b"begun\n")
        status = (
            _in_a_fork(folder, work, answers) if _may_fork() else _in_this_process(folder, work)
        )
        os.dup2(own_log, 1)
        os.dup2(own_log, 2)
        os.write(answers, b"%d\n" % status)
