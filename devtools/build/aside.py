"""A build that a worker makes while this process makes another."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

from ettap._files import scratch
from ettap._limits import GIB
from ettap._processes import Waiters, comes_true, cores
from ettap.devtools.build.lowering import Lowering, Programs
from ettap.devtools.cache import packing
from ettap.devtools.cache.libraries import Libraries
from ettap.devtools.cache.shelf import Made
from ettap.devtools.isolate.parcel import Imports
from ettap.devtools.isolate.pool import LOWERING, isolated
from ettap.partitioner_wrappers.wrapper import unwrapped

_FEWEST_NODES = 100
"""A smaller graph is lowered about as quickly as it is sent and fetched."""
_WORKER_BYTES, _COPIES_OF_THE_WEIGHTS = 2 * GIB, 8
_SHARED, _LOWERING, _POLL = "shared", "lowering", 0.05
_CONTAINER = Path("/sys/fs/cgroup")

Work = Callable[[Lowering, Callable[[str], Any]], Made]
"""Is given the lowering, and a function that waits for what is sent under a name."""


def is_worth_it(programs: Programs) -> bool:
    """Whether a second build is long enough, and has a core and memory."""
    nodes = sum(len(program.graph.nodes) for program in programs.values())
    held = (x for p in programs.values() for x in (*p.state_dict.values(), *p.constants.values()))
    weights = sum(x.nbytes for x in held if isinstance(x, torch.Tensor))
    needed = _WORKER_BYTES + _COPIES_OF_THE_WEIGHTS * weights
    return nodes >= _FEWEST_NODES and cores() > 1 and free_memory() >= needed


def free_memory() -> int:
    """psutil does not know of a container's limit."""
    free: int = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):
        limit = int((_CONTAINER / "memory.max").read_text())
        free = min(free, limit - int((_CONTAINER / "memory.stat").read_text().split()[1]))
    return free


class Aside(contextlib.ExitStack):
    """Whatever goes wrong in the worker, there is only no result. Leaving the block ends it."""

    def __init__(self, lowering: Lowering, shared: Sequence[object]) -> None:
        """Before the partitioners are used, since they keep parts of the graph."""
        super().__init__()
        self._shared, self._folder = shared, self.enter_context(scratch())
        self._waiter, self._turn = self.enter_context(Waiters(1)), threading.Lock()
        self._imports = Imports.of_this_process([type(unwrapped(p)) for p in lowering.partitioners])
        self._waiter.submit(isolated, os.getpid, self._imports, self._folder, None, LOWERING)
        self._has_ended: threading.Event | None = None
        self.send(_SHARED, shared)
        self.send(_LOWERING, lowering.for_a_worker())

    def send(self, name: str, value: object) -> None:
        """Also after the start. What cannot be pickled arrives cut short, and ends the work."""
        with contextlib.suppress(OSError):
            with contextlib.suppress(Exception), (part := self._folder / "part").open("wb") as file:
                packing.dump(value, file, () if name == _SHARED else self._shared)
            part.replace(self._folder / name)

    def start(self, work: Work) -> None:
        def make() -> None:
            if self._turn.acquire(blocking=False):
                job = partial(_build, work, self._folder)
                isolated(job, self._imports, self._folder, None, LOWERING)

        self._has_ended = has_ended = threading.Event()
        self._waiter.submit(make).add_done_callback(lambda _: has_ended.set())

    def result(self, shared: Sequence[object]) -> Path | None:
        """For a reader that has `shared`. A worker that has yet to begin is not waited for."""
        fits = list(map(id, shared[: len(self._shared)])) == list(map(id, self._shared))
        if not fits or self._has_ended is None or self._turn.acquire(blocking=False):
            self._has_ended = None
            return None
        comes_true(self._has_ended.wait, None)
        return self._folder / "made"


def _build(work: Work, folder: Path) -> None:
    def receive(name: str) -> Any:
        while not (folder / name).exists():
            time.sleep(_POLL)
        with (folder / name).open("rb") as file:
            return packing.load(file, shared)

    shared: Sequence[object] = ()
    shared = receive(_SHARED)
    lowering: Lowering = receive(_LOWERING)
    lowering.backend.set_up()
    libraries = Libraries(lowering.modules or ())
    with torch.no_grad():
        work(lowering, receive).write(folder / "made", libraries, shared)
