"""What tapping and diagnosing cost, as multiples of a plain lower and run.

Every variant starts from the module, exports it, and runs in a child process that is already up.
Figures are the least of a few interleaved rounds.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

import ettap
from benchmarks.meter import lowered, measured, warm_up
from benchmarks.models import MODELS


def plain(model: Any, inputs: Any) -> None:
    ettap.run(lowered(torch.export.export(model, inputs)), inputs)


def tapped(model: Any, inputs: Any) -> None:
    partitioner = ettap.TappingPartitioner(XnnpackPartitioner())
    program = lowered(torch.export.export(model, inputs), partitioner)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ettap.save_etrecord(program, folder / "m.etrecord", inputs)
        ettap.run(program, inputs, etdump=folder / "m.etdp", debug_buffer=folder / "m.bin")


def diagnosed(model: Any, inputs: Any, *, checked: bool) -> None:
    assert ettap.diagnose(model, inputs, check_fidelity=checked).verdict == "healthy"


VARIANTS: dict[str, Callable[[Any, Any], None]] = {
    "plain": plain,
    "tapped, with record and dump": tapped,
    "diagnose, unchecked": partial(diagnosed, checked=False),
    "diagnose": partial(diagnosed, checked=True),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet18", "minilm", "resnet50"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    warm_up()
    for name in options.models:
        case = MODELS[name]()
        rounds = [
            {label: measured(partial(variant, *case)) for label, variant in VARIANTS.items()}
            for _ in range(options.rounds)
        ]
        seconds = {label: min(r[label].seconds for r in rounds) for label in VARIANTS}
        peak = {label: min(r[label].peak for r in rounds) for label in VARIANTS}
        idle = rounds[0]["plain"].idle
        for label in VARIANTS:
            print(
                f"{name:9} {label:29} {seconds[label]:5.1f} s"
                f" {seconds[label] / seconds['plain']:.2f}x"
                f"  {peak[label]:5.0f} MiB {peak[label] / peak['plain']:.2f}x"
                f"  above idle {(peak[label] - idle) / (peak['plain'] - idle):.2f}x",
                flush=True,
            )


if __name__ == "__main__":
    main()
