"""The last evidence of any diagnosis: the user's criteria, and the loss against the float model."""

from dataclasses import replace

from torch.export import ExportedProgram

from ettap.devtools.build.criteria import Criteria
from ettap.devtools.judge.status import prove
from ettap.devtools.measure.evidence import Comparison, Evidence
from ettap.devtools.measure.float_model import measure_losses
from ettap.devtools.measure.outputs import Results, score_of, unmet, worst_sqnr
from ettap.devtools.measure.run import Measured
from ettap.devtools.report.types import Culprit, OutputCheck


def with_criteria(
    evidence: Evidence,
    measured: Measured,
    criteria: Criteria,
    float_model: ExportedProgram | None,
    model: tuple[str, Results],
    actual: Results,
) -> Evidence:
    """`model` is a name and its outputs in PyTorch; `actual` are those of what would ship."""
    against, expected = model
    sqnr, score = worst_sqnr(reference=expected, actual=actual), None
    losses = measure_losses(measured, float_model) if float_model else None
    if losses:
        ranking = tuple(sorted(losses.by_node.values(), key=lambda loss: loss.local_sqnr))
        evidence = replace(
            evidence, losses=ranking, reference_sqnr=losses.sqnr, unmatched=losses.unmatched
        )
    if not measured.is_random:
        wanted = losses.influence.expected if losses else expected
        score = score_of(criteria, measured.graph, reference=wanted, actual=actual)
        problems = tuple(unmet(criteria, score, reference=expected, actual=actual))
        suspects: tuple[Culprit, ...] = ()
        if problems and not prove(measured.run).culprits:
            suspects = losses.most_harmful() if losses and criteria.fails(score) else ()
            suspects = suspects or measured.influence.blown_up(
                measured.measurements, measured.run.outputs.sqnr
            )
        evidence = evidence.with_(Comparison("criteria", sqnr, problems, suspects=suspects))
    return replace(evidence, outputs=OutputCheck(sqnr, score=score, against=against))
