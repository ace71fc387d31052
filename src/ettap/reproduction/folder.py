"""A folder that shows a fault to someone who has neither the model nor ettap."""

import re
import shutil
import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import cloudpickle
import torch
from torch.export import ExportedProgram

from ettap import _files
from ettap._files import StrPath, replacing
from ettap._processes import status_of
from ettap.backends.base import standard_lowering
from ettap.diagnosis.methods import each_diagnosed, joined
from ettap.diagnosis.subgraphs import smallest_failing_part
from ettap.errors import EttapError, first_line
from ettap.jobs.job import Job
from ettap.lowering.lowering import Lowering, NoDelegate
from ettap.passes.graph.nodes import is_quantization, op_name
from ettap.recording.secrets import hidden, own_secrets
from ettap.report.types import Culprit
from ettap.report.words import listed, printable, reasons
from ettap.reproduction import texts
from ettap.reproduction.bug_report import FailingGraph, bug_report, layers_of
from ettap.reproduction.random_data import randomized
from ettap.search.outcome import Outcome
from ettap.search.trial import Trials

_START_UP = 60.0
_FILES = {
    "repro.py": "lowers, runs and compares; it needs only torch and executorch",
    "model.pt2": "the graph",
    "inputs.pt": "its inputs",
    "expected.pt": "PyTorch's outputs",
    "model.pte": "the lowered program",
    "model.bpte": "the same, bundled with the inputs and the expected outputs",
    "lowering.pkl": "the partitioner and the configurations, pickled",
    "report.md": "the bug report",
}
_WITHOUT_ETTAP = """
import runpy, sys
sys.modules["ettap"] = None
runpy.run_path("repro.py", run_name="__main__")
"""


@dataclass(frozen=True, repr=False)
class Repro:
    """A written reproduction: its folder, its operators, and whether it was verified."""

    folder: Path
    ops: tuple[str, ...]
    """The operators of its graph."""
    modules: tuple[str, ...]
    """Where in the model those are."""
    verified: bool
    """Whether its script was run here, without ettap, and failed in the same way."""
    simulated: bool = False
    """If so, the script was run as far as lowering, and the program that it made was simulated."""
    is_random: bool = True
    """Whether its weights and inputs are random, and not the model's."""

    def __repr__(self) -> str:
        checked = (
            "Its script was run without ettap, and fails in the same way."
            if self.verified
            else "NOT VERIFIED: its script was not seen to fail here. The fault may need a device, "
            "or something that this process has loaded; try `python repro.py model.pte`."
        )
        if self.verified and self.simulated:
            checked = (
                "Its script was run without ettap as far as lowering, and that program fails in "
                "the same way in simulation. The rest of the script needs the backend's runtime."
            )
        wrote = f"Wrote {self.folder}: {', '.join(self.ops)}, from {listed(self.modules)}."
        data = "Its weights and inputs are " + ("random." if self.is_random else "THE REAL ONES.")
        return f"{printable(wrote)}\n{checked}\n{data}"


def check_folder(folder: StrPath, *, force: bool) -> Path:
    path = Path(folder)
    if path.exists() and not path.is_dir():
        raise EttapError(f"{str(path)!r} is a file. Give the name of a folder.")
    _files.writable(path / "repro.py" if path.is_dir() else path)
    if not force and (taken := [name for name in _FILES if (path / name).exists()]):
        raise EttapError(
            f"{str(path / taken[0])!r} exists. Choose another folder, or pass --force (force=True)."
        )
    return path


def write_repro(job: Job, folder: Path, *, random_weights: bool) -> Repro:
    diagnoses = each_diagnosed(job)
    report = joined(job, diagnoses).report
    culprit = next(
        (c for c in report.culprits if c.kind in ("backend", "kernel", "precision")), None
    )
    if culprit is None:
        raise EttapError(
            f"No delegate or kernel is at fault, so there is no repro. {reasons(report)[0]}"
        )
    job, diagnosis = next(pair for pair in diagnoses if culprit.method in pair[0].methods)
    report = diagnosis.report
    parts = (smallest_failing_part(job, diagnosis, culprit, shielded=s) for s in (False, True))
    if (part := next(filter(None, parts), None)) is None:
        raise EttapError(
            "No part of the graph fails by itself, with static shapes and in one call, so there is "
            f"no repro. Report the diagnosis with the whole model: {reasons(report)[0]}"
        )
    trials = replace(part.trials, exported=_anonymous(part.trials.exported))
    kind = report.failure.stage if report.failure else "wrong"
    if random_weights:
        job.progress("Trying random weights and inputs")
        if (found := next((t for t in randomized(trials) if t().kind == kind), None)) is None:
            raise EttapError(
                "With random weights and inputs the graph no longer fails, so nothing was written. "
                "If you can share the real ones of these few layers, pass --no-random-weights "
                "(random_weights=False)."
            )
        trials = found

    job.progress("Writing the repro, and running it")
    trials, lower = _plainest(trials, kind)
    with _files.scratch() as scratch:
        _write(trials, lower, scratch, culprit)
        simulated = job.is_simulated and kind != "lowering"
        if simulated:
            verified = _lowers_what_fails(scratch, kind, trials)
        else:
            verified = not job.target.runner and _script_fails(scratch, kind, trials.timeout)
        try:
            folder.mkdir(exist_ok=True)
        except OSError as error:
            raise EttapError(f"Cannot make {str(folder)!r}: {error.strerror}.") from error
        for file in _FILES:
            if (scratch / file).exists():
                with replacing(folder / file) as new:
                    shutil.copyfile(scratch / file, new)
            else:  # One from an earlier repro would now mislead.
                (folder / file).unlink(missing_ok=True)
    return Repro(
        folder,
        tuple(map(op_name, layers_of(trials.exported))),
        part.modules,
        verified,
        simulated,
        random_weights,
    )


