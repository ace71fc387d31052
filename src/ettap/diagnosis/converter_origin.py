"""The search for the converter's pass, or the translation, that brings a fault in.

The culprit is cut out, and lowered with ever shorter beginnings of the converter's pipeline. These
trials are simulated, whatever the diagnosis ran on.
"""

import bisect
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from ettap.backends import Converter
from ettap.diagnosis.procedure import Diagnosis
from ettap.diagnosis.subgraphs import FailingSubgraph, smallest_failing_part
from ettap.jobs.job import Job
from ettap.judge.wording import in_narrow_floats, with_advice
from ettap.measure.layers import culprit_of
from ettap.partitioner_wrappers.configuring import converter_of, with_specs
from ettap.passes.graph.stretches import Stretch
from ettap.report.blocks import pattern_of
from ettap.report.types import Culprit

_State = Literal["right", "wrong", "unknown"]
_MOST_SEARCHES, _MOST_PASSES, _WIDEST_REACH = 4, 3, 2


@dataclass(frozen=True)
class _Origin:
    """Where a converter brings a fault in. Nowhere, if a wider float type mends the layer."""

    is_translation: bool = False
    passes: tuple[str, ...] = ()


def with_origins(job: Job, diagnosis: Diagnosis) -> Diagnosis:
    """A fault that repeats from block to block, in the same operators, is searched for once."""
    converter = next(filter(None, map(converter_of, job.lowering.partitioners)), None)
    if converter is None or job.lowering.obstacle:
        return diagnosis
    job, report = replace(job, target=job.target.in_simulation()), diagnosis.report
    known: dict[Any, _Origin | None] = {}
    trials = 0

    def traced(culprit: Culprit) -> Culprit:
        nonlocal trials
        if not culprit.is_delegated or culprit.introduced_in == "runtime":
            return culprit
        kind = culprit.method, pattern_of(culprit.module), culprit.ops, culprit.lowered_to
        if kind not in known and len(known) == _MOST_SEARCHES:
            return culprit
        if kind in known and len(culprit.modules) == 1:
            return _described(culprit, known[kind], job, report.failure is not None)
        parts = (
            smallest_failing_part(job, diagnosis, culprit, shielded=shielded, reach=_WIDEST_REACH)
            for shielded in (True, False)
        )
        if (part := next(filter(None, parts), None)) is None:
            known[kind] = None
            return culprit
        if kind not in known:
            search = _Search(job, part, converter)
            known[kind] = search.origin(is_imprecise=culprit.kind == "precision")
            trials += search.trials
        trials += part.tried
        return _described(_narrowed(culprit, part), known[kind], job, report.failure is not None)

    culprits = list(map(traced, report.culprits))
    report = replace(report, culprits=culprits, trials=trials)
    return replace(diagnosis, report=report)


def _narrowed(culprit: Culprit, part: FailingSubgraph) -> Culprit:
    """To the last of its layers that the fault needs: that one's inclusion breaks the model."""
    named = culprit_of(Stretch.of(part.last), culprit.kind)
    whole = culprit_of(Stretch.of(part.nodes), culprit.kind)
    return replace(
        culprit,
        **{name: getattr(named, name) for name in ("module", "module_class", "source", "nodes")},
        **{name: getattr(whole, name) for name in ("modules", "ops", "arguments")},
        needs=tuple(module for module in part.modules if module != named.module),
    )


def _described(culprit: Culprit, origin: _Origin | None, job: Job, crashes: bool) -> Culprit:
    if origin is None:
        return culprit
    who = f"{job.lowering.backend.title}'s converter"
    if culprit.kind != "precision" or origin.is_translation or origin.passes:
        culprit = replace(culprit, advice="")
    if not (origin.is_translation or origin.passes):
        problem = culprit.problem if crashes else in_narrow_floats(culprit, who)
        return with_advice(replace(culprit, kind="precision", computed_by=who, problem=problem))
    found = replace(
        culprit,
        kind="backend",
        computed_by=who,
        problem=culprit.problem if crashes else f"is computed wrongly by {who}",
        hazard="",
        introduced_in="pass" if origin.passes else "translation",
        introduced_by=next(iter(origin.passes), None),
        also_introduced_by=origin.passes[1:],
    )
    return with_advice(found)


class _Search:
    """A bisection over a converter's passes, on one failing subgraph."""

    def __init__(self, job: Job, part: FailingSubgraph, converter: Converter) -> None:
        self._job, self._part, self._converter = job, part, converter
        self.trials = 0

    def _state(self, change: Callable[[Sequence[Any]], Sequence[Any]]) -> _State:
        self.trials += 1
        self._job.progress(f"Searching the converter's passes (trial {self.trials})")
        trials, own = self._part.trials, self._part.outcome
        given = trials.lowering.partitioners
        changed = [with_specs(p, change) if converter_of(p) else p for p in given]
        varied = replace(trials, lowering=replace(trials.lowering, partitioners=changed))
        varied.arithmetic = trials.arithmetic  # All are held to the rounding of the first.
        varied.other_arithmetic = trials.other_arithmetic
        outcome = varied()
        if outcome.kind == "passed":
            return "unknown" if outcome.is_unknown else "right"
        # Some graphs need a pass in order to lower at all, so a crash must be the same one.
        is_same = outcome.kind == own.kind and (own.kind == "wrong" or outcome.gist == own.gist)
        return "wrong" if is_same else "unknown"

    def origin(self, *, is_imprecise: bool) -> _Origin | None:
        """A pass is named only if the whole pipeline without it is seen to be right."""
        converter = self._converter

        @functools.cache
        def state(passes: tuple[str, ...]) -> _State:
            return self._state(lambda specs: converter.with_passes(specs, passes))

        def first_wrong(passes: tuple[str, ...]) -> int:
            lengths = range(1, len(passes))
            return bisect.bisect_left(lengths, True, key=lambda n: state(passes[:n]) == "wrong")

        if is_imprecise and self._state(converter.in_fp32) == "right":
            return _Origin()
        if state(()) == "wrong":
            return _Origin(is_translation=True)
        own = next(filter(converter_of, self._part.trials.lowering.partitioners))
        passes, named = tuple(converter.passes(own.delegation_spec.compile_specs)), list[str]()
        for _ in range(_MOST_PASSES):
            if (guilty := passes[index := first_wrong(passes)]) == converter.narrowing_pass:
                return _Origin(passes=tuple(named)) if state(passes[:index]) == "right" else None
            named.append(guilty)
            if state(passes := tuple(name for name in passes if name != guilty)) != "wrong":
                return _Origin(passes=tuple(named)) if state(passes) == "right" else None
        return None
