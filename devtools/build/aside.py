"""A build that a worker makes while this process makes another."""

import contextlib
import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

from ettap._files import scratch
from ettap._limits import GIB
from ettap._processes import Waiters, comes_true, cores
from ettap.devtools.build.lowering import Lowering, Programs
from ettap.devtools.build.reuse import Reuse
from ettap.devtools.cache import packing
from ettap.devtools.cache.libraries import Libraries
from ettap.devtools.cache.shelf import Made
from ettap.devtools.isolate.parcel import Imports
from ettap.devtools.isolate.pool import LOWERING, isolated
from ettap.partitioner_wrappers.wrapper import unwrapped

_FEWEST_NODES = 100
"""A smaller graph is lowered about as quickly as it is sent and fetched."""
_WORKER_BYTES, _COPIES_OF_THE_WEIGHTS = 2 * GIB, 8
_CONTAINER = Path("/sys/fs/cgroup")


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

    def __init__(self, reuse: Reuse, lowering: Lowering) -> None:
        """Before the partitioners are used, since they keep parts of the graph."""
        super().__init__()
        self._reuse, self._folder = reuse, self.enter_context(scratch())
        self._waiter, self._turn = self.enter_context(Waiters(1)), threading.Lock()
        self._imports = Imports.of_this_process([type(unwrapped(p)) for p in lowering.partitioners])
        self._waiter.submit(isolated, os.getpid, self._imports, self._folder, None, LOWERING)
        self._done: Future[None] | None = None
        self._send("shared", reuse.identity.shared, ())
        self._send("lowering", lowering, reuse.identity.shared)

    def start(self, programs: Programs, *, are_edges: bool) -> None:
        self._send("programs", programs, self._reuse.identity.shared)
        self._done = self._waiter.submit(self._make, are_edges)

    def result(self) -> Path | None:
        """A worker that has yet to begin is not waited for."""
        if self._done is None or self._turn.acquire(blocking=False):
            return None
        has_ended = threading.Event()
        self._done.add_done_callback(lambda _: has_ended.set())
        comes_true(has_ended.wait, None)
        return self._folder / "made"

    def _send(self, name: str, value: object, shared: Sequence[object]) -> None:
        with contextlib.suppress(Exception), (self._folder / name).open("wb") as file:
            packing.dump(value, file, shared)

    def _make(self, are_edges: bool) -> None:
        if self._turn.acquire(blocking=False):
            work = partial(_build, self._folder, self._reuse.modules, are_edges)
            isolated(work, self._imports, self._folder, None, LOWERING)


def _build(folder: Path, modules: Sequence[str], are_edges: bool) -> None:
    def received(name: str, shared: Sequence[object]) -> Any:
        with (folder / name).open("rb") as file:
            return packing.load(file, shared)

    shared = received("shared", ())
    lowering, programs = received("lowering", shared), received("programs", shared)
    lowering.backend.set_up()
    with torch.no_grad():
        program = lowering.from_edge(programs) if are_edges else lowering.program(programs)
    Made(program).write(folder / "made", Libraries(modules), shared)
