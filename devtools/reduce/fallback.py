"""A diagnosis that goes on by ablation where there is no run to tap."""

import math
import re
import time
from dataclasses import replace

from ettap.devtools.diagnose.case import Case
from ettap.devtools.diagnose.layers import Stretch
from ettap.devtools.diagnose.procedure import Diagnosis, examine
from ettap.devtools.reduce.ablate import ablation, trials_of
from ettap.devtools.reduce.schedule import scheduled
from ettap.devtools.report.findings import Culprit, Failure
from ettap.devtools.report.report import Report
from ettap.devtools.run.session import Session
from ettap.errors import RunError, StageError

# A trial's time limit is that of a run, and this many times what the edge graph took to make.
_LOWERING_ALLOWANCE = 10
_FAILED_KERNEL = re.compile(r"KernelCall failed at instruction \d+:(\d+)")


def diagnosis_of(case: Case) -> Diagnosis:
    """Raises the `StageError` after all if the fault may be the runner's, or that of the taps."""
    try:
        return examine(case)
    except StageError as error:
        failed = error
    advice = "Without taps it runs: choose fewer with taps=, or use ettap.ablate, which needs none."
    for method in case.methods:
        case.progress(f"The program fails at {failed.stage}; searching for the layer")
        start, trials = time.monotonic(), trials_of(case, method)
        trials.edge  # noqa: B018  If even that fails, no backend has seen the model.
        trials.timeout += _LOWERING_ALLOWANCE * (time.monotonic() - start)
        with scheduled(trials, case.progress) as schedule:
            found = ablation(schedule)
        if found.failure and case.target.runner and not found.culprits:
            advice = "It fails with nothing delegated too. Check the runner."
            break
        if found.failure:
            culprits = found.culprits or _failing_kernel(case, method, found.failure)
            report = replace(
                Report.of_failure(found.failure),
                builds=1 + found.trials,
                culprits=culprits,
                doubts=found.doubts if found.culprits or not culprits else [],
            )
            return Diagnosis(report, {})
    raise type(failed)(f"{failed}\n{advice}", failed.stage, failed.said) from failed


def _failing_kernel(case: Case, method: str, failure: Failure) -> list[Culprit]:
    """The runtime tells which instruction failed, and a manifest which node that is."""
    if not _FAILED_KERNEL.search(failure.message):
        return []
    try:
        build = case.builder().tapped(None, method)[method]
        with Session(build.program, method, case.target) as session:
            session.call(case.methods[method].subject.calls)
    except RunError as error:
        ids = list(map(int, _FAILED_KERNEL.findall(error.said)))
        for item in (item for item in build.manifest.instructions if item.id in ids[:1]):
            nodes = [node for node in build.reference.graph.nodes if node.name in item.nodes]
            problem = f"makes the portable kernel {item.name} fail"
            culprit = Stretch.of(nodes, frozenset()).culprit("kernel", problem, math.nan)
            return [replace(culprit, method=method)]
    return []