def _write(trials: Trials, lower: str | None, folder: Path, culprit: Culprit) -> None:
    program, (inputs,), (expected,) = trials.exported, trials.calls, trials.expected.values
    torch.export.save(program, folder / "model.pt2")
    torch.save(inputs, folder / "inputs.pt")
    torch.save(expected, folder / "expected.pt")
    outcome = trials.tried(partial(_lower_and_run, folder=folder))

    shown, lower = (
        FailingGraph.of(trials, outcome, folder / "actual.pt"),
        lower or _pickled(trials, folder),
    )
    (folder / "repro.py").write_text(shown.script(lower), "utf-8")
    files = {name: what for name, what in _FILES.items() if (folder / name).exists()}
    (folder / "report.md").write_text(bug_report(shown, lower, culprit, files, folder), "utf-8")


def _lower_and_run(trials: Trials, folder: Path) -> Outcome:
    from executorch.devtools.bundled_program.config import MethodTestCase, MethodTestSuite
    from executorch.devtools.bundled_program.core import BundledProgram
    from executorch.devtools.bundled_program.serialize import (
        serialize_from_bundled_program_to_flatbuffer,
    )

    program = trials.program()
    (folder / "model.pte").write_bytes(program.buffer)
    suite = MethodTestSuite("forward", [MethodTestCase(trials.calls[0], trials.expected.values[0])])
    bundle = serialize_from_bundled_program_to_flatbuffer(BundledProgram(program, [suite]))
    (folder / "model.bpte").write_bytes(bundle)
    actual = trials.run(program)
    torch.save(list(actual[0]), folder / "actual.pt")
    return trials.judged(actual)


def _plainest(trials: Trials, kind: str) -> tuple[Trials, str | None]:
    """With the backend's defaults if it fails with those too, and then their code."""
    lowering, backend = trials.lowering, trials.lowering.backend
    if all(isinstance(each, NoDelegate) for each in lowering.partitioners):
        return trials, texts.PORTABLE
    if not (backend.script and backend.partitioner):
        return trials, backend.script
    partitioner = backend.partitioner(any(map(is_quantization, trials.exported.graph.nodes)))
    plain = replace(trials, lowering=Lowering.by_default(backend, [partitioner]))
    own = plain()
    if own.kind == kind and (kind == "wrong" or own.gist == trials().gist):
        return plain, backend.script
    return trials, None if backend.lower is standard_lowering else backend.script


def _pickled(trials: Trials, folder: Path) -> str:
    lowering = trials.lowering
    settings = {
        "partitioner": list(lowering.partitioners),
        "compile_config": lowering.compile_config,
        "backend_config": lowering.backend_config,
    }
    try:
        (folder / "lowering.pkl").write_bytes(hidden(cloudpickle.dumps(settings), own_secrets()))
    except Exception as error:
        raise EttapError(
            f"The partitioner or a configuration cannot be pickled ({first_line(error)}), so no "
            "script can use it. Try the backend's default."
        ) from error
    return texts.WITH_PICKLED_SETTINGS


def _lowers_what_fails(folder: Path, kind: str, trials: Trials) -> bool:
    _run_script(folder, trials.timeout, "--save", str(pte := folder / "again.pte"))
    return pte.exists() and trials.tried(partial(_judged, pte=pte)).kind == kind


def _judged(trials: Trials, pte: Path) -> Outcome:
    return trials.judged(trials.run(pte))


def _script_fails(folder: Path, kind: str, timeout: float) -> bool:
    failed = _run_script(folder, timeout) != 0
    stages = re.findall(rb"^stage: (\w+)\r?$", (folder / "log").read_bytes(), re.MULTILINE)
    return failed and stages[-1:] == [b"compare" if kind == "wrong" else kind.encode()]


def _run_script(folder: Path, timeout: float, *arguments: str) -> int | None:
    words = [sys.executable, "-c", _WITHOUT_ETTAP, *arguments]
    variables = dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(folder))
    return status_of(words, folder / "log", timeout + _START_UP, cwd=folder, variables=variables)


def _anonymous(program: ExportedProgram) -> ExportedProgram:
    """Without the user's paths and lines of source."""
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    return program
