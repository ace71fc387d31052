"""Is the right layer named, and only that? `python -m benchmarks.accuracy --help`

Healthy models must be called healthy. Then faults are planted inside the delegate, at seeded
random layers. A trial is right if its only culprit is the planted one, within `--builds` builds.
A fault that changes no observed value, as in a channel that a ReLU always shuts off, is no trial.
The precision `int7` is int8 with weights of seven bits, for OpenVINO on a processor without VNNI.
"""

import argparse
import functools
import gc
import itertools
import math
import random
from collections.abc import Iterator
from typing import Any

import torch
from executorch.exir.lowered_backend_module import get_lowered_submodules
from torch.export import ExportedProgram

import ettap
from benchmarks import faults
from benchmarks.models import HELD_OUT, MODELS
from benchmarks.quiet import be_quiet
from benchmarks.seven_bits import with_seven_bit_weights
from ettap.backends import backend_named
from ettap.model.exported import exported_model
from ettap.model.quantize import quantized, scheme_of

PLANTED = list(
    itertools.product(("resnet18", "mobilenetv2", "minilm", "vit"), ("fp32", "fp16", "int8"))
)
HEALTHY = [
    *PLANTED,
    *itertools.product(("resnet50", "distilbert", "dinov2"), ("fp32",)),
    *itertools.product(("vit",), ("bf16", "dynamic_int8", "8da4w")),
    *itertools.product(("dinov2",), ("fp16", "int8")),
    *itertools.product(("minilm",), ("dynamic_int8", "8da4w")),
]
KINDS = ("weight", "channel", "bias", "operator", "constant")
# Relative for a weight or one channel of it; absolute for a bias or an activation's bound.
SIZES = {"fp32": 0.01, "fp16": 0.05, "int8": 0.1, "int7": 0.1}
_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


@functools.cache
def exported(name: str, precision: str, backend: str) -> tuple[ExportedProgram, tuple[Any, ...]]:
    model, inputs = (MODELS | HELD_OUT)[name]()
    dtype = _DTYPES.get(precision, torch.float32)
    inputs = tuple(x.to(dtype) if x.is_floating_point() else x for x in inputs)
    with torch.no_grad():
        subject = exported_model(model.to(dtype), inputs)
        if precision not in _DTYPES:
            known = backend_named(backend)
            eight = precision.replace("int7", "int8")
            recipe = precision if eight == precision else with_seven_bit_weights(known, eight)
            subject = quantized(subject, scheme_of(subject, recipe, known))
    return subject.exported, inputs


@functools.cache
def places(name: str, precision: str, backend: str) -> dict[str, list[str]]:
    """For each kind of fault, the modules in which the delegates have a place for it."""
    known, program = backend_named(backend), exported(name, precision, backend)[0]
    partitioner = known.partitioner(precision.startswith("int"))
    edge = known.lower({"forward": program}, [partitioner], None, None)
    lowered = get_lowered_submodules(edge.exported_program().graph_module)
    nodes = [node for _, module, _ in lowered for node in module.original_module.graph.nodes]
    found = {
        kind: sorted({m for n in nodes if faults.applies(kind, n) and (m := faults.module_of(n))})
        for kind in KINDS
    }
    return {kind: modules for kind, modules in found.items() if modules}


def diagnose(name: str, precision: str, backend: str) -> ettap.Report:
    return ettap.diagnose(*exported(name, precision, backend), backend=backend)


def healthy(pairs: list[tuple[str, str]], backend: str) -> Iterator[bool]:
    for name, precision in pairs:
        report = diagnose(name, precision, backend)
        inexact = [row for row in report.rows if math.isfinite(row.local_sqnr)]
        nearest = min(inexact, key=lambda row: row.local_sqnr - row.noise_floor)
        print(
            f"{name:12} {precision:13} {report.verdict:8} {report.fidelity:8} "
            f"{report.builds} builds,"
            f"{len(report.rows):4} rows; outputs {report.outputs.sqnr:5.1f} dB; nearest its floor: "
            f"{nearest.local_sqnr:5.1f} over {nearest.noise_floor:5.1f} dB",
            *nearest.ops,
            *(culprit.module for culprit in report.culprits),
            flush=True,
        )
        yield report.verdict == "healthy"


def planted(settings: list[Any], seeds: range, backend: str, most_builds: int) -> Iterator[bool]:
    for seed in sorted(seeds, key=lambda seed: seed % len(settings)):
        name, precision = settings[seed % len(settings)]
        choices, rng = places(name, precision, backend), random.Random(seed)
        kind = rng.choice(sorted(choices))
        is_half = precision == "fp32" and backend_named(backend).arithmetic([]).dtype == "float16"
        size = SIZES["fp16" if is_half else precision.removesuffix("_transformer")]
        fault = faults.Fault(rng.choice(choices[kind]), kind, size)
        with faults.planted(fault, backend=backend):
            report = diagnose(name, precision, backend)
        # An activation is named by the fused group that it ends.
        named = [
            fault.module in culprit.modules
            if kind == "constant"
            else culprit.module == fault.module
            for culprit in report.culprits
        ]
        right = named == [True] and report.builds <= most_builds
        if not report.culprits and report.rows == diagnose(name, precision, backend).rows:
            print(f"{seed:3} {name:12} {precision} {kind:8} {fault.module:52} changes no value")
            continue
        print(
            f"{seed:3} {name:12} {precision} {kind:8} {fault.module:52} "
            + ("right," if right else f"WRONG: {report.verdict},"),
            f"{report.builds} builds,",
            *(f"{'' if right else c.module} {c.local_sqnr:.1f} dB" for c in report.culprits),
            flush=True,
        )
        yield right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="xnnpack")
    pair = {"nargs": "*", "type": lambda text: tuple(text.split(":")), "metavar": "MODEL:PRECISION"}
    parser.add_argument("--healthy", default=HEALTHY, **pair)
    parser.add_argument("--planted", default=PLANTED, **pair)
    parser.add_argument("--seeds", nargs=2, type=int, default=(0, 100), metavar=("FIRST", "STOP"))
    parser.add_argument("--builds", type=int, default=2, help="the most that a trial may take")
    options = parser.parse_args()
    be_quiet()
    gc.set_threshold(50_000)  # Lowering makes many objects; nothing here is timed.
    backend_named(options.backend).set_up()
    clean = list(healthy(options.healthy, options.backend))
    found = list(planted(options.planted, range(*options.seeds), options.backend, options.builds))
    print(f"Called healthy: {sum(clean)} of {len(clean)} healthy models.")
    print(f"Named, and nothing else: {sum(found)} of {len(found)} planted faults.")


if __name__ == "__main__":
    main()
