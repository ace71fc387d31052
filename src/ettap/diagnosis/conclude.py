"""The last evidence of any diagnosis: the user's criteria, and the loss against the float model."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch.export import ExportedProgram

from ettap.diagnosis.language import LanguageProbe
from ettap.judge import language as by_tokens
from ettap.judge.status import prove
from ettap.measure.evidence import Comparison, Evidence
from ettap.measure.float_model import lost_to, measure_losses, overflows
from ettap.measure.forecast import forecast
from ettap.measure.harm import ranked
from ettap.measure.outputs import Results, score_of, unmet, worst_sqnr
from ettap.measure.run import MeasuredRun
from ettap.measure.scoring import Score
from ettap.measure.summary import model_summary, program_summary
from ettap.model.criteria import Criteria
from ettap.noise.constants import LOSSY_DB
from ettap.report.types import Culprit, Loss, OutputCheck


def with_criteria(
    evidence: Evidence,
    measured: MeasuredRun,
    criteria: Criteria,
    float_model: ExportedProgram | None,
    model: tuple[str, Results],
    actual: Results,
    score: Score | None = None,
    language: LanguageProbe | None = None,
    program: ExportedProgram | None = None,
    progress: Callable[[str], None] = lambda step: None,
) -> Evidence:
    """`model` is a name and its outputs in PyTorch; `actual` are those of what would ship.

    `score` is on the user's own data, if there is any. `program` is the model as exported.
    """
    against, expected = model
    sqnr, wanted = worst_sqnr(reference=expected, actual=actual), expected
    if float_model is None and measured.is_compressed:  # Its graph has the float weights.
        float_model = measured.graph.program
    losses = measure_losses(measured, float_model) if float_model else None
    if losses:
        progress("Ranking what each layer loses against the float model")
        evidence = replace(
            evidence, losses=ranked(losses), reference_sqnr=losses.sqnr, unmatched=losses.unmatched
        )
    if not measured.is_random:
        culprits = prove(measured.run).culprits
        if losses:
            wanted = losses.influence.expected
            gap = worst_sqnr(reference=wanted, actual=actual)
            loss = Loss(lost_to(measured), gap, criteria.float_score)
            evidence = replace(evidence, loss=loss, has_criterion=criteria.has_a_target)
            if measured.run.is_quantized:
                # An error that is smaller than that of the quantization itself costs nothing.
                own = worst_sqnr(reference=wanted, actual=measured.expected.values)
                evidence = _with_bars(evidence, lossy_db=min(own, LOSSY_DB))
            named = {finding.measurement.suspect.module for finding in culprits}
            if found := tuple(c for c in overflows(losses, gap) if c.module not in named):
                problem = "are spoiled by an overflow that the float model does not have"
                evidence = evidence.with_(Comparison("overflow", gap, (problem,), suspects=found))
        if not criteria.has_own_data:
            score = score_of(criteria, measured.graph, reference=wanted, actual=actual)
        problems = tuple(unmet(criteria, score, reference=expected, actual=actual))
        is_a_loss = score is not None and criteria.fails(score.value)
        if language:
            evidence = replace(evidence, language=(predicted := language.measured(losses)))
            problems += (too_far := by_tokens.problems(predicted))
            is_a_loss |= bool(too_far) and by_tokens.largest_source(predicted) == "quantization"
        if not problems and (criteria.min_score is not None or criteria.tolerance):
            evidence = _with_bars(evidence, near_db=-math.inf)  # The user's own target is met.
        suspects: tuple[Culprit, ...] = ()
        if problems and not culprits:
            lossy = (
                each for each in evidence.losses[:1] if each.harm and each.harm.sqnr < math.inf
            )
            suspects = tuple(lossy) if is_a_loss else ()
            suspects = suspects or measured.influence.blown_up(
                measured.measurements, measured.run.outputs.sqnr
            )
        evidence = evidence.with_(Comparison("criteria", sqnr, problems, suspects=suspects))
        evidence = replace(evidence, forecast=None if culprits else forecast(measured))
        own_model = float_model or program or measured.graph.program
        summary = model_summary(own_model, measured.expected.calls, wanted)
        evidence = replace(evidence, model=summary)
    outputs = OutputCheck(sqnr, against=against)
    if score:
        outputs = replace(outputs, score=score.value, score_error=score.error, metric=criteria.name)
    return replace(evidence, outputs=outputs, program=evidence.program or program_summary(measured))


def _with_bars(evidence: Evidence, **bars: Any) -> Evidence:
    """With other figures for how near the outputs of every run have to be."""
    runs = {id(run): replace(run, **bars) for run in evidence.runs}
    passes = evidence.passes and replace(evidence.passes, **bars)
    return replace(evidence, runs=tuple(runs[id(run)] for run in evidence.runs), passes=passes)
