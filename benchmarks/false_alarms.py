"""On programs that others designed, does ettap say `faulty` only where a plain lowering does?

Each architecture is lowered to XNNPACK, QNN and Core ML, in precisions that take turns. The truth
is a stock lowering, without taps or ettap's judge, against the graph that was lowered as PyTorch
runs it: the quantized one, or the float one where Core ML compresses the weights. It is right if
its SQNR reaches the setting's bar, which was chosen before any run. A quantized one is also right
if it is about as near the float model as its graph is: where a step is large, as beside a mask, one
rounding that falls otherwise costs more than any bar allows. Core ML runs only in ettap's own
simulator, so its truth shares the simulator's mistakes; QNN runs in its SDK's emulator.

Where a plain lowering bears out a `faulty`, more plain lowerings try each culprit: see `_standing`.

A hash of the architecture's name decides its half. Write no rule with the held-out half in view.
The truth and ettap's answers are stored apart, and a run resumes from RESULTS.
"""

import argparse
import hashlib
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from executorch.exir import ExecutorchProgramManager, to_edge_transform_and_lower
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

import ettap
from benchmarks import architectures, results
from benchmarks.models import Model
from benchmarks.operators import sqnr
from benchmarks.quiet import be_quiet
from benchmarks.results import Entry, Key
from ettap.backends import backend_named
from ettap.errors import StageError
from ettap.lowering.lowering import Lowering, lowering_stage
from ettap.model.exported import exported_model
from ettap.model.quantize import quantized, scheme_of
from ettap.passes.selectors import Selector
from ettap.targets.session import Session
from ettap.targets.target import Target

HALVES = ("tuning", "held-out")
_RUN_TIMEOUT = 120.0
_USELESS = 10.0
"""In dB against the float model."""
_CLEARLY_BETTER = 3.0
"""In dB: half the error's power."""


@dataclass(frozen=True)
class Setting:
    backend: str
    precision: str
    bar: float
    """The least SQNR of a right program, in dB."""
    quantize: str | None = None
    dtype: torch.dtype = torch.float32
    compression: Mapping[str, Any] | None = None
    """Core ML's `op_linear_quantizer_config`."""

    def partitioner(self) -> Any:
        (backend := backend_named(self.backend)).set_up()
        if self.backend != "coreml":
            return backend.partitioner(bool(self.quantize))
        import coremltools
        from executorch.backends.apple.coreml.compiler import CoreMLBackend
        from executorch.backends.apple.coreml.partition import CoreMLPartitioner

        specs = CoreMLBackend.generate_compile_specs(
            minimum_deployment_target=coremltools.target["iOS18" if self.compression else "iOS17"],
            compute_precision=coremltools.precision[
                "FLOAT32" if self.precision == "fp32" else "FLOAT16"
            ],
            op_linear_quantizer_config=self.compression,
        )
        return CoreMLPartitioner(compile_specs=specs)


# By default Core ML would leave most weights of so narrow a model as they are.
_LINEAR = {"mode": "linear_symmetric", "granularity": "per_channel", "weight_threshold": 512}
SETTINGS = (
    (
        Setting("xnnpack", "fp32", 70),
        Setting("xnnpack", "fp16", 30, dtype=torch.float16),
        Setting("xnnpack", "int8", 18, "int8"),
        Setting("xnnpack", "dynamic_int8", 22, "dynamic_int8"),
        Setting("xnnpack", "8da4w", 22, "8da4w"),
    ),
    (
        Setting("qnn", "8a8w", 18, "8a8w"),
        Setting("qnn", "16a8w", 30, "16a8w"),
        Setting("qnn", "fp16", 30),
        Setting("qnn", "16a4w", 30, "16a4w"),
    ),
    (
        Setting("coreml", "int8_weights", 20, compression=_LINEAR | {"dtype": "int8"}),
        Setting("coreml", "int8", 18, "int8"),
        Setting("coreml", "fp16", 30),
        Setting("coreml", "int4_weights", 10, compression=_LINEAR | {"dtype": "int4"}),
        Setting("coreml", "fp32", 70),
    ),
)
"""By backend. Where activations have 8 bits, one rounding that falls otherwise spreads."""


def half_of(architecture: str) -> str:
    return HALVES[hashlib.sha256(architecture.encode()).digest()[0] % 2]


