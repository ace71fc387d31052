"""A runner, as the user names it, and the place where it runs."""

import contextlib
import os
import posixpath
import shlex
import shutil
import signal
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ettap._files import StrPath
from ettap._processes import cause_of_death, line_of, status_of, words_of
from ettap.errors import EttapError
from ettap.targets.adb import TMP, Phone
from ettap.targets.emulator import CORES, RUNNER, EmulatedCore
from ettap.targets.runner_protocols import (
    KNOWN,
    CommandTemplateProtocol,
    ExecutorRunnerProtocol,
    Launch,
    RunnerProtocol,
    fields_of,
)

Command = StrPath | Sequence[StrPath]
"""The path of a runner that ettap knows, or a command template."""
Start = Callable[[Launch, float], str | None]
"""Given a timeout: how the runner failed, if it did. What it said is in the folder's `log`."""

_EXAMPLE = f"executor_runner {ExecutorRunnerProtocol.FLAGS}"
_BY_A_SIGNAL = 128
_CANNOT_START = (126, 127)
# Where ExecuTorch's build leaves it, seen from the folder of qnn_executor_runner.
_QNN_DELEGATE = "../../../backends/qualcomm/libqnn_executorch_backend.so"


class Runner:
    """A program that runs a .pte for ettap, here, on a phone or on an emulated core.

    Its words are given to no shell, or else quoted, so paths stay text.
    """

    def __init__(self, command: Command | None, device: str | None) -> None:
        self.core = EmulatedCore.trusted(device) if device in CORES else None
        self.phone = None if device is None or self.core else Phone(device)
        self.is_of_the_wheel = bool(self.core) and not command
        self._given = _words(command) if command else [self._of_the_device()]
        self._at, self.dialect = _dialect_of(self._given, is_on_a_phone=bool(self.phone))
        self._words, program = list(self._given), self._given[self._at]
        self._is_pushed = bool(self.phone) and os.path.isfile(program)
        found: str | None
        if self.phone and not self._is_pushed:
            found = self.phone.first_of([posixpath.join(TMP, program)])
        elif isinstance(self.dialect, CommandTemplateProtocol) and not self.phone:
            found = shutil.which(program) and program  # A cluster's worker has its own PATH.
        else:
            found = _found(program)
            found = found and (found if self.phone else shutil.which(found))
        if not found:
            raise EttapError(
                f"The runner {program!r} is not found, or is not executable. "
                "`ettap build-runner` makes one."
            )
        self._words[self._at] = found
        if not self.dialect.name and not fields_of(self._given) & {"pte", "folder"}:
            names = ", ".join(dialect.name for dialect in KNOWN)
            raise EttapError(
                f"The runner is none of {names}, so it needs {{pte}} or {{folder}}. For example: "
                f"{_EXAMPLE}"
            )

    def __repr__(self) -> str:
        place = self.phone.serial if self.phone else self.core and self.core.name
        return line_of(self._given) + (f" on {place}" if place else "")

    def _of_the_device(self) -> str:
        if self.core:
            return str(self.core.folder / RUNNER)
        assert self.phone is not None
        if found := self.phone.first_of([f"{TMP}/{dialect.name}" for dialect in KNOWN]):
            return found
        raise EttapError(
            f"The phone has no runner in {TMP}. Give one that was built for Android as --runner; "
            "`ettap build-runner --sources FOLDER` writes ettap's own, with its CMake file."
        )

    @contextlib.contextmanager
    def working_on(self, folder: Path, libraries: Sequence[Path]) -> Iterator[Start]:
        """The program in `folder` stays as it is. `libraries` are those that a backend opens."""
        if self.phone is None:
            yield lambda launch, timeout: self._here(launch, timeout, folder, libraries)
            return
        words, files = list(self._words), list(libraries)
        if self._is_pushed:
            program = Path(words[self._at])
            beside = *sorted(program.parent.glob("*.so")), program.parent / _QNN_DELEGATE
            files += [program, *filter(Path.is_file, beside)]
        files = list({file.name: file for file in files}.values())
        folders = [self.phone.installed(files)] if files else []
        if self._is_pushed:
            words[self._at] = f"{folders[0]}/{program.name}"
        else:
            folders.append(posixpath.dirname(words[self._at]))

        with self.phone.working_on(folder, folders) as start:

            def there(launch: Launch, timeout: float) -> str | None:
                line = shlex.join(self._all(words, launch))
                status = start(lambda prefix: _fed(f"{prefix} {line}", launch), timeout)
                if status in _CANNOT_START:
                    raise EttapError(
                        f"The phone cannot start {self._given[self._at]!r}. Build it with the NDK, "
                        "for the ABI that `adb shell getprop ro.product.cpu.abi` prints."
                    )
                return _failure(_of_a_shell(status), timeout)

            yield there

    def _all(self, own: Sequence[str], launch: Launch) -> list[str]:
        is_template = isinstance(self.dialect, CommandTemplateProtocol)
        return [own[0], *launch.words[1:]] if is_template else [*own, *launch.words]

    def _here(
        self, launch: Launch, timeout: float, folder: Path, libraries: Sequence[Path]
    ) -> str | None:
        words = [*(self.core.prefix if self.core else ()), *self._all(self._words, launch)]
        # A template's own paths are the user's, so it starts where ettap did.
        start_in = Path.cwd() if isinstance(self.dialect, CommandTemplateProtocol) else folder
        if launch.feeder:
            line = _fed(f"cd {shlex.quote(str(start_in))} && {shlex.join(words)}", launch)
            words, start_in = ["sh", "-c", line], folder
        folders = [os.environ.get("LD_LIBRARY_PATH"), *{str(file.parent) for file in libraries}]
        variables = {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, folders))} if libraries else {}
        try:
            status = status_of(words, folder / "log", timeout, cwd=start_in, variables=variables)
        except OSError as error:
            raise EttapError(
                f"The runner {words[0]!r} could not be started: {error.strerror}. One that was "
                "built for a phone needs --device adb, and one for Arm Linux --device cortex-a76."
            ) from error
        return _failure(_of_a_shell(status) if launch.feeder else status, timeout)


