"""Too many inputs to tap: all are run, and those whose outputs are furthest off are tapped.

If those are proved right, the others are nearer still.
"""

import heapq
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from ettap.errors import RunError, StageError
from ettap.etrecord.arguments import Signature
from ettap.etrecord.inputs import Call, laid_out
from ettap.etrecord.plans import plan_of
from ettap.jobs.builder import Builder
from ettap.jobs.job import Job
from ettap.measure.outputs import worst_sqnr
from ettap.measure.scoring import in_pytorch
from ettap.model.input_files import MOST_TAPPED
from ettap.targets.session import Session

_FIRST, _FURTHEST = 2, 6


def with_the_worst_calls(job: Job, earlier: Builder | None) -> tuple[Job, Builder | None]:
    """One method's job with the calls to tap, and a builder that has the program they ran on."""
    name, method = job.only_method("A diagnosis")
    if method.files is None:
        return job, earlier
    builder = earlier or Builder(job)
    try:
        program = builder.untapped
    except StageError:  # The diagnosis will say so.
        return job, earlier
    if job.target.lack_for(plan_of(program.executorch_program, name)):
        return job, builder
    exported, count = method.subject.exported, itertools.count()
    signature, reference = Signature.of(exported), in_pytorch(exported)()
    pieces = method.files.pieces(signature)

    def distances(calls: list[Call]) -> Iterator[float]:
        """A call that fails is the furthest."""
        try:
            actual = session.call(calls)
        except RunError:
            yield from [-math.inf] if len(calls) == 1 else (next(distances([c])) for c in calls)
            return
        for wanted, got in zip(reference(calls), actual, strict=True):
            yield worst_sqnr(reference=[wanted], actual=[list(got)[-len(wanted) :]])

    def screened() -> Iterator[tuple[float, int, str, Call]]:
        while some := list(itertools.islice(pieces, MOST_TAPPED)):
            job.progress(f"Running every input, and now {some[0][0]}")
            found = distances([laid_out(piece.call, signature.slots) for _, piece in some])
            for sqnr, (label, piece) in zip(found, some, strict=True):
                yield sqnr, next(count), label, piece.call

    with Session(program, name, job.target, graph=exported) as session:
        first = list(itertools.islice(every := screened(), _FIRST))
        chosen = first + heapq.nsmallest(_FURTHEST, every)
    note = (
        f"All {next(count)} calls of the inputs were run. The first {_FIRST} were tapped, and the "
        f"{_FURTHEST} whose outputs are furthest from PyTorch's. Counted from 0, they are "
        f"{', '.join(label for _, _, label, _ in chosen)}."
    )
    method = replace(method.with_calls([each[3] for each in chosen]), notes=(*method.notes, note))
    builds = job.builds + (0 if earlier else builder.builds)
    return replace(job, methods={name: method}, builds=builds), builder