@dataclass(frozen=True)
class Program:
    architecture: str
    setting: Setting

    @property
    def id(self) -> str:
        return f"{self.architecture}:{self.setting.backend}:{self.setting.precision}"

    def model(self) -> Model:
        model, inputs = architectures.build(self.architecture)
        dtype = self.setting.dtype
        return model.to(dtype), tuple(x.to(dtype) if x.is_floating_point() else x for x in inputs)


def _in_turn(architecture: str, settings: Sequence[Setting], turn: int) -> Setting:
    """coremltools' quantizer fails on a graph with integers, so tokens get the next setting."""
    setting = settings[turn % len(settings)]
    cannot = setting.backend == "coreml" and setting.quantize
    is_skipped = cannot and architecture in architectures.ON_TOKENS
    return _in_turn(architecture, settings, turn + 1) if is_skipped else setting


def programs_of(half: str) -> list[Program]:
    names = [name for name in architectures.ARCHITECTURES if half_of(name) == half]
    return [
        Program(name, _in_turn(name, settings, turn))
        for turn, name in enumerate(names)
        for settings in SETTINGS
    ]


class PlainLowering:
    """One program, exported and quantized once."""

    def __init__(self, program: Program) -> None:
        self.setting, self.backend = program.setting, backend_named(program.setting.backend)
        self.model, self.inputs = program.model()
        self.backend.set_up()

    @cached_property
    def exported(self) -> ExportedProgram:
        subject = exported_model(self.model, self.inputs)
        if recipe := self.setting.quantize:
            subject = quantized(subject, scheme_of(subject, recipe, self.backend))
        return subject.exported

    @cached_property
    def expected(self) -> torch.Tensor:
        return tree_leaves(self.exported.module()(*(x.clone() for x in self.inputs)))[0]

    @cached_property
    def in_float(self) -> torch.Tensor:
        return self.model(*(x.clone() for x in self.inputs))

    def _stock_program(self) -> ExecutorchProgramManager:
        partitioner = self.setting.partitioner()
        if self.setting.backend != "qnn":
            edge = to_edge_transform_and_lower(self.exported, partitioner=[partitioner])
            return edge.to_executorch()
        from executorch.backends.qualcomm.utils.utils import to_edge_transform_and_lower_to_qnn

        specs, module = partitioner.delegation_spec.compile_specs, self.exported.module()
        return to_edge_transform_and_lower_to_qnn(module, self.inputs, specs).to_executorch()

    def _program_without(self, kept_off: Selector) -> ExecutorchProgramManager:
        """By ettap's copy of the stock steps, since QNN's own function takes no partitioner."""
        partitioner = ettap.ExcludingPartitioner(self.setting.partitioner(), kept_off)
        return Lowering(self.backend, [partitioner]).program({"forward": self.exported})

    def outcome(self, kept_off: Selector | None = None) -> Entry:
        """An error of ettap's, such as an operator that its simulator lacks, leaves no truth."""
        expected = self.expected
        try:
            with lowering_stage():
                program = self._program_without(kept_off) if kept_off else self._stock_program()
            with Session(program, "forward", Target.of(None, _RUN_TIMEOUT, None)) as session:
                actual = session.call([list(self.inputs)])[0][-1]
        except StageError as error:
            return {"truth": "crash", "stage": error.stage, "said": results.describe(error)}
        except ettap.EttapError as error:
            return {"truth": "unknown", "said": results.describe(error)}
        found = sqnr(expected, actual)
        return {
            "truth": "right" if found >= self.setting.bar else "wrong",
            "sqnr": found,
            "graph_against_float": sqnr(self.in_float, expected),
            "program_against_float": sqnr(self.in_float, actual),
            "delegates": len(session.plan.delegates),
        }


@torch.no_grad()
def plain(program: Program) -> Entry:
    lowering = PlainLowering(program)
    return {"graph_against_float": sqnr(lowering.in_float, lowering.expected), **lowering.outcome()}


