"""`fix`: each method's quantization and backend faults, and then the whole program."""

import math
from dataclasses import replace
from typing import Any

import pydantic

from ettap.diagnosis.methods import each_diagnosed
from ettap.diagnosis.procedure import Diagnosis
from ettap.errors import EttapError
from ettap.fixing.all_methods import whole_fix
from ettap.fixing.backend_fix import MendedMethod, fix_of_the_backend
from ettap.fixing.exporters import in_the_exporters_terms
from ettap.fixing.quantization_fix import SearchOptions, fix_of_a_method
from ettap.jobs.job import Job
from ettap.judge.mended import with_failed_check
from ettap.report.fix import Fix
from ettap.report.words import in_units
from ettap.search.schedule import checked_executor

_SMALLEST_PROGRAM = 512
"""Bytes. A smaller budget lacks its unit."""


def checked_size(size: Any) -> int | None:
    """Bytes, from a number or from a text such as "6MiB" or "6.5 MB"."""
    if size is None:
        return None
    try:
        found = pydantic.TypeAdapter(pydantic.ByteSize).validate_python(size)
    except (pydantic.ValidationError, OverflowError):
        found = pydantic.ByteSize(0)
    if found < _SMALLEST_PROGRAM or "," in str(size):
        raise EttapError(
            f"max_size is a number of bytes, or has a unit, as 6MiB or 6.5MB has; got {size!r}."
        )
    return int(found)


def fixed(job: Job, means: SearchOptions) -> Fix:
    checked_executor(means.executor, means.workers)
    parts = each_diagnosed(job)
    size = max(
        (first.report.program.size or 0 for _, first in parts if first.report.program), default=0
    )
    room = (means.max_size - size) / len(parts) if means.max_size else math.inf
    mended = [fix_of_a_method(part, first, means, room) for part, first in parts]
    if job.lowering.backend.compiles_methods_together:
        mended = _partitioned_alike(parts, mended)
    fix = whole_fix(job, mended)
    if means.max_size and fix.cost_after and fix.cost_after.size > means.max_size:
        fix = _too_large(fix, fix.cost_after.size, means.max_size, was_so=room < 0)
    advice = tuple(in_the_exporters_terms(job, fix))
    return replace(fix, code="" if fix.has_failed else fix.code, advice=advice)


def _too_large(fix: Fix, size: int, most: int, *, was_so: bool) -> Fix:
    finding = f"The program takes {in_units(size)}, and max_size is {in_units(most)}."
    why = "The least change that ettap found makes it too large."
    if was_so:
        why = "ettap only adds precision. Quantize the model, or quantize it to fewer bits."
    return replace(
        fix,
        verified=False,
        after=with_failed_check(fix.after, finding),
        program=None,
        stopped=why if fix.verified else f"{finding} {why}",
    )


def _partitioned_alike(
    parts: list[tuple[Job, Diagnosis]], mended: list[MendedMethod]
) -> list[MendedMethod]:
    """Methods of one model have the same nodes, so each is given the remedies of all."""
    remedies = list(dict.fromkeys(remedy for each in mended for remedy in each.remedies))
    return [
        own
        if {*own.remedies} == {*remedies} or own.fix._file.mixes
        else fix_of_the_backend(job, first, remedies)
        for (job, first), own in zip(parts, mended, strict=True)
    ]