def _words(command: Command) -> list[str]:
    try:
        if isinstance(command, os.PathLike) or (isinstance(command, str) and _found(command)):
            return [os.fspath(command)]
        words = words_of(command) if isinstance(command, str) else list(map(str, command))
        return [os.path.expanduser(words[0]), *words[1:]]
    except (ValueError, TypeError, IndexError) as error:
        raise EttapError(f"The runner is no command ({error}). For example: {_EXAMPLE}") from error


def _found(word: str) -> str | None:
    found = shutil.which(word) or (word if os.path.isfile(word) else None)
    return found and os.path.abspath(found)


def _dialect_of(words: Sequence[str], *, is_on_a_phone: bool) -> tuple[int, RunnerProtocol]:
    """And which word is the runner: a known one may follow a command such as `taskset 1`."""
    known = ((at, dialect) for at, word in enumerate(words) if (dialect := _known(word)))
    found = None if fields_of(words) else next(known, None)
    return found or (0, CommandTemplateProtocol(words, is_in_its_folder=is_on_a_phone))


def _known(word: str) -> RunnerProtocol | None:
    """By its name; or by what it holds, since one for a phone cannot be asked here."""
    named = next((dialect for dialect in KNOWN if dialect.name in Path(word).name), None)
    content = Path(found).read_bytes() if not named and (found := _found(word)) else b""
    is_compiled = b"executorch" in content and b"\0" in content
    return named or next((d for d in KNOWN if is_compiled and d.mark in content), None)


def _fed(line: str, launch: Launch) -> str:
    if not launch.feeder:
        return line
    return f"({launch.feeder}) | {{ ({line}); s=$?; : > ended; exit $s; }}"


def _of_a_shell(status: int | None) -> int | None:
    is_signal = status and status - _BY_A_SIGNAL in signal.valid_signals()
    return _BY_A_SIGNAL - status if status and is_signal else status


def _failure(status: int | None, timeout: float) -> str | None:
    if status is None:
        return f"did not finish within {timeout:g} s, and was stopped; raise the timeout"
    if cause := cause_of_death(status):
        return f"was killed by {cause}"
    return f"failed with exit code {status}" if status else None
