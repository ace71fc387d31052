"""Tapped builds that another process makes while this one makes the untapped program."""

import contextlib
import functools
import gc
import os
import threading
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

from ettap._cpython import on_a_roomy_stack
from ettap._files import scratch
from ettap._janitor import is_alive, kill
from ettap._limits import GIB
from ettap._processes import Waiters, comes_true, cores, end_at_once, result_of
from ettap.errors import EttapError
from ettap.lowering.lowering import Lowering
from ettap.lowering.recorded import RecordedLowering
from ettap.lowering.tapped import TappedProgram, TapRequest, tap_notices
from ettap.partitioner_wrappers.wrapper import unwrapped
from ettap.workers import serializer
from ettap.workers.pool import LOWERING, isolated
from ettap.workers.shared_value import NotSentError, SharedValue, opened

FEWEST_NODES = 100
"""A smaller graph is lowered about as quickly as it is sent and fetched."""
_PROCESS_BYTES, _COPIES_OF_THE_WEIGHTS = 2 * GIB, 8
_LATER_STEPS, _RESULT = "later steps", "builds"
_POLL = 0.01
_SLOWEST, _SPARE_SECONDS = 4, 60
"""A fork has hung if it takes so many times as long as the command's own lowering, and more."""
_CONTAINER = Path("/sys/fs/cgroup")


def is_worth_it(recorded: RecordedLowering) -> bool:
    """Whether a second build is long enough, calls no SDK, and has a core and memory."""
    nodes = sum(len(edge.graph.nodes) for edge in recorded.edges.values())
    needed = _PROCESS_BYTES + _COPIES_OF_THE_WEIGHTS * sum(x.nbytes for x in recorded.weights)
    is_in_python = all(Lowering.of(recorded, n, e).modules for n, e in recorded.edges.items())
    return nodes >= FEWEST_NODES and is_in_python and cores() > 1 and free_memory() >= needed


def free_memory() -> int:
    """Available bytes, within the cgroup's limit, which psutil does not know."""
    free: int = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):
        limit = int((_CONTAINER / "memory.max").read_text())
        free = min(free, limit - int((_CONTAINER / "memory.stat").read_text().split()[1]))
    return free


class BackgroundBuild(contextlib.ExitStack):
    """The tapped builds of a lowering that is under way. Leaving the block abandons them.

    It starts from the steps that are known at the first partitioner, and is told the later ones.
    If anything goes wrong, there is only no result.
    """

    def __init__(self, begun: RecordedLowering, request: TapRequest, *, in_a_fork: bool) -> None:
        """A fork has all the state of this process. A worker has only what can be pickled."""
        super().__init__()
        self._begun, self._folder = begun, self.enter_context(scratch())
        self._is_told, self._start = False, time.monotonic()
        bare = replace(begun, exports={}, passes=())
        self._wait = (self._forked if in_a_fork else self._sent)(bare, request)

    def tell(self, later: RecordedLowering) -> None:
        """`later` has the steps that follow, if any, and the configuration for `to_executorch`."""
        with contextlib.suppress(Exception):
            serializer.dump((later.steps, later.backend_config), part := self._folder / "part")
            part.replace(self._folder / _LATER_STEPS)
            self._is_told = True

    @functools.cached_property
    def results(self) -> Mapping[str, TappedProgram]:
        """By method. Reading it waits for them."""
        with contextlib.suppress(Exception):
            if self._is_told and self._wait():
                return dict(serializer.load(self._folder / _RESULT, self._begun.weights))
        return {}

    def _sent(self, begun: RecordedLowering, request: TapRequest) -> Callable[[], bool]:
        kinds = [type(unwrapped(p)) for step in begun.steps for p in step.partitioners.values()]
        try:
            value, turn = SharedValue.of((begun, request), kinds), threading.Lock()
        except (NotSentError, EttapError):
            return bool

        def build() -> None:
            isolated(os.getpid, value.imports, self._folder, None, LOWERING)
            if turn.acquire(blocking=False):
                work = partial(_build_in_a_worker, value.path, self._folder)
                isolated(work, value.imports, self._folder, None, LOWERING)

        done = self.enter_context(Waiters(1)).submit(build)
        # A worker that has yet to begin is not waited for.
        return lambda: not turn.acquire(blocking=False) and result_of(done) is None

    def _forked(self, begun: RecordedLowering, request: TapRequest) -> Callable[[], bool]:
        """Twice, so that the script never finds a child that it did not start."""
        with warnings.catch_warnings(action="ignore"):
            child = os.fork()
        if child == 0:
            try:
                if builder := os.fork():
                    (self._folder / "pid").write_text(str(builder))
                else:
                    gc.freeze()  # Or collecting would copy most of the parent's memory.
                    torch.set_num_threads(1)
                    _let_go_of_descriptors()
                    on_a_roomy_stack(partial(_build, begun, request, self._folder))
            finally:
                end_at_once(0)
        os.waitpid(child, 0)
        process = psutil.Process(int((self._folder / "pid").read_text()))
        self.callback(kill, process)

        def has_ended(seconds: float) -> bool:
            time.sleep(min(seconds, _POLL))
            return (self._folder / _RESULT).exists() or not is_alive(process)

        return lambda: comes_true(
            has_ended, _SLOWEST * (time.monotonic() - self._start) + _SPARE_SECONDS
        )


def _let_go_of_descriptors() -> None:
    """The user's pass must not write to its files twice, and a pipe must close with the script."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        os.dup2(nowhere, descriptor)


def _build_in_a_worker(value: Path, folder: Path) -> None:
    with opened(value) as (begun, request):
        _build(begun, request, folder)


def _build(begun: RecordedLowering, request: TapRequest, folder: Path) -> None:
    edges, notices = dict[str, Any](), {name: list[str]() for name in begun.edges}
    for name, graph in begun.edges.items():
        (lowering := Lowering.of(begun, name, graph)).backend.set_up()
        with tap_notices(notices[name]):
            edges[name] = request.on(lowering).edge({name: graph})
    while not (folder / _LATER_STEPS).exists():
        folder.stat()  # It is removed when the other process ends, however that does.
        time.sleep(_POLL)
    steps, config = serializer.load(folder / _LATER_STEPS)
    later, builds = replace(begun, steps=steps, backend_config=config), {}
    for name, graph in begun.edges.items():
        lowering = request.on(Lowering.of(later, name, graph))
        with tap_notices(notices[name]):
            program = lowering.emitted(lowering.continued(edges.pop(name)))
        builds[name] = TappedProgram.of(program, name, request, notices[name]).stored()
    serializer.dump(builds, part := folder / "unfinished", begun.weights)
    part.replace(folder / _RESULT)
