"""On one backend: are ResNet-18 and a small transformer healthy and bitwise, and faults named?

Both models are pretrained: ResNet-18 at 64 pixels, and the first two layers of MiniLM. Faults are
planted at seeded random layers, and the kinds take turns. One that leaves every row exactly
as it was, as in a dead channel, has no effect. A run resumes from RESULTS.
"""

import argparse
import functools
import random
from collections import Counter
from pathlib import Path
from typing import Any

import torch

import ettap
from benchmarks import faults, results
from benchmarks.detection import OUTCOMES, outcome
from benchmarks.models import SMALL
from benchmarks.quiet import be_quiet
from benchmarks.results import Entry
from ettap.backends import backend_named
from ettap.lowering.lowering import Lowering
from ettap.model.exported import exported_model
from ettap.model.quantize import quantized, scheme_of

KINDS = ("weight", "channel", "bias")
_COLUMNS = (*OUTCOMES, "no effect")


class Setting:
    """One model, exported and quantized once."""

    def __init__(self, name: str, backend: str, recipe: str | None) -> None:
        self.name, self.backend, self.recipe = name, backend, recipe

    def __str__(self) -> str:
        return f"{self.backend}:{self.recipe or 'float'}:{self.name}"

    @functools.cached_property
    def float_model(self) -> Any:
        return SMALL[self.name]()

    @functools.cached_property
    def exported(self) -> Any:
        with torch.no_grad():
            subject = exported_model(*self.float_model)
            if self.recipe:
                scheme = scheme_of(subject, self.recipe, backend_named(self.backend))
                subject = quantized(subject, scheme)
        return subject.exported

    @functools.cached_property
    def places(self) -> dict[str, list[str]]:
        backend = backend_named(self.backend)
        lowering = Lowering(backend, [backend.partitioner(bool(self.recipe))])
        found = faults.places(lambda: lowering.program({"forward": self.exported}), self.backend)
        return {kind: found[kind] for kind in KINDS if kind in found}

    def diagnosed(self, **options: Any) -> Entry:
        report = ettap.diagnose(self.exported, self.float_model[1], backend=self.backend, **options)
        return {
            "verdict": report.verdict,
            "fidelity": report.fidelity,
            "blamed": [sorted({culprit.module, *culprit.modules}) for culprit in report.culprits],
            "doubts": report.doubts,
            "rows": [row.local_sqnr for row in report.rows],
        }

    def with_a_fault(self, turn: int, size: float) -> Entry:
        rng, kind = random.Random(f"{self} {turn}"), list(self.places)[turn % len(self.places)]
        module = rng.choice(self.places[kind])
        unit = faults.unit_of(kind, module, *self.float_model)
        with faults.planted(faults.Fault(module, kind, size, unit=unit), backend=self.backend):
            found = self.diagnosed(check_fidelity=False, repeat=1)
        return {"kind": kind, "module": module, **found}


def summarize(entries: dict[results.Key, Entry]) -> None:
    rows: list[list[object]] = [["Setting", "healthy model", "fidelity", *_COLUMNS]]
    for setting in dict.fromkeys(name for name, _ in entries):
        own = {trial: entry for (name, trial), entry in entries.items() if name == setting}
        healthy = own.pop("healthy", {})
        idle = [t for t, entry in own.items() if entry.get("rows", 0) == healthy.get("rows")]
        own = {trial: entry for trial, entry in own.items() if trial not in idle}
        counts = Counter(map(outcome, own.values())) + Counter({"no effect": len(idle)})
        verdict = healthy.get("verdict", "died")
        rows.append([setting, verdict, healthy.get("fidelity"), *(counts[o] for o in _COLUMNS)])
        for trial, entry in own.items():
            if outcome(entry) != "named":
                print(setting, trial, {key: entry[key] for key in entry.keys() - {"rows"}})
    results.print_table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, metavar="RESULTS")
    parser.add_argument("--backend", required=True)
    parser.add_argument("--quantize")
    parser.add_argument("--model", choices=SMALL, action="append")
    parser.add_argument("--faults", type=int, default=10, help="for each model")
    parser.add_argument("--size", type=float, help="0.01 by default, and 0.1 if quantized")
    parser.add_argument("--timeout", type=float, default=900, help="seconds for one trial")
    options = parser.parse_args()
    be_quiet()
    torch.set_num_threads(1)
    backend_named(options.backend).set_up()
    size, jobs = options.size or (0.1 if options.quantize else 0.01), {}
    for name in options.model or ("resnet18", "minilm"):
        setting = Setting(name, options.backend, options.quantize)
        jobs[str(setting), "healthy"] = setting.diagnosed
        for turn in range(options.faults):
            jobs[str(setting), str(turn)] = functools.partial(setting.with_a_fault, turn, size)
    results.fill(options.results, jobs, options.timeout)
    summarize(results.read(options.results))


if __name__ == "__main__":
    main()