def diagnosed(program: Program) -> Entry:
    setting = program.setting
    options: Any = {"partitioner": setting.partitioner(), "quantize": setting.quantize}
    try:
        report = ettap.diagnose(*program.model(), cache=False, **options)
    except ettap.EttapError as error:
        return {"verdict": "refused", "said": " ".join(str(error).split())[:400]}
    kept = ("module", "kind", "ops", "nodes", "problem", "local_sqnr", "witness", "effect")
    return {
        "verdict": report.verdict,
        "culprits": [{name: getattr(c, name) for name in kept} for c in report.culprits],
        "doubts": report.doubts,
        "problems": report.outputs.problems,
        "sqnr": report.outputs.sqnr,
        "builds": report.builds,
        "report": str(report),
    }


@torch.no_grad()
def tried(program: Program, truth: Entry, culprits: Sequence[Entry]) -> Entry:
    """For each culprit, the plain lowerings that `_standing` reads."""
    lowering = PlainLowering(program)

    def outcome(named: Sequence[Entry], *, alone: bool = False) -> Entry:
        chosen = ettap.taps.nodes(*(node for culprit in named for node in culprit["nodes"]))
        return lowering.outcome(~chosen if alone else chosen)

    without_any, trials = outcome(culprits), []
    for culprit in culprits:
        others = [each for each in culprits if each is not culprit]
        trial = {"without": without_any, "with": outcome(others) if others else truth}
        if not _is_better(trial["without"], trial["with"]):
            trial["alone"] = outcome([culprit], alone=True)
        trials.append(trial)
    return {"trials": trials}


def _is_better(one: Entry, other: Entry) -> bool:
    if "sqnr" not in one or _truth(other) not in ("wrong", "crash"):
        return False
    is_nearer = one["sqnr"] > other.get("sqnr", -math.inf) + _CLEARLY_BETTER
    return _truth(one) == "right" or other["truth"] == "crash" or is_nearer


def _standing(trial: Entry | None) -> str:
    """Whether a culprit is "guilty", "innocent" or "unchecked".

    With the other culprits kept off the delegate, keeping this one off too must make the program
    better; or else the program must be wrong when this one alone is delegated. A new crash proves
    nothing, since the portable kernels may not run what is kept off.
    """
    if trial is None:
        return "unchecked"
    without, with_it = trial["without"], trial["with"]
    if _is_better(without, with_it) or _truth(trial["alone"]) == "wrong":
        return "guilty"
    crashes_alike = without["truth"] == "crash" and without["said"] == with_it.get("said")
    is_told = _truth(trial["alone"]) == "right" and ("sqnr" in without or crashes_alike)
    return "innocent" if is_told else "unchecked"


def _is_as_good_as_its_graph(entry: Entry) -> bool:
    """That says nothing of a graph that is useless itself."""
    graph = entry.get("graph_against_float", math.inf)
    return bool(
        graph > _USELESS and entry.get("program_against_float", 0) > graph - _CLEARLY_BETTER
    )


def _truth(entry: Entry) -> str:
    """A lowering that a signal kills has crashed. A timeout or our own exception tells nothing."""
    if entry.get("truth") == "wrong" and _is_as_good_as_its_graph(entry):
        return "right"
    return entry.get("truth") or ("crash" if entry["died"].startswith("SIG") else "unknown")


def findings(truth: Entry, answer: Entry | None, trials: Entry | None) -> Iterator[tuple[str, str]]:
    """The columns in which one program counts, each with what there is to say about it."""
    real = _truth(truth)
    yield "programs", ""
    yield real, truth.get("said", truth.get("died", "")) if real == "unknown" else ""
    if answer is None:
        yield "not diagnosed", ""
        return
    verdict, culprits = answer.get("verdict", "died"), answer.get("culprits", [])
    named = [
        f"{c['module'] or 'forward'} ({', '.join(c['ops'])}) {c['problem']} [{c['kind']}]"
        for c in culprits
    ]
    if verdict in ("refused", "died"):
        yield verdict, answer.get("said") or answer["died"]
    elif verdict == "inconclusive":
        yield verdict, next(iter(answer["doubts"]), "no doubt is given")
    elif verdict == "healthy" and real in ("wrong", "crash"):
        yield "false healthy", f"ettap's outputs are at {answer['sqnr']} dB"
    elif verdict == "faulty" and real == "right":
        yield "false faulty", "; ".join(named or answer["problems"]) or "no reason is given"
    elif verdict == "faulty" and not culprits:
        yield "no culprit", "; ".join(answer["problems"]) or "no reason is given"
    elif verdict == "faulty":
        made = (trials or {}).get("trials") or [None] * len(culprits)
        for trial, words in zip(made, named, strict=True):
            standing = _standing(trial)
            yield standing, "" if standing == "guilty" else words


