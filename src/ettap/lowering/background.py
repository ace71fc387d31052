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
from ettap._processes import Waiters, cores, result_of
from ettap.errors import EttapError
from ettap.lowering.cache import Made
from ettap.lowering.libraries import Libraries
from ettap.lowering.lowering import Lowering, Programs
from ettap.partitioner_wrappers.wrapper import unwrapped
from ettap.workers import serializer as packing
from ettap.workers.pool import LOWERING, isolated
from ettap.workers.shared_value import WorkerImports

_FEWEST_NODES = 100
"""A smaller graph is lowered about as quickly as it is sent and fetched."""
_WORKER_BYTES, _COPIES_OF_THE_WEIGHTS = 2 * GIB, 8
_SHARED, _LOWERING, _GIVEN = "shared", "lowering", "given"
_POLL = 0.02
_CONTAINER = Path("/sys/fs/cgroup")

Work = Callable[[Lowering, Callable[[], Any]], Made]
"""Is given the lowering, and a function that waits for the value of `Aside.give`."""


def is_worth_it(programs: Programs) -> bool:
    """Whether a second build is long enough, and has a core and memory."""
    nodes = sum(len(program.graph.nodes) for program in programs.values())
    held = (x for p in programs.values() for x in (*p.state_dict.values(), *p.constants.values()))
    weights = sum(x.numel() * x.element_size() for x in held if isinstance(x, torch.Tensor))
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

    def __init__(self, work: Work, lowering: Lowering, shared: Sequence[object]) -> None:
        """Before the partitioners are used, since they keep parts of the graph."""
        super().__init__()
        self._shared, self._folder = shared, self.enter_context(scratch())
        self._turn, self._has_all = threading.Lock(), False
        imports = WorkerImports.of_this_process([type(unwrapped(p)) for p in lowering.partitioners])

        def make() -> None:
            with contextlib.suppress(EttapError, OSError):
                self._send(_SHARED, shared)
                isolated(os.getpid, imports, self._folder, None, LOWERING)
                if self._turn.acquire(blocking=False):
                    job = partial(_build, work, self._folder)
                    isolated(job, imports, self._folder, None, LOWERING)

        self._send(_LOWERING, lowering.for_a_worker())
        self._ended = self.enter_context(Waiters(1)).submit(make)

    def give(self, value: object) -> None:
        """What the work waits for."""
        with contextlib.suppress(OSError):
            self._send(_GIVEN, value)
            self._has_all = True

    def _send(self, name: str, value: object) -> None:
        """What cannot be pickled or written arrives cut short, which ends the work."""
        part = self._folder / f"{name}.part"
        with contextlib.suppress(Exception), part.open("wb") as file:
            packing.dump(value, file, () if name == _SHARED else self._shared)
        part.replace(self._folder / name)

    @property
    def has_ended(self) -> bool:
        return self._ended.done()

    def result(self, shared: Sequence[object]) -> Path | None:
        """For a reader that has `shared`. A worker that has yet to begin is not waited for."""
        fits = list(map(id, shared[: len(self._shared)])) == list(map(id, self._shared))
        if not (fits and self._has_all) or self._turn.acquire(blocking=False):
            self._has_all = False
            return None
        result_of(self._ended)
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
        work(lowering, partial(receive, _GIVEN)).write(folder / "made", libraries, shared)
