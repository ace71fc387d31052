"""A JSON-lines file of results, which is filled by a process that may crash or hang."""

import argparse
import contextlib
import gc
import json
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.operator_lookup import look_operators_up_once

Key = tuple[str, str]
"""A case's id, and the tool."""
Entry = dict[str, Any]
Job = Callable[[], Entry]


def read(path: Path) -> dict[Key, Entry]:
    """A later line replaces an earlier one, so several shards can append to one file."""
    entries = {}
    for line in path.read_text().splitlines() if path.exists() else ():
        with contextlib.suppress(json.JSONDecodeError):  # Another shard is writing it.
            entry = json.loads(line)
            entries[entry["id"], entry["tool"]] = entry
    return {key: entry for key, entry in entries.items() if not entry.get("forgotten")}


def forget(path: Path, keys: Iterable[Key]) -> None:
    for key in read(path).keys() & set(keys):
        _append(path, key, {"forgotten": True})


def fill(path: Path, jobs: Mapping[Key, Job], timeout: float) -> None:
    """Do the jobs that have no entry yet, in order, in one warm child for as long as it lives.

    A job that raises, kills the child or runs out of time gets an entry with `died`.
    """
    done = read(path)
    left = [key for key in jobs if key not in done]
    while left:
        with tempfile.TemporaryDirectory(prefix="benchmark-") as scratch:
            ours, theirs = multiprocessing.Pipe(duplex=False)
            work = ([jobs[key] for key in left], ours, theirs, Path(scratch))
            child = multiprocessing.get_context("fork").Process(target=_serve, args=work)
            child.start()
            theirs.close()
            try:
                while left:
                    start, key = time.monotonic(), left.pop(0)
                    entry = _receive(ours, child, timeout)
                    entry["seconds"] = round(time.monotonic() - start, 2)
                    _append(path, key, entry)
                    print(f"{len(left):5} left {entry['seconds']:6.1f} s", *key, flush=True)
                    if "died" in entry:
                        break
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
                child.join()


def shard(text: str) -> slice:
    """`2/3` is the second of three."""
    index, count = map(int, text.split("/"))
    if not 1 <= index <= count:
        raise argparse.ArgumentTypeError("give i/n, with i from 1 to n")
    return slice(index - 1, None, count)


def describe(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def print_table(rows: Sequence[Sequence[object]]) -> None:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for first, *others in rows:
        cells = (f"{cell!s:>{width}}" for cell, width in zip(others, widths[1:], strict=True))
        print(f"{first!s:{widths[0]}}", *cells, sep="  ")


def _append(path: Path, key: Key, entry: Entry) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab", buffering=0) as file:
        file.write(json.dumps({"id": key[0], "tool": key[1], **entry}).encode() + b"\n")


def _receive(pipe: Connection, child: Any, timeout: float) -> Entry:
    if not pipe.poll(timeout):
        return {"died": f"did not finish within {timeout:g} s"}
    try:
        return pipe.recv()
    except EOFError:
        child.join()
        status = child.exitcode
        return {"died": signal.Signals(-status).name if status < 0 else f"exit code {status}"}


def _serve(jobs: Sequence[Job], ours: Connection, theirs: Connection, scratch: Path) -> None:
    ours.close()  # So that sending fails, and this process ends, once the parent is gone.
    os.setpgid(0, 0)
    tempfile.tempdir = str(scratch)  # A process that is killed cleans nothing up.
    with open(os.devnull, "wb") as nowhere:  # Native libraries chatter.
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)
    gc.set_threshold(50_000)
    look_operators_up_once()
    for index, job in enumerate(jobs):
        if index < 3:  # By then all is imported, and no collection need walk it again.
            gc.freeze()
        try:
            entry = job()
        except Exception as error:
            entry = {"died": describe(error)}
        theirs.send(entry)
