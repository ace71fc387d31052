"""Time and peak memory of one piece of work, in a process of its own. It needs Linux."""

import gc
import mmap
import multiprocessing
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from torch import nn

import ettap
from benchmarks.quiet import be_quiet

_SAMPLING = 0.02


@dataclass(frozen=True)
class Reading:
    result: Any
    seconds: float
    peak: float
    """Resident MiB of the process and of the runtime's, together."""
    idle: float
    """The same before the work: Python, the libraries and the model."""


def lowered(exported: Any, partitioner: Any = None, **options: Any) -> Any:
    partitioners = [partitioner or XnnpackPartitioner()]
    return to_edge_transform_and_lower(
        exported, partitioner=partitioners, **options
    ).to_executorch()


def warm_up() -> None:
    """Call it first. Imports and caches are then paid for by no one, and forking is safe."""
    be_quiet()
    torch.set_num_threads(1)
    ettap.diagnose(nn.Sequential(nn.Linear(4, 4), nn.Tanh()).eval(), (torch.ones(1, 4),))


def measured(work: Callable[[], Any]) -> Reading:
    """The child starts the runtime's process before the clock does."""
    ours, theirs = multiprocessing.Pipe(duplex=False)

    def child() -> None:
        inputs = (torch.ones(1, 4),)
        ettap.run(lowered(torch.export.export(nn.Linear(4, 4), inputs)), inputs)
        gc.collect()
        theirs.send(None)
        start = time.perf_counter()
        result = work()
        theirs.send((result, time.perf_counter() - start))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    theirs.close()
    ours.recv()
    idle = peak = _resident(process.pid)
    while not ours.poll(_SAMPLING):
        peak = max(peak, _resident(process.pid))
    result, seconds = ours.recv()
    process.join()
    return Reading(result, seconds, peak, idle)


def _resident(pid: int) -> float:
    """The runtime's process is a fork of an idle one, so only the largest descendant counts."""

    def family(pid: int) -> list[int]:
        try:
            pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
            children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        except OSError:
            return [0]
        return [pages, *(size for child in children for size in family(int(child)))]

    own, *others = family(pid)
    return (own + max(others, default=0)) * mmap.PAGESIZE / 2**20
