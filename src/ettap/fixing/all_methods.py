"""The fixes of a program's methods as one, with the program that has them all."""

from dataclasses import replace
from typing import Any

from ettap.diagnosis.in_turn import with_methods_in_turn
from ettap.diagnosis.methods import joined_report, with_own_failure
from ettap.errors import StageError
from ettap.etrecord.facts import LoweredProgram
from ettap.etrecord.pte import size_of
from ettap.fixing.backend_fix import MendedMethod, not_built
from ettap.jobs.job import Job
from ettap.judge.mended import with_failed_check
from ettap.lowering.lowering import whole_program
from ettap.measure.outputs import same_results
from ettap.model.mending import digest_of_program
from ettap.report.fix import Cost, Fix
from ettap.report.fix_file import Recipe
from ettap.report.report import Report
from ettap.targets.session import Session

_GATHERED = (
    "nodes",
    "modules",
    "in_float",
    "needs",
    "ranking",
    "in_fp32",
    "without_passes",
    "finer",
    "scalings",
    "curve",
    "advice",
)


def whole_fix(job: Job, mended: list[MendedMethod]) -> Fix:
    fix = _with_shared_state(job, mended, _with_one_program(job, mended))
    is_changed = fix._file.methods or fix._file.mixes
    digest = digest_of_program(fix.program) if fix.verified and is_changed and fix.program else ""
    if is_changed and fix.program and fix.cost_after:  # That of all methods together.
        fix = replace(fix, cost_after=replace(fix.cost_after, size=size_of(fix.program)))
    return replace(fix, _file=replace(fix._file, verified=fix.verified, program=digest))


def _with_shared_state(job: Job, mended: list[MendedMethod], fix: Fix) -> Fix:
    if len(mended) == 1 or fix.program is None:
        return fix
    each = {next(iter(one.job.methods)): one for one in mended}
    job = replace(job, methods={name: one.job.methods[name] for name, one in each.items()})
    edges = {name: one.graph.program for name, one in each.items() if one.graph}
    runs = {name: one.run for name, one in each.items() if one.run}
    after = with_methods_in_turn(job, fix.after, edges, runs, fix.program)
    if not (fix._file.methods or fix._file.mixes):
        fix = replace(fix, before=after)
    if after.verdict == fix.after.verdict:
        return replace(fix, after=after)
    spoiled = _spoiled(fix, after)
    return spoiled if after.verdict == "faulty" else replace(spoiled, program=fix.program)


def _with_one_program(job: Job, mended: list[MendedMethod]) -> Fix:
    parts = [(each.job, each.fix) for each in mended]
    fix = parts[0][1] if len(parts) == 1 else _joined(job, parts)
    fix = replace(fix, before=with_own_failure(job, fix.before))
    is_changed = fix._file.methods or fix._file.mixes
    if not is_changed and fix.before.failure:
        return _spoiled(fix, fix.before)
    if not is_changed or fix.program is None:
        return fix
    by_name = {next(iter(part.methods)): (part, own) for part, own in parts}
    if len(parts) == 1 and fix.program.methods == set(job.recorded.methods):
        return fix
    job.progress("Lowering all methods together")
    chosen = {name: part.lowering for name, (part, _) in by_name.items()}
    try:
        program = whole_program(job.recorded, chosen)
        differing = [
            name
            for name, (part, own) in by_name.items()
            if not same_results(*(_outputs(part, name, each) for each in (own.program, program)))
        ]
    except StageError as error:
        return _spoiled(fix, not_built("with all its methods", error))
    if differing:
        doubt = f"With the other methods beside it, {differing[0]} gives other outputs than alone."
        return _spoiled(fix, with_failed_check(fix.after, doubt))
    return replace(fix, program=program)


def _spoiled(fix: Fix, after: Report) -> Fix:
    why = fix.stopped if not fix.verified else "Each method is right alone, and the whole is not."
    return replace(fix, verified=False, after=after, program=None, stopped=why)


def _listed(partitioner: Any) -> list[Any]:
    return partitioner if isinstance(partitioner, list) else [partitioner]


def _outputs(job: Job, method: str, program: LoweredProgram) -> Any:
    subject = job.methods[method].subject
    with Session(program, method, job.target, graph=subject.exported) as session:
        return list(map(list, session.call(subject.calls)))


def _joined(job: Job, parts: list[tuple[Job, Fix]]) -> Fix:
    fixes = {next(iter(part.methods)): fix for part, fix in parts}
    each = list(fixes.values())
    gathered: Any = {
        field: tuple(dict.fromkeys(item for fix in each for item in getattr(fix, field)))
        for field in _GATHERED
    }
    verified = all(fix.verified for fix in each)
    stored = {name: own for fix in each for name, own in fix._file.methods.items()}
    mixes = tuple(mix for fix in each for mix in fix._file.mixes)
    return replace(
        each[0],
        verified=verified,
        partitioner={name: _listed(fix.partitioner) for name, fix in fixes.items()},
        code="\n\n".join(f"# For {name!r}:\n{fix.code}" for name, fix in fixes.items() if fix.code),
        before=joined_report(job, [(part, fix.before) for part, fix in parts]),
        after=joined_report(replace(job, builds=0), [(part, fix.after) for part, fix in parts]),
        cost_before=_summed([fix.cost_before for fix in each]),
        cost_after=_summed([fix.cost_after for fix in each]),
        stopped=next(filter(None, (fix.stopped for fix in each if not fix.verified)), ""),
        recipe=next((fix.recipe for fix in each if fix.recipe != Recipe()), Recipe()),
        compression=next(filter(None, (fix.compression for fix in each)), None),
        cpu_only=any(fix.cpu_only for fix in each),
        program=each[0].program if all(fix.program for fix in each) else None,
        _file=replace(each[0]._file, methods=stored, mixes=mixes),
        ranges={name: limits for fix in each for name, limits in fix.ranges.items()},
        held_back=" ".join(dict.fromkeys(filter(None, (fix.held_back for fix in each)))),
        **gathered,
    )


def _summed(costs: list[Cost | None]) -> Cost | None:
    if len(known := list(filter(None, costs))) < len(costs):
        return None
    times = [cost.seconds for cost in known if cost.seconds is not None]
    return Cost(
        sum(c.delegates for c in known),
        sum(times) if len(times) == len(known) else None,
        max(c.size for c in known),
        sum(c.delegated for c in known),
        sum(c.layers for c in known),
    )
