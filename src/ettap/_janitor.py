"""The janitor: it ends the processes and removes the files that ettap has left, however it ended.

As a script it waits for the end of its input, whose last line lists them. It imports nothing of
ettap. A process is known by a mark in its environment, which its own children inherit;
and by its identity, since macOS hides the environment of its own programs, such as sh.
"""

import contextlib
import filecmp
import hashlib
import json
import os
import shutil
import sys
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

IS_JANITOR = "ETTAP_JANITOR"
BACKUPS = "backups"
"""The name of a folder whose files are put back where they came from, before it is removed."""
PROGRAM_SUFFIXES = (".pte", ".ptd", ".bpte")
_PATIENCE = 10.0


def is_alive(process: Any) -> bool:
    import psutil

    with contextlib.suppress(psutil.Error):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def kill(process: Any) -> None:
    import psutil

    with contextlib.suppress(psutil.Error):
        process.kill()


def identity(pid: int) -> str:
    """With the time of its start, since a number is used again. Empty if it has gone."""
    import psutil

    with contextlib.suppress(psutil.Error):
        return f"{pid} {psutil.Process(pid).create_time():.2f}"
    return ""


def end_marked(marks: Collection[str]) -> None:
    """By marks and identities, with all descendants. Another ettap's janitor is left to work."""
    import psutil

    def environment(process: psutil.Process) -> Collection[str]:
        try:
            found: Collection[str] = process.environ()
        except (psutil.Error, OSError):
            return ()
        return found

    pids = [int(mark.split()[0]) for mark in marks if mark[:1].isdigit()]
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        found = {p for p in psutil.process_iter() if not set(marks).isdisjoint(environment(p))}
        with contextlib.suppress(psutil.Error):
            found.update(psutil.Process(pid) for pid in pids if identity(pid) in marks)
        for process in list(found):
            with contextlib.suppress(psutil.Error):
                found.update(process.children(recursive=True))
        if not (found := {p for p in found if is_alive(p) and IS_JANITOR not in environment(p)}):
            return
        for process in found:
            kill(process)
        while any(map(is_alive, found)) and time.monotonic() < deadline:
            time.sleep(0.005)


def back_up(path: str, folder: str, since: int) -> None:
    """Keep a file that may be about to change, if it has not changed since that time (in ns)."""
    file = Path(os.path.realpath(path))
    copy = Path(folder, hashlib.sha256(os.fsencode(file)).hexdigest())
    is_old = file.is_file() and file.stat().st_ctime_ns <= since
    if (is_old or file.suffix in PROGRAM_SUFFIXES) and not copy.with_suffix(".path").exists():
        if is_old:
            shutil.copy2(file, copy)
        copy.with_suffix(".path").write_bytes(os.fsencode(file))


def _restore(folder: Path) -> None:
    """A program that is new stays, unless it is empty."""
    for note in folder.glob("*.path"):
        file, copy = Path(os.fsdecode(note.read_bytes())), note.with_suffix("")
        with contextlib.suppress(OSError):
            if not copy.exists():
                if not file.stat().st_size:
                    file.unlink()
            elif not (file.exists() and filecmp.cmp(file, copy)):
                file.parent.mkdir(parents=True, exist_ok=True)
                os.replace(
                    shutil.copy2(copy, file.with_name(f".ettap-{copy.name[:12]}.part")), file
                )


def remove(path: str) -> None:
    _restore(Path(path, BACKUPS))
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        os.unlink(path)


def sweep(names: Collection[str]) -> None:
    """Each is a mark, an identity or an absolute path."""
    if marks := [name for name in names if not os.path.isabs(name)]:
        end_marked(marks)
    for path in filter(os.path.isabs, names):
        remove(path)


if __name__ == "__main__":
    left: list[str] = []
    for line in sys.stdin.buffer:
        with contextlib.suppress(ValueError):
            left = json.loads(line)
    sweep(left)
