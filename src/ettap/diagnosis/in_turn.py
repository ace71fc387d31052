"""Calling a program's methods in turn, where one of them writes a buffer that another reads."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from torch.export import ExportedProgram

from ettap.calls.shared_state import (
    EagerMethods,
    SharedBuffer,
    Turn,
    shared_buffers,
    turns_for,
)
from ettap.eager.metrics import same_bits
from ettap.errors import EttapError, first_line
from ettap.etrecord.facts import LoweredProgram, facts_of
from ettap.jobs.job import Job
from ettap.judge.added import vouches
from ettap.judge.in_turn import SharedStateEvidence, TurnEvidence, with_turns
from ettap.lowering.lowering import whole_program
from ettap.lowering.planning import asks_to_share
from ettap.measure.evidence import Run
from ettap.measure.layers import culprit_of
from ettap.measure.outputs import worst_sqnr
from ettap.noise.constants import MOST_HARMS_TRIED, QUANTIZED_LOSSY_DB
from ettap.passes.graph.stretches import Stretch
from ettap.report.report import Report
from ettap.targets.session import Session

_ELSEWHERE = "a runner or a simulator calls one method at a time. Check that in your application."


def with_methods_in_turn(
    job: Job,
    report: Report,
    edges: Mapping[str, ExportedProgram],
    runs: Mapping[str, Run],
    program: LoweredProgram | None,
) -> Report:
    """`report`, `edges` and `runs` are of the methods, each by itself.

    `program` has them all, and no taps. It is built if it is needed and not given.
    """
    is_broken = report.verdict == "faulty" and not vouches(report)
    if len(job.methods) < 2 or is_broken or runs.keys() != job.methods.keys():
        return report
    is_asked = asks_to_share(job.lowering.backend_config)
    if not (buffers := shared_buffers(job.methods, edges, by_name=is_asked)):
        return report
    job.progress("Calling the methods in turn")
    turns = turns_for(buffers, job.methods, edges)
    order = tuple(turn.method for turn in turns)
    evidence = SharedStateEvidence(order, buffers[0].holders[0].name, is_asked, is_planned=False)
    if job.target.runner or report.simulated:
        return with_turns(report, replace(evidence, obstacle=_ELSEWHERE))
    try:
        program = program or whole_program(
            job.recorded, {n: job.lowering_of(n) for n in job.methods}
        )
        found = _measured(job, program, buffers, turns, runs)
    except (EttapError, RuntimeError, IndexError) as error:  # PyTorch may refuse this order too.
        return with_turns(report, replace(evidence, obstacle=f"{first_line(error)}."))
    is_planned = any(
        holder.name in facts_of(program, holder.method).planned_buffers
        for buffer in buffers
        for holder in buffer.holders
        if holder.is_written
    )
    return with_turns(report, replace(evidence, turns=found, is_planned=is_planned))


def _measured(
    job: Job,
    program: LoweredProgram,
    buffers: Sequence[SharedBuffer],
    turns: Sequence[Turn],
    runs: Mapping[str, Run],
) -> tuple[TurnEvidence, ...]:
    eager = EagerMethods(job.methods, turns)
    shared, unshared = eager.results(buffers), eager.results(())
    with Session(program, turns[0].method, job.target) as session:
        together = session.call_in_turn([(turn.method, turn.inputs) for turn in turns])
        alone = {
            name: iter(session.call_in_turn([(name, t.inputs) for t in turns if t.method == name]))
            for name in eager.graphs
        }

    def sqnr(reference: Sequence[Any], actual: Sequence[Any]) -> float:
        return worst_sqnr(reference=[reference], actual=[actual])

    @cache
    def with_only(buffer: SharedBuffer) -> list[list[Any]]:
        """Of several buffers, the one is named whose sharing changes the outputs most."""
        return eager.results([buffer])

    found = []
    for index, turn in enumerate(turns):
        name, run = turn.method, runs[turn.method]
        in_turn, by_itself = eager.graphs[name].own([together[index], next(alone[name])])
        own = [each for each in buffers if any(holder.method == name for holder in each.holders)]
        buffer = own[0]
        if len(own) > 1 and sqnr(shared[index], in_turn) < run.harmless_db:
            tried = own[:MOST_HARMS_TRIED]
            buffer = min(tried, key=lambda b: sqnr(with_only(b)[index], unshared[index]))
        holder = next(holder for holder in buffer.holders if holder.method == name)
        other = max((h for h in buffer.holders if h.method != name), key=lambda h: h.is_written)
        reader = next(iter(holder.node.users))
        found.append(
            TurnEvidence(
                culprit_of(Stretch.of([reader]), "export", method=name),
                holder.name,
                other.method,
                buffer.is_certain,
                in_turn=sqnr(shared[index], in_turn),
                alone=sqnr(unshared[index], by_itself),
                sharing=sqnr(shared[index], unshared[index]),
                is_unaffected=same_bits(in_turn, by_itself),
                close_db=QUANTIZED_LOSSY_DB if run.is_quantized else run.harmless_db,
            )
        )
    return tuple(found)
