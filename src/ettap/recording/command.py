"""Running a Python command in this process, as `python` would."""

import contextlib
import os
import runpy
import shlex
import shutil
import subprocess
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import NoReturn
from unittest import mock

from ettap._files import existing
from ettap.errors import EttapError

_HARMLESS_FLAGS = ("-u", "-B", "-s", "-q")
_WHICH_PYTHON = (
    "import importlib.util, sys; print(sys.prefix); "
    "print(importlib.util.find_spec('executorch') is not None)"
)


@dataclass(frozen=True)
class Command:
    argv: Sequence[str]
    folder: str
    """What `python` would put first in `sys.path`."""
    start: Callable[[], object]

    @staticmethod
    def of(words: Sequence[str]) -> "Command":
        program, *rest = words
        name = Path(program).name.removesuffix(".exe")
        if name.rstrip("0123456789.") == "python":
            _require_our_python(program)
            return _of_python(rest)
        if program.endswith(".py") and (" " not in program or Path(program).exists()):
            return _of_python(list(words))
        if points := list(entry_points(group="console_scripts", name=program)):
            return Command(words, "", lambda: sys.exit(points[0].load()()))
        if (path := shutil.which(program)) is None and "=" not in program:
            raise EttapError(
                f"There is no command {program!r}. Write the command after `--` without quotes "
                "around it, such as: -- python export.py"
            )
        if path and (interpreter := _python_of(path)):
            _require_our_python(interpreter)
            return _of_python([path, *rest])
        raise EttapError(
            f"{program!r} is no Python program, and ettap must be in the process that lowers. Put "
            "ettap directly before `python` or a console script, and variables and launchers "
            "before ettap."
        )

    def run(self) -> int:
        """Its exit code. `sys.path` stays as it leaves it, since its modules are still needed."""
        process, end_at_once = os.getpid(), os._exit

        def end(status: int) -> NoReturn:
            if os.getpid() != process:
                end_at_once(status)
            raise SystemExit(status)

        sys.path[:0] = filter(None, [self.folder])
        with (
            contextlib.chdir(os.getcwd()),
            mock.patch.multiple(sys, argv=list(self.argv), stdout=sys.stdout, stderr=sys.stderr),
            mock.patch.object(os, "_exit", end),
        ):
            try:
                self.start()
            except SystemExit as ending:
                if isinstance(ending.code, int | None):
                    return ending.code or 0
                print(ending.code, file=sys.stderr)
                return 1
            except Exception:
                traceback.print_exc()
                return 1
            finally:
                with contextlib.suppress(ValueError):
                    sys.stdout.flush()
        return 0


def _of_python(words: list[str]) -> Command:
    while words and (words[0] in _HARMLESS_FLAGS or words[0].startswith("-W")):
        words = words[1 + (words[0] == "-W") :]
    if words and words[0].startswith("-m") and words[0] != "-m":
        words = ["-m", words[0][2:], *words[1:]]
    match words:
        case ["-m", module, *rest]:
            with mock.patch.object(sys, "path", [os.getcwd(), *sys.path]):
                if not find_spec(module.partition(".")[0] or "?"):
                    raise EttapError(f"There is no module {module!r}. Check the name.")
            start = partial(runpy.run_module, module, run_name="__main__", alter_sys=True)
            return Command(["-m", *rest], os.getcwd(), start)
        case ["-c", code, *rest]:
            return Command(["-c", *rest], os.getcwd(), partial(_run_code, code))
        case [script, *_] if not script.startswith("-"):
            path = Path(script) if Path(script).is_dir() else existing(script, "script")
            start = partial(runpy.run_path, str(path.absolute()), run_name="__main__")
            return Command(words, str(path.resolve().parent), start)
    raise EttapError(
        f"ettap cannot run `python {shlex.join(words)}`. Give a script, -m module or -c code, "
        "and set the interpreter's own options through its environment variables."
    )


def _run_code(code: str) -> None:
    main, before = ModuleType("__main__"), sys.modules["__main__"]
    sys.modules["__main__"] = main
    try:
        exec(compile(code, "<string>", "exec"), vars(main))
    finally:
        sys.modules["__main__"] = before


def _python_of(script: str) -> str | None:
    with open(script, "rb") as file:
        first = os.fsdecode(file.readline(4096))
    words = first[2:].split() if first.startswith("#!") else []
    return next((word for word in words if Path(word).name.startswith("python")), None)


def _require_our_python(program: str) -> None:
    """A `python` without ExecuTorch cannot be meant: ettap was run from an inactive environment."""
    path = shutil.which(program)
    if path is None or Path(path).absolute().parent == Path(sys.executable).parent:
        return
    done = subprocess.run([path, "-c", _WHICH_PYTHON], capture_output=True, text=True)
    prefix, _, has_executorch = done.stdout.strip().rpartition("\n")
    if has_executorch == "True" and not os.path.samefile(prefix, sys.prefix):
        raise EttapError(
            f"{path} belongs to another environment than ettap, which runs the command in its own "
            f"process. Install ettap there, and run `{path} -m ettap`."
        )
