"""What tapping and diagnosing cost, as multiples of a plain export, lowering and run.

Each round does every variant once, in a process of its own whose workers are up. With --cold, each
is a command that starts from nothing.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

import ettap
from benchmarks.meter import Reading, lowered, measured, warm_up
from benchmarks.models import MODELS
from ettap._cache import LIMIT

_PLAIN = """
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
exported = torch.export.load("m.pt2")
program = to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()]).to_executorch()
loaded = Runtime.get().load_program(program.buffer)
loaded.load_method("forward").execute(exported.example_inputs[0])
"""


def plain(model: Any, inputs: Any) -> None:
    ettap.run(lowered(torch.export.export(model, inputs)), inputs)


def tapped(model: Any, inputs: Any) -> None:
    partitioner = ettap.TappingPartitioner(XnnpackPartitioner())
    program = lowered(torch.export.export(model, inputs), partitioner)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ettap.save_etrecord(program, folder / "m.etrecord", inputs)
        ettap.run(program, inputs, etdump=folder / "m.etdp", debug_buffer=folder / "m.bin")


def diagnosed(model: Any, inputs: Any, *, builds: int, **options: Any) -> None:
    report = ettap.diagnose(model, inputs, **options)
    assert (report.verdict, report.builds) == ("healthy", builds), report


def warm_round(model: Any, inputs: Any, new: Any, folder: Path) -> dict[str, Reading]:
    def reading(cache: str, work: Callable[..., None], given: Any = inputs, **more: Any) -> Reading:
        os.environ["XDG_CACHE_HOME"] = str(folder / cache)
        return measured(partial(work, model, given, **more), lowers_aside=more.get("builds") == 2)

    return {
        "plain": reading("unused", plain),
        "tapped, with record and dump": reading("unused", tapped),
        "diagnose, unchecked": reading("its own", diagnosed, builds=1, check_fidelity=False),
        "diagnose": reading("shared", diagnosed, builds=2),
        "diagnose, on new inputs": reading("shared", diagnosed, new, builds=0),
    }


def cold_round(model: Any, inputs: Any, new: Any, folder: Path) -> dict[str, Reading]:
    def reading(*words: str) -> Reading:
        start = time.perf_counter()
        subprocess.run([sys.executable, *words], cwd=folder, check=True, capture_output=True)
        return Reading(None, time.perf_counter() - start)

    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    torch.export.save(torch.export.export(model, inputs), folder / "m.pt2")
    torch.save(new, folder / "new.pt")
    diagnose = ("-m", "ettap", "diagnose", "m.pt2")
    return {
        "plain": reading("-c", _PLAIN),
        "diagnose": reading(*diagnose),
        "diagnose, on new inputs": reading(*diagnose, "--inputs", "new.pt"),
    }


def _spread(rounds: list[dict[str, Reading]], label: str, what: str) -> str:
    """The median of the rounds' ratios, and their range."""
    if not getattr(rounds[0]["plain"], what):
        return ""
    ratios = [getattr(each[label], what) / getattr(each["plain"], what) for each in rounds]
    return f"  {what} {statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet18", "minilm"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cold", action="store_true")
    options = parser.parse_args()
    warm_up()
    del os.environ[LIMIT]
    for name in options.models:
        model, inputs = MODELS[name]()
        new, rounds = tuple(x.flip(-1) for x in inputs), []
        for _ in range(options.rounds):
            with tempfile.TemporaryDirectory() as folder:
                one = cold_round if options.cold else warm_round
                rounds.append(one(model, inputs, new, Path(folder)))
        for label in rounds[0]:
            seconds = statistics.median(each[label].seconds for each in rounds)
            ratios = (
                _spread(rounds, label, what) for what in ("seconds", "cpu", "largest", "peak")
            )
            print(f"{name:9} {label:29} {seconds:5.1f} s{''.join(ratios)}", flush=True)


if __name__ == "__main__":
    main()
