"""What tapping and diagnosing cost, as multiples of a plain export, lowering and run.

Each round does every variant once, in a process of its own whose workers are up.
benchmarks/commands.py has whole commands.
"""

import argparse
import os
import statistics
import tempfile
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


def warm_round(model: Any, inputs: Any, folder: Path) -> dict[str, Reading]:
    def reading(cache: str, work: Callable[..., None], **more: Any) -> Reading:
        os.environ["XDG_CACHE_HOME"] = str(folder / cache)
        return measured(partial(work, model, inputs, **more), lowers_aside=more.get("builds") == 2)

    return {
        "plain": reading("unused", plain),
        "tapped, with record and dump": reading("unused", tapped),
        "diagnose, unchecked": reading("its own", diagnosed, builds=1, check_fidelity=False),
        "diagnose": reading("shared", diagnosed, builds=2),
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
    options = parser.parse_args()
    warm_up()
    del os.environ[LIMIT]
    for name in options.models:
        model, inputs = MODELS[name]()
        rounds = []
        for _ in range(options.rounds):
            with tempfile.TemporaryDirectory() as folder:
                rounds.append(warm_round(model, inputs, Path(folder)))
        for label in rounds[0]:
            seconds = statistics.median(each[label].seconds for each in rounds)
            ratios = (
                _spread(rounds, label, what) for what in ("seconds", "cpu", "largest", "peak")
            )
            print(f"{name:9} {label:29} {seconds:5.1f} s{''.join(ratios)}", flush=True)


if __name__ == "__main__":
    main()
