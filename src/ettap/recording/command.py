"""Running the user's export command as a child process, with each Python process in it watched."""

import contextlib
import os
import shutil
import site
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ettap import _janitor, _watch
from ettap._files import scratch
from ettap._processes import Process, cause_of_death, is_from_outside
from ettap.errors import EttapError
from ettap.recording.exchange import (
    FIX,
    NOT_WATCHED,
    RECORDING,
    REQUEST,
    SCRIPT_ENDED,
    STEP,
    SUMMARY,
    Summary,
    WatchRequest,
    numbered,
)

_HAS_EXECUTORCH = "import importlib.util as u, sys; sys.exit(u.find_spec('executorch') is None)"
_BY_A_SIGNAL = 128
_POLL, _GRACE = 0.02, 5.0
_LONG_SILENCE = 30.0
"""In seconds. A script that has ended, and does not exit, then seems to hang."""
_MOST_ENTRIES = 20_000
"""Of the working folder's tree, which is searched for programs, the nearest first."""


@dataclass(frozen=True)
class WatchedRun:
    """What a command and its watched processes have left. It lasts as long as its block."""

    status: int
    """The command's exit code, as a shell gives it."""
    folder: Path
    has_crashed: bool = False
    """Whether it did so in a watched step, and was run again up to that step."""

    @property
    def summaries(self) -> list[Summary]:
        files = (each / SUMMARY for each in numbered(self.folder, "process"))
        return [Summary.read(file) for file in files if file.exists()]

    @property
    def recordings(self) -> list[Path]:
        """A process's unfinished lowerings count only if no process has finished one."""
        places = [each for each in numbered(self.folder, "process") if (each / SUMMARY).exists()]
        finished = [each for each in places if Summary.read(each / SUMMARY).is_finished]
        return [each / RECORDING for each in finished or places if (each / RECORDING).exists()]

    @property
    def why_unwatched(self) -> str:
        if len(self.summaries) < len(numbered(self.folder, "process")):
            return "A process that exported was killed, or still runs."
        if (note := self.folder / NOT_WATCHED).exists():
            return f"ettap could not watch its Python ({note.read_text('utf-8')})."
        return (
            "If it has nothing to do, as make may find, remove what it made. A process in a "
            "container or on another machine is not seen: put ettap inside."
        )

    def keep_its_files(self) -> None:
        """Nothing is put back at the end of the block."""
        shutil.rmtree(self.folder / _janitor.BACKUPS, ignore_errors=True)


@contextlib.contextmanager
def watched_run(
    words: Sequence[str],
    request: WatchRequest,
    *,
    puts_files_back: bool,
    fix: Path | None = None,
    meanwhile: Callable[[Path], None] = lambda folder: None,
) -> Iterator[WatchedRun]:
    """Run the command. If it crashes natively in a step of a lowering, it is run again up to there.

    Args:
        puts_files_back: Whether the files that it replaces get their old content again, as the
            block ends or if ettap is killed.
        fix: A fix to apply, in place of recording.
        meanwhile: Is called again and again while the command runs, with the shared folder.
    """
    words, variables = _as_it_can_run(words)
    with scratch() as folder:
        shutil.copyfile(_watch.__file__, folder / "sitecustomize.py")
        (folder / _watch.PATHS).write_bytes(b"\0".join(map(os.fsencode, site.getsitepackages())))
        if fix:
            shutil.copyfile(fix, folder / FIX)
        if puts_files_back:
            _back_up_programs(words, folder)
        paths = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
        variables |= {_watch.VARIABLE: str(folder), "PYTHONPATH": os.pathsep.join(paths)}

        def while_it_runs() -> None:
            _explain_a_long_silence(folder)
            meanwhile(folder)

        def run(request: WatchRequest) -> int:
            request.write(folder / REQUEST)
            return _status_of(words, variables, while_it_runs)

        status, crash = run(request), None
        if not fix and (crash := _crash_in(folder, status)):
            print(
                f"The command crashed with {crash[2]}. Running it up to there again.",
                file=sys.stderr,
            )
            for place in (*numbered(folder, "process"), *numbered(folder, "lowering")):
                shutil.rmtree(place)
            run(replace(request, crash=crash))
        yield WatchedRun(status if status >= 0 else _BY_A_SIGNAL - status, folder, bool(crash))


def _status_of(words: list[str], variables: dict[str, str], meanwhile: Callable[[], None]) -> int:
    try:
        process = Process(words, variables=variables, apart=False, close_fds=False)
    except OSError as error:
        raise EttapError(f"The command {words[0]!r} does not start: {error.strerror}.") from error
    with process:
        try:
            while not process.ends_within(_POLL):
                meanwhile()
        except KeyboardInterrupt:  # It may clean up, as it would alone.
            if not process.ends_within(_POLL):
                process.terminate()
                process.ends_within(_GRACE)
            raise
    return process.returncode


def _explain_a_long_silence(folder: Path) -> None:
    for place in numbered(folder, "process"):
        ended, is_working = place / SCRIPT_ENDED, not (place / SUMMARY).exists()
        if is_working and ended.exists() and time.time() - ended.stat().st_mtime > _LONG_SILENCE:
            ended.unlink()
            print(
                "The export has ended. Lowering it again with taps, for the recording; "
                "that can take several times as long ...",
                file=sys.stderr,
            )


def _crash_in(folder: Path, status: int) -> tuple[int, int, str] | None:
    """The process and the step that did not end. A shell passes a signal on as an exit code."""
    status = _BY_A_SIGNAL - status if _BY_A_SIGNAL < status < 2 * _BY_A_SIGNAL else status
    for number, place in enumerate(numbered(folder, "process"), 1):
        step = (place / STEP).exists() and (place / STEP).read_text()
        if step and not is_from_outside(status):
            return number, int(step), cause_of_death(status) or "a signal"
    return None


def _as_it_can_run(words: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Its words and variables. ettap's environment may be the one that is meant, and not active."""
    program, own = words[0], str(Path(sys.executable).parent)
    if program.endswith(".py") and Path(program).is_file() and not shutil.which(program):
        return [sys.executable, *words], {}
    if "=" in program and not shutil.which(program) and shutil.which("env"):
        return ["env", *words], {}
    found, ours = shutil.which(program), shutil.which(program, path=own)
    if not (found or ours):
        raise EttapError(
            f"There is no command {program!r}. Write the command after `--` without quotes "
            "around it, such as: -- python export.py"
        )
    is_python = Path(program).stem.rstrip("0123456789.") == "python"
    if ours and found and found != ours and is_python:
        tried = subprocess.run([found, "-c", _HAS_EXECUTORCH], capture_output=True)
        found = None if tried.returncode else found
    if found:
        return list(words), {}
    return [str(ours), *words[1:]], {"PATH": os.pathsep.join([own, os.environ.get("PATH", "")])}


def _back_up_programs(words: Sequence[str], folder: Path) -> None:
    """Each Python process backs up what it writes to. Other tools, such as mv, do not."""
    (backups := folder / _janitor.BACKUPS).mkdir()
    named = [Path(word.rpartition("=")[2]) for word in words]
    left, seen = [*named, *Path.cwd().iterdir()], 0
    while left and (seen := seen + 1) < _MOST_ENTRIES:
        with contextlib.suppress(OSError, ValueError):
            if (path := left.pop(0)).suffix in _janitor.PROGRAM_SUFFIXES and path.is_file():
                _janitor.back_up(
                    str(path), str(backups), (folder / _watch.PATHS).stat().st_mtime_ns
                )
            elif path.name[:1] not in ("", ".") and not (path / "pyvenv.cfg").exists():
                left += path.iterdir()
