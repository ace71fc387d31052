"""Ends the processes and removes the files that their owner has left, however that ended.

As a script it waits for the end of its input, whose last line lists them. It imports nothing of
ettap. A process is known by a mark in its environment, which its own children inherit.
"""

import contextlib
import json
import os
import shutil
import sys
import time
from collections.abc import Collection

IS_JANITOR = "ETTAP_JANITOR"
_PATIENCE = 10.0


def end_marked(marks: Collection[str]) -> None:
    """With all their descendants. Another ettap's janitor is left to do its work."""
    import psutil

    def environment(process: psutil.Process) -> Collection[str]:
        try:
            found: Collection[str] = process.environ()
        except (psutil.Error, OSError):
            return ()
        return found

    def is_alive(process: psutil.Process) -> bool:
        with contextlib.suppress(psutil.Error):
            return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
        return False

    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        found = {p for p in psutil.process_iter() if not set(marks).isdisjoint(environment(p))}
        for process in list(found):
            with contextlib.suppress(psutil.Error):
                found.update(process.children(recursive=True))
        if not (found := {p for p in found if is_alive(p) and IS_JANITOR not in environment(p)}):
            return
        for process in found:
            with contextlib.suppress(psutil.Error):
                process.kill()
        while any(map(is_alive, found)) and time.monotonic() < deadline:
            time.sleep(0.005)


def remove(path: str) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        os.unlink(path)


def sweep(names: Collection[str]) -> None:
    """Each is a mark or an absolute path."""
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
