"""A diagnosis that goes on by ablation where there is no run to tap."""

import time
from dataclasses import replace

from ettap.devtools.diagnose.case import Case
from ettap.devtools.diagnose.procedure import Diagnosis, examine
from ettap.devtools.reduce.ablate import ablation, trials_of
from ettap.devtools.reduce.schedule import scheduled
from ettap.devtools.report.report import Report
from ettap.errors import StageError

# A trial's time limit is that of a run, and this many times what the edge graph took to make.
_LOWERING_ALLOWANCE = 10


def diagnosis_of(case: Case) -> Diagnosis:
    """Raises the `StageError` after all if it is not a delegate's."""
    try:
        return examine(case)
    except StageError as error:
        failed = error
    for method in case.methods:
        case.progress(f"The program fails at {failed.stage}; searching for the layer")
        start, trials = time.monotonic(), trials_of(case, method)
        trials.edge  # noqa: B018  If even that fails, no backend has seen the model.
        trials.timeout += _LOWERING_ALLOWANCE * (time.monotonic() - start)
        with scheduled(trials, case.progress) as schedule:
            found = ablation(schedule)
        if found.failure and not found.culprits:
            raise type(failed)(
                f"{failed}\n{found.doubts[0].partition(':')[0]}.", failed.stage, failed.said
            ) from failed
        if found.failure:
            report = replace(
                Report.of_failure(found.failure),
                builds=1 + found.trials,
                culprits=found.culprits,
                doubts=found.doubts,
            )
            return Diagnosis(report, {})
    advice = "Without taps it runs: choose fewer with taps=, or use ettap.ablate, which needs none."
    raise type(failed)(f"{failed}\n{advice}", failed.stage, failed.said) from failed
