"""`evaluate=`, `samples=` and `max_drop=`: scores of the float model and of a lowered program."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace

from ettap.diagnosis.language import max_kl_of, reference_logits
from ettap.eager.interpreter import Interpreter
from ettap.errors import EttapError
from ettap.etrecord.arguments import Signature
from ettap.etrecord.facts import LoweredProgram
from ettap.etrecord.plans import plan_of
from ettap.jobs.job import Job
from ettap.measure.language import LanguageScorer
from ettap.measure.scoring import Run, Scorer, Start, in_pytorch
from ettap.model.criteria import Criteria
from ettap.targets.session import Session


def scorer_of(job: Job, name: str) -> Scorer:
    method = job.methods[name]
    reference = in_pytorch(method.float_model or method.subject.exported)
    return Scorer(
        job.criteria, Signature.of(method.subject.exported), method.subject.calls, reference
    )


def language_scorer_of(job: Job, name: str) -> Scorer:
    """Its target is the most KL divergence that passes."""
    method, plain, most = job.methods[name], scorer_of(job, name), max_kl_of(job.criteria)
    assert method.prompt is not None and most is not None
    passages, criteria = method.prompt.scored, Criteria(min_score=-most, float_score=0.0)
    expected = list(map(reference_logits(method), passages))
    common = plain.signature, plain.calls, plain.reference
    return LanguageScorer(criteria, *common, method.prompt.feeder, passages, expected)


def with_float_score(job: Job) -> Job:
    criteria = job.criteria
    if not criteria.has_own_data and criteria.max_drop is None:
        return job
    scorer = scorer_of(job, job.only_method("A score on your own data")[0])
    if not criteria.evaluate:  # A model agrees with itself on any data.
        scorer = replace(scorer, criteria=replace(criteria, samples=None))
    job.progress("Scoring the float model")
    own = scorer.score(scorer.reference).value
    if criteria.max_drop is None:
        return replace(job, criteria=replace(criteria, float_score=own))
    if not math.isfinite(own):
        raise EttapError(f"The float model scores {own}, so no drop can be told. Give min_score=.")
    least = own - criteria.max_drop
    return replace(job, criteria=replace(criteria, float_score=own, min_score=least))


@contextlib.contextmanager
def on_the_target(
    job: Job, name: str, program: LoweredProgram, graph: Interpreter
) -> Iterator[Start]:
    """`graph` is the method's edge graph. It stands in for a program that cannot run here."""
    if job.target.lack_for(plan_of(program.executorch_program, name)):
        yield in_pytorch(graph.program)
        return
    with Session(program, name, job.target, graph=graph.program) as session:

        def start() -> Run:
            call = session.kept_loaded() if graph.mutable else session.call
            return lambda calls: graph.own(call(calls))

        yield start
