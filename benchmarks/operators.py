"""Where a plain lowering is right or wrong, does ettap say the same?

The cases are those of ExecuTorch's own operator suite, less the ones that it skips. The truth is a
plain lowering, compared with eager PyTorch at the suite's tolerance. That tolerance is loose, so
the SQNR is printed beside each disagreement. A case that fails in eager PyTorch too counts as one
that does not export. A run resumes from RESULTS.
"""

import argparse
import copy
import importlib
import itertools
import math
import pkgutil
import re
import unittest
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import ettap
from benchmarks import results
from benchmarks.quiet import be_quiet
from benchmarks.results import Entry
from ettap.backends import backend_named
from ettap.lowering.lowering import Lowering
from ettap.model.exported import exported_model
from ettap.model.quantize import quantized, scheme_of
from ettap.targets.session import Session
from ettap.targets.target import Target

SUITE = "executorch.backends.test.suite.operators"
ATOL, RTOL = 1e-1, 4e-2
AGREES = {"right": "healthy", "wrong": "faulty", "crash": "faulty", "does not export": "refused"}
VERDICTS = ("healthy", "faulty", "inconclusive", "refused", "died")
_RUN_TIMEOUT = 60.0
_CHATTER = re.compile(r"operator_registry|^\[(INFO|WARNING)\]|LIBNATIVE")


@dataclass(frozen=True)
class Case:
    model: nn.Module
    inputs: tuple[Any, ...]
    dynamic_shapes: Any


class Collector:
    """Stands for the suite's `test_runner`."""

    _flow = SimpleNamespace(quantize=False)

    def __init__(self) -> None:
        self.cases: list[Case] = []

    def lower_and_run_model(
        self, model: nn.Module, inputs: Any, dynamic_shapes: Any = None, **_: Any
    ) -> None:
        self.cases.append(Case(model.eval(), tuple(inputs), dynamic_shapes))


def suite_cases() -> Iterator[tuple[str, Case]]:
    """An id is `file.test[parameters]:call`. Each test is seeded by its name."""
    for found in pkgutil.iter_modules(importlib.import_module(SUITE).__path__):
        module = importlib.import_module(f"{SUITE}.{found.name}")
        for name, test in sorted(vars(module).items()):
            if not (name.startswith("test_") and callable(test)):
                continue
            marks = [m.args for m in getattr(test, "pytestmark", ()) if m.name == "parametrize"]
            for values in itertools.product(*(values for _, values in marks)):
                label = f"{found.name.removeprefix('test_')}.{name}"
                label += "".join(f"[{str(value).removeprefix('torch.')}]" for value in values)
                torch.manual_seed(zlib.crc32(label.encode()))
                collector = Collector()
                try:
                    test(collector, **{m[0]: v for m, v in zip(marks, values, strict=True)})
                except unittest.SkipTest:
                    continue
                yield from ((f"{label}:{i}", case) for i, case in enumerate(collector.cases))


def default_flow(backend: str) -> Callable[[Case, Any], Any]:
    """From the case and its export to the edge program, as the backend's own guide has it."""
    (known := backend_named(backend)).set_up()
    if backend != "qnn":
        return lambda _, exported: Lowering.by_default(known, [known.partitioner(False)]).edge(
            {"forward": exported}
        )
    from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
    from executorch.backends.qualcomm.utils import utils

    options = utils.generate_htp_compiler_spec(use_fp16=True)
    specs = utils.generate_qnn_executorch_compiler_spec(QcomChipset.SM8650, options)
    return lambda case, _: utils.to_edge_transform_and_lower_to_qnn(
        case.model, case.inputs, specs, dynamic_shapes=case.dynamic_shapes
    )


def plain(case: Case, backend: str, device: str | None = None) -> Entry:
    lower, known = default_flow(backend), backend_named(backend)
    case, twin = copy.deepcopy(case), copy.deepcopy(case)  # Some models write to their inputs.
    try:
        with torch.no_grad():
            expected = tree_leaves(twin.model(*twin.inputs))
        exported = torch.export.export(case.model, case.inputs, dynamic_shapes=case.dynamic_shapes)
        if not known.has_float:  # The truth is then the quantized model.
            subject = exported_model(exported, case.inputs)
            subject = quantized(subject, scheme_of(subject, "int8", known))
            exported = subject.exported
            expected = tree_leaves(exported.module()(*copy.deepcopy(case.inputs)))
    except Exception as error:
        return {"truth": "does not export", "said": results.describe(error)}
    try:
        program = lower(case, exported).to_executorch()
    except Exception as error:
        return {"truth": "crash", "stage": "lowering", "said": results.describe(error)}
    delegated = bool(
        Target.of(None, None, None).backends_of(program.executorch_program.execution_plan[0])
    )
    try:
        with Session(program, "forward", Target.of(None, _RUN_TIMEOUT, None, device)) as session:
            (outputs,) = session.call([tree_leaves(case.inputs)])
    except ettap.errors.RunError as error:
        lines = [line for line in error.said.splitlines() if not _CHATTER.search(line)]
        said = " ".join(lines)[:600]
        return {"truth": "crash", "stage": error.stage, "said": said, "delegated": delegated}
    # Inputs that were written to come first.
    pairs = list(zip(expected, outputs[-len(expected) :], strict=True))
    truth = "right" if all(itertools.starmap(_is_close, pairs)) else "wrong"
    return {"truth": truth, "sqnr": min(itertools.starmap(sqnr, pairs)), "delegated": delegated}


def _is_close(expected: torch.Tensor, actual: torch.Tensor) -> bool:
    alike = (expected.shape, expected.dtype) == (actual.shape, actual.dtype)
    return alike and torch.allclose(actual.double(), expected.double(), RTOL, ATOL, equal_nan=True)


