"""What tapping and diagnosing cost, as multiples of a plain lower and run in the same process.

Every variant starts from the module, exports it, and runs in a child process that is already up.
Times are the least of a few interleaved rounds, after one that warms the caches.
"""

import argparse
import gc
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower

import ettap
from benchmarks.models import MODELS
from benchmarks.quiet import be_quiet


def lowered(model: Any, inputs: Any, partitioner: Any) -> Any:
    exported = torch.export.export(model, inputs)
    return to_edge_transform_and_lower(exported, partitioner=[partitioner]).to_executorch()


def plain(model: Any, inputs: Any) -> None:
    ettap.run(lowered(model, inputs, XnnpackPartitioner()), inputs)


def tapped(model: Any, inputs: Any) -> None:
    program = lowered(model, inputs, ettap.TappingPartitioner(XnnpackPartitioner()))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ettap.save_etrecord(program, folder / "m.etrecord", inputs)
        ettap.run(program, inputs, etdump=folder / "m.etdp", debug_buffer=folder / "m.bin")


VARIANTS: dict[str, Callable[[Any, Any], object]] = {
    "plain": plain,
    "tapped, with record and dump": tapped,
    "diagnose, unchecked": lambda model, inputs: ettap.diagnose(
        model, inputs, check_fidelity=False
    ),
    "diagnose": ettap.diagnose,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet18", "minilm"])
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    be_quiet()
    for name in options.models:
        model, inputs = MODELS[name]()
        plain(model, inputs)
        best = dict.fromkeys(VARIANTS, float("inf"))
        for _ in range(options.rounds):
            for label, variant in VARIANTS.items():
                gc.collect()
                start = time.perf_counter()
                variant(model, inputs)
                best[label] = min(best[label], time.perf_counter() - start)
        for label, seconds in best.items():
            print(
                f"{name:12} {label:30} {seconds:6.1f} s {seconds / best['plain']:5.2f}x", flush=True
            )


if __name__ == "__main__":
    main()