_COLUMNS = (
    *("programs", "right", "wrong", "crash", "unknown", "false faulty", "false healthy"),
    *("guilty", "innocent", "unchecked", "no culprit"),
    *("inconclusive", "refused", "died", "not diagnosed"),
)


def summarize(programs: Sequence[Program], entries: Mapping[Key, Entry]) -> None:
    counts = {f"{s.backend} {s.precision}": Counter[str]() for each in SETTINGS for s in each}
    remarks: dict[str, list[str]] = {column: [] for column in _COLUMNS}
    for program in (each for each in programs if (each.id, "plain") in entries):
        truth, answer, trials = (entries.get((program.id, t)) for t in ("plain", "ettap", "trials"))
        plainly = _truth(truth) + (f" at {truth['sqnr']} dB" if "sqnr" in truth else "")
        if program.setting.quantize and "graph_against_float" in truth:
            plainly += f" (quantized: {truth['graph_against_float']} dB against float)"
        for column, words in findings(truth, answer, trials):
            counts[f"{program.setting.backend} {program.setting.precision}"][column] += 1
            remarks[column] += [f"  {program.id}, {plainly}: {words[:300]}"] * bool(words)
    total = counts["all"] = sum(counts.values(), Counter())
    rows = [[name, *(count[column] for column in _COLUMNS)] for name, count in counts.items()]
    results.print_table([["Setting", *_COLUMNS], *rows])
    print(f"{total['right'] + total['wrong']} programs lower and run plainly.")
    print("Guilty, innocent and unchecked count culprits. Core ML is simulated.")
    if asked := total["programs"] - total["not diagnosed"]:
        unsure = total["inconclusive"]
        print(f"Inconclusive: {unsure} of {asked}, {unsure / asked:.1%}.")
    for column, lines in remarks.items():
        if lines:
            print(f"\n{column.capitalize()}:", *lines, sep="\n")


def _trials_needed(programs: Sequence[Program], entries: Mapping[Key, Entry]) -> dict[Key, Any]:
    jobs = {}
    for program in programs:
        truth, answer = (entries.get((program.id, tool)) for tool in ("plain", "ettap"))
        is_faulty = answer and answer.get("verdict") == "faulty" and answer["culprits"]
        if is_faulty and truth and _truth(truth) in ("wrong", "crash"):
            known = truth | {"truth": _truth(truth)}
            jobs[program.id, "trials"] = partial(tried, program, known, answer["culprits"])
    return jobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, metavar="RESULTS")
    parser.add_argument("--half", choices=HALVES, required=True)
    parser.add_argument("--only", choices=("plain", "ettap", "summary"))
    parser.add_argument("--redo", action="store_true", help="forget ettap's answers to these")
    parser.add_argument("--match", default="", metavar="REGEX", help="in name:backend:precision")
    parser.add_argument("--reports", action="store_true", help="print each stored report in full")
    parser.add_argument("--shard", type=results.shard, default="1/1", metavar="I/N")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for one job")
    options = parser.parse_args()
    be_quiet()
    torch.set_num_threads(1)
    programs = [each for each in programs_of(options.half) if re.search(options.match, each.id)]
    programs = programs[options.shard]
    if options.redo:
        answers = ((each.id, tool) for each in programs for tool in ("ettap", "trials"))
        results.forget(options.results, answers)
    jobs = {
        (program.id, tool): partial(work, program)
        for program in programs
        for tool, work in {"plain": plain, "ettap": diagnosed}.items()
        if options.only in (None, tool)
    }
    results.fill(options.results, jobs, options.timeout)
    if options.only in (None, "ettap"):
        trials = _trials_needed(programs, results.read(options.results))
        results.fill(options.results, trials, options.timeout)
    entries = results.read(options.results)
    for program in programs if options.reports else ():
        print(f"{program.id}, plainly: {entries.get((program.id, 'plain'))}")
        print(entries.get((program.id, "ettap"), {}).get("report", "There is no report."), "\n")
    summarize(programs, entries)


if __name__ == "__main__":
    main()