def sqnr(expected: torch.Tensor, actual: torch.Tensor) -> float:
    if expected.shape != actual.shape:
        return -math.inf
    expected, actual = expected.double(), actual.double()
    same = (expected == actual) | (expected.isnan() & actual.isnan())
    if same.all():
        return math.inf
    ratio = expected[expected.isfinite()].norm() / (expected - actual)[~same].norm()
    return round(20 * math.log10(ratio), 1) if ratio > 0 else -math.inf


def diagnosed(case: Case, backend: str, device: str | None = None) -> Entry:
    options: Any = {"dynamic_shapes": case.dynamic_shapes, "timeout": _RUN_TIMEOUT}
    options |= {} if backend_named(backend).has_float else {"quantize": "int8"}
    try:
        report = ettap.diagnose(case.model, case.inputs, backend=backend, device=device, **options)
    except ettap.EttapError as error:
        return {"verdict": "refused", "said": " ".join(str(error).split())[:400]}
    return {
        "verdict": report.verdict,
        "culprits": [
            {"module": c.module, "kind": c.kind, "ops": c.ops, "problem": c.problem}
            for c in report.culprits
        ],
        "doubts": report.doubts,
        "problems": report.outputs.problems,
        "stage": report.failure and report.failure.stage,
        "builds": report.builds,
    }


def _truth(entry: Entry) -> str:
    """Programs run in a process of their own, so only a lowering can take ours with it."""
    return entry.get("truth", "crash")


def _plain_words(entry: Entry) -> str:
    where = "" if entry.get("delegated", True) else ", with nothing delegated"
    if "sqnr" in entry:
        return f"{entry['truth']} at {entry['sqnr']} dB{where}"
    stage = f" at {entry.get('stage', 'lowering')}" if _truth(entry) == "crash" else ""
    return f"{_truth(entry)}{stage}{where}: {entry.get('said', entry.get('died'))[:200]}"


def _ettap_words(entry: Entry) -> str:
    words = [entry.get("verdict", "died")]
    words += [
        f"{c['module'] or 'forward'} ({', '.join(c['ops'])}) {c['problem']} [{c['kind']}]"
        for c in entry.get("culprits", ())
    ]
    words += [*entry.get("doubts", ()), *entry.get("problems", ())]
    words += filter(None, (entry.get("said"), entry.get("died")))
    return "; ".join(" ".join(word.split())[:200] for word in words)


def summarize(ids: list[str], entries: dict[results.Key, Entry]) -> None:
    truths = {name: entries[name, "plain"] for name in ids if (name, "plain") in entries}
    answers = {name: entries[name, "ettap"] for name in truths if (name, "ettap") in entries}
    verdicts = {name: entry.get("verdict", "died") for name, entry in answers.items()}
    counts = Counter((_truth(entry), verdicts.get(name)) for name, entry in truths.items())
    rows = [[truth, *(counts[truth, v] for v in (*VERDICTS, None))] for truth in AGREES]
    results.print_table([["Plain lowering", *VERDICTS, "not diagnosed"], *rows])

    differing = [name for name in answers if verdicts[name] != AGREES[_truth(truths[name])]]
    print(f"\nettap agrees in {len(answers) - len(differing)} of {len(answers)} cases.")
    for name in differing:
        print(f"  {name}\n    plain: {_plain_words(truths[name])}")
        print(f"    ettap: {_ettap_words(answers[name])}")

    faults = [name for name, entry in truths.items() if _truth(entry) in ("wrong", "crash")]
    by_test, by_symptom = defaultdict(list), defaultdict(list)
    for name in faults:
        by_test[name.rpartition(":")[0]].append(name)
    for test, names in by_test.items():
        by_symptom[_plain_words(truths[names[0]])].append(test)
    print(f"\nUpstream's faults: {len(faults)} cases in {len(by_test)} tests.")
    for symptom, tests in by_symptom.items():
        print(f"  {symptom}\n    in", ", ".join(f"{t} ({len(by_test[t])})" for t in tests))
        names = [name for test in tests for name in by_test[test] if name in answers]
        for words in sorted({_ettap_words(answers[name]) for name in names}):
            print(f"    ettap: {words}")
    for tool, done in (("A plain lowering", truths), ("ettap", answers)):
        if done:
            print(f"{tool} takes {sum(e['seconds'] for e in done.values()) / len(done):.2f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "results", type=Path, metavar="RESULTS", help="one for each backend and device"
    )
    parser.add_argument("--backend", default="xnnpack")
    parser.add_argument("--device", help="an emulated core, such as cortex-a76")
    parser.add_argument("--only", choices=("plain", "ettap", "summary"))
    parser.add_argument("--redo", action="store_true", help="forget ettap's answers to these cases")
    parser.add_argument("--match", default="", metavar="REGEX", help="searched for in a case's id")
    parser.add_argument("--every", type=int, default=1, metavar="K")
    parser.add_argument("--shard", type=results.shard, default="1/1", metavar="I/N")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for one case")
    options = parser.parse_args()
    be_quiet()
    torch.set_num_threads(1)
    default_flow(options.backend)  # It imports the backend once for all cases.
    cases = {name: case for name, case in suite_cases() if re.search(options.match, name)}
    ids = list(cases)[:: options.every][options.shard]
    tools = {
        "plain": partial(plain, backend=options.backend, device=options.device),
        "ettap": partial(diagnosed, backend=options.backend, device=options.device),
    }
    if options.redo:
        results.forget(options.results, ((name, "ettap") for name in ids))
    jobs = {
        (name, tool): partial(work, cases[name])
        for name in ids
        for tool, work in tools.items()
        if options.only in (None, tool)
    }
    results.fill(options.results, jobs, options.timeout)
    summarize(ids, results.read(options.results))


if __name__ == "__main__":
    main()
