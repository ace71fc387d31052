"""Time and peak memory of one piece of work, in a process of its own. It needs Linux."""

import gc
import mmap
import multiprocessing
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from torch import nn

import ettap
from benchmarks.quiet import be_quiet
from ettap._cache import LIMIT
from ettap._files import scratch
from ettap.workers.imports import WorkerImports
from ettap.workers.pool import LOWERING, isolated

_SAMPLING = 0.05


@dataclass(frozen=True)
class Reading:
    result: Any
    seconds: float
    cpu: float = 0
    """Seconds, of the process and all its workers."""
    largest: float = 0
    """The peak resident MiB of the largest of those."""
    peak: float = 0
    """The same of the process and its largest worker, together."""
    idle: float = 0
    """That before the work: Python, the libraries and the model."""


def lowered(exported: Any, partitioner: Any = None, **options: Any) -> Any:
    partitioners = [partitioner or XnnpackPartitioner()]
    return to_edge_transform_and_lower(
        exported, partitioner=partitioners, **options
    ).to_executorch()


def warm_up() -> None:
    """Call it first. Imports and caches are then paid for by no one, and forking is safe.

    No build is kept from one reading for the next.
    """
    be_quiet()
    os.environ[LIMIT] = "0"
    torch.set_num_threads(1)
    ettap.diagnose(nn.Sequential(nn.Linear(4, 4), nn.Tanh()).eval(), (torch.ones(1, 4),))


def measured(work: Callable[[], Any], *, lowers_aside: bool = False) -> Reading:
    """The runtime's worker is up before the clock starts; if asked, one that lowers is too."""
    ours, theirs = multiprocessing.Pipe(duplex=False)

    def child() -> None:
        inputs = (torch.ones(1, 4),)
        ettap.run(lowered(torch.export.export(nn.Linear(4, 4), inputs)), inputs)
        if lowers_aside:
            with scratch() as folder:
                imports = WorkerImports.of_this_process([XnnpackPartitioner])
                isolated(os.getpid, imports, folder, None, LOWERING)
        gc.collect()
        theirs.send(None)
        cpu, start = _cpu(), time.perf_counter()
        result = work()
        theirs.send((result, time.perf_counter() - start, _cpu() - cpu))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    theirs.close()
    ours.recv()
    samples = [_resident(process.pid)]
    while not ours.poll(_SAMPLING):
        samples.append(_resident(process.pid))
    result, seconds, cpu = ours.recv()
    process.join()
    largest, peak = max(map(max, samples)), max(map(sum, samples))
    return Reading(result, seconds, cpu, largest, peak, sum(samples[0]))


def _cpu() -> float:
    """A worker's times include those of its forks that have ended."""
    own = psutil.Process()
    return sum(sum(each.cpu_times()[:4]) for each in (own, *own.children(recursive=True)))


def _resident(pid: int) -> tuple[float, float]:
    """Of the process and its largest descendant. A job's process is a fork of an idle one."""

    def family(pid: int) -> list[float]:
        try:
            pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
            tasks = Path(f"/proc/{pid}/task").glob("*/children")
            children = [child for task in tasks for child in task.read_text().split()]
        except OSError:
            return [0]
        own = pages * mmap.PAGESIZE / 2**20
        return [own, *(size for child in children for size in family(int(child)))]

    own, *others = family(pid)
    return own, max(others, default=0)
