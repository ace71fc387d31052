"""What a program costs: its size, how much of it is delegated, and its latency if that is real."""

import contextlib
from dataclasses import replace

from torch import Tensor

from ettap.backends import backend_of
from ettap.diagnosis.procedure import Diagnosis
from ettap.errors import EttapError
from ettap.etrecord.facts import LoweredProgram
from ettap.etrecord.plans import plan_of
from ettap.etrecord.pte import size_of
from ettap.jobs.job import Job
from ettap.lowering.lowering import NoDelegate
from ettap.measure.summary import layers_of_a_program
from ettap.report.fix import Cost
from ettap.targets.session import Session

_TIMED_CALLS = 10
_MOST_FLOAT_WEIGHTS = 2**29
"""Bytes. A larger float model is not lowered only to be shown in a table."""


def cost_of(job: Job, diagnosis: Diagnosis) -> Cost | None:
    """Of the untapped program of a job with one method. None if there is none."""
    if diagnosis.untapped is None or (summary := diagnosis.report.program) is None:
        return None
    return _cost(job, diagnosis.untapped, summary.delegated, summary.layers)


def cost_in_float(job: Job) -> Cost | None:
    """Of the float model behind a quantized one, lowered in the same way. None if that fails."""
    name, method = job.only_method("fix")
    if (model := method.float_model) is None:
        return None
    weights = (x for x in (model.state_dict | model.constants).values() if isinstance(x, Tensor))
    if sum(x.nbytes for x in weights) > _MOST_FLOAT_WEIGHTS:
        return None
    job.progress("Lowering the float model, to compare with")
    subject = replace(method.subject, exported=model)
    with contextlib.suppress(EttapError):
        program = job.lowering.for_another(model).program({name: model})
        job = replace(job, methods={name: replace(method, subject=subject)})
        return _cost(job, program, *layers_of_a_program(program.exported_program(name)))
    return None


def _cost(job: Job, program: LoweredProgram, delegated: int, layers: int) -> Cost:
    name, method = job.only_method("fix")
    delegates = len(plan_of(program.executorch_program, name).delegates)
    cost = Cost(delegates, None, size_of(program), delegated, layers)
    if not _has_real_latency(job):
        return cost
    with Session(program, name, job.target, graph=method.subject.exported) as session:
        runs = session.call(method.subject.calls[:1] * _TIMED_CALLS)
    return replace(cost, seconds=min(run.seconds or 0.0 for run in runs))


def _has_real_latency(job: Job) -> bool:
    """An emulator would make leaving the NPU look quick, and a runner's time is that of a start."""
    used = (p for p in job.lowering.partitioners if not isinstance(p, NoDelegate))
    is_native = all(backend_of(each).runs_natively for each in used)
    return is_native and not (job.target.runner or job.is_simulated)
