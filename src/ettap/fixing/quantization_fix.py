"""The fix for a loss to quantization: a search in PyTorch, whose result is lowered and checked."""

import contextlib
import hashlib
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ettap._files import StrPath
from ettap.diagnosis.accuracy import language_scorer_of, on_the_target, scorer_of
from ettap.diagnosis.methods import diagnosed
from ettap.diagnosis.procedure import Diagnosis
from ettap.eager import scores
from ettap.errors import StageError
from ettap.etrecord.inputs import Call
from ettap.fixing.backend_fix import MendedMethod, fix_of_the_backend
from ettap.fixing.candidates import CandidateEvaluator, rounders_of
from ettap.fixing.cost import cost_in_float, cost_of
from ettap.fixing.layout import PrecisionConfig, QuantizationLayout, WeightLayout
from ettap.fixing.pasted_code import lines_for
from ettap.fixing.precision_search import PrecisionSearch
from ettap.fixing.pt2e_layout import Pt2eLayout
from ettap.jobs.job import Job
from ettap.judge import language
from ettap.judge.mended import with_failed_check
from ettap.measure.scoring import Part, Run, Scorer
from ettap.model.quantize import quantized
from ettap.model.schemes import Pt2eScheme, with_mix
from ettap.report.fix import Fix
from ettap.report.words import in_units
from ettap.search.journal import SearchDigests
from ettap.search.schedule import checked_executor, kept_journal
from ettap.targets.raw import digest_of

_ENOUGH_TO_HOLD_BACK = 30
"""Calls."""
_PROBE_ROWS = 8
_MOST_LOWERINGS = 3
_OTHER_SCALES = (
    "No mix of precisions was searched for: on the calibration that ettap saw, the quantizer gives "
    "other scales than the export has, so any mix would be of another model."
)
_NOT_WHEN_LOWERED = (
    f"{_MOST_LOWERINGS} mixes passed in PyTorch, and none once it was lowered and checked. Give "
    "the search more data, or set a higher target than you need."
)
_Lowerer = Callable[[PrecisionConfig], MendedMethod]
_ONE_TEXT = "No data was held back: the same text guided the search and checked it."


@dataclass(frozen=True)
class SearchOptions:
    """Where a search's trials run and are kept, and how large its program may be."""

    executor: Any = None
    workers: int | None = None
    journal: StrPath | None = None
    max_size: int | None = None


def fix_of_a_method(job: Job, first: Diagnosis, means: SearchOptions, room: float) -> MendedMethod:
    """`room` is how many bytes `max_size` lets this method add."""
    (name, method), predicted = job.only_method("fix"), first.report.language
    misses_its_target = job.criteria.fails(first.report.outputs.score)
    predicts_badly = bool(predicted and language.problems(predicted))
    has_a_goal = misses_its_target or predicts_badly or means.max_size
    if not (method.scheme and first.measured and has_a_goal and room >= 0):
        return fix_of_the_backend(job, first)
    if isinstance(method.scheme, Pt2eScheme) and not job.options.get("quantize"):
        job.progress("Calibrating again")
        if not method.scheme.reproduces(method.subject.exported):
            return _with(fix_of_the_backend(job, first), stopped=_OTHER_SCALES)
    part: Part
    if predicted and not (misses_its_target or (means.max_size and job.criteria.has_a_score)):
        scorer, part, said = language_scorer_of(job, name), "all", _ONE_TEXT
    else:
        scorer = scorer_of(job, name)
        if not job.criteria.has_a_score:
            scorer = replace(scorer, criteria=replace(job.criteria, metric=scores.sqnr))
        part, said = _split(scorer, has_state=bool(first.measured[name].graph.mutable))

    with _bench(job, scorer, part, means) as bench:
        search, attempts = PrecisionSearch(bench, part), itertools.count(1)

        def lowered(choice: PrecisionConfig) -> MendedMethod:
            mended = _lowered(job, first, bench.layout, choice)
            is_checked = part == "search"
            return _on_held_back_data(mended, scorer, next(attempts)) if is_checked else mended

        if means.max_size:
            mended = _within_the_budget(search, lowered, room, means.max_size)
        else:
            is_faithful = bool(first.report.loss and first.report.loss.is_faithful)
            mended = _good_enough(search, lowered, is_faithful=is_faithful)
    curve, fix = tuple(search.curve), mended.fix
    return _with(
        mended,
        curve=curve,
        held_back=fix.held_back or said,
        before=replace(first.report, curve=curve),
        after=replace(fix.after, curve=curve),
        cost_before=cost_of(job, first),
        cost_float=cost_in_float(job) if fix._file.mixes else None,
    )


def _with(mended: MendedMethod, **fields: Any) -> MendedMethod:
    return replace(mended, fix=replace(mended.fix, **fields))


def _is_lost_to_quantization(fix: Fix) -> bool:
    return (
        fix.has_failed
        and not fix.stopped
        and bool(fix.after.loss and fix.after.loss.is_faithful is not False)
    )


def _good_enough(search: PrecisionSearch, lowered: _Lowerer, *, is_faithful: bool) -> MendedMethod:
    """The cheapest mix that passes. If it fails once it is lowered, one with less harm follows."""
    choice, tried = search.best(), list[MendedMethod]()
    if choice == PrecisionConfig() and is_faithful:
        choice = search.best(below=choice)  # It passes in PyTorch, but only just.
    while choice is not None:
        tried.append(mended := lowered(choice))
        if not _is_lost_to_quantization(mended.fix):
            return mended
        if len(tried) == _MOST_LOWERINGS:
            return _with(mended, stopped=_NOT_WHEN_LOWERED)
        choice = search.best(below=choice)
    best = max(search.curve).score
    why = f"No mix of precisions is good enough. The best scores {best:.6g} in PyTorch."
    return _with(tried[-1] if tried else lowered(PrecisionConfig()), stopped=why)


def _within_the_budget(
    search: PrecisionSearch, lowered: _Lowerer, room: float, max_size: int
) -> MendedMethod:
    """Only a lowering tells the true size. If that is too large, the search gets less room."""
    for left in reversed(range(_MOST_LOWERINGS + 1)):
        choice = search.best_within(room) if left else PrecisionConfig()
        cost = (mended := lowered(choice)).fix.cost_after
        if not cost or cost.size <= max_size or choice == PrecisionConfig():
            break
        over = (cost.size - max_size) * 2 ** (_MOST_LOWERINGS - left)
        room = min(room, search.growth(choice)) - over
    if not (cost and _is_lost_to_quantization(mended.fix)):
        return mended
    why = (
        f"The target and max_size cannot both be met: this is the best within {in_units(max_size)}."
    )
    if search.passes(choice):
        why = f"{why} It passes only in PyTorch, on the data that guided the search."
    elif (enough := search.best()) is not None:
        size = cost.size + search.growth(enough) - search.growth(choice)
        why = f"{why} The target takes about {in_units(size)}."
    return _with(mended, stopped=why)


def _split(scorer: Scorer, *, has_state: bool) -> tuple[Part, str]:
    """Which data the search may see; and if that is all of it, why."""
    if len(loops := scorer.criteria.evaluate) == 1:
        return "all", (
            "No data was held back: evaluate= both guided the search and checked it. Pass a pair, "
            "whose second scores other data; on the command line, give --evaluate twice."
        )
    count = (
        0 if loops else sum(1 for _ in itertools.islice(scorer.pieces("all"), _ENOUGH_TO_HOLD_BACK))
    )
    if loops or (count == _ENOUGH_TO_HOLD_BACK and not has_state):
        return "search", ""
    why = f"that takes {_ENOUGH_TO_HOLD_BACK} calls, and you gave {count}"
    why = "the calls are one sequence" if has_state else why
    return "all", f"No data was held back: {why}. The score may be lower on other data."


def _probe(scorer: Scorer, part: Part) -> list[Call]:
    """The first few calls of the data that counts."""
    calls: list[Call] = []

    def is_enough() -> bool:
        firsts = (
            next((x for x in call if isinstance(x, Tensor) and x.dim()), [0]) for call in calls
        )
        return sum(map(len, firsts)) >= _PROBE_ROWS

    def spying() -> Run:
        run = scorer.reference()

        def spy(given: list[Call]) -> Any:
            for call in given:
                calls.append(call)
                if is_enough():
                    raise _Enough
            return run(given)

        return spy

    with contextlib.suppress(_Enough):
        scorer.score(spying, part)
    return calls or scorer.calls[:_PROBE_ROWS]


class _Enough(BaseException):
    """Stops the user's loop once it has given enough calls. No `except Exception` catches it."""


@contextlib.contextmanager
def _bench(
    job: Job, scorer: Scorer, part: Part, means: SearchOptions
) -> Iterator[CandidateEvaluator]:
    method, probe = job.only_method("fix")[1], _probe(scorer, part)
    is_its_own = job.options.get("reference") is None
    assert method.scheme is not None
    if isinstance(method.scheme, Pt2eScheme):
        layout: QuantizationLayout = Pt2eLayout(method.scheme, probe)
    else:
        known = method.float_model if is_its_own else None
        layout = WeightLayout(method.scheme, known or method.scheme.export(method.scheme.module))
    if is_its_own:  # The same model, quicker, and fit to be sent.
        scorer = replace(scorer, reference=layout.network.start)
    # The user's loop cannot be looked into, so it is known by what it says of the first candidate.
    sites = layout.sites(PrecisionConfig())
    own = scorer.score(lambda: layout.network.start(rounders_of(sites)), part)
    tensors = [x for x in layout.network.attributes if isinstance(x, Tensor)]
    facts = (
        own,
        scorer.criteria.float_score,
        sorted(layout.layers),
        *map(digest_of, (tensors, *probe)),
    )
    search = SearchDigests(hashlib.sha256(repr(facts).encode()).hexdigest())
    executor, width = checked_executor(means.executor, means.workers)
    place = means.journal or job.options.get("cache", True)
    with kept_journal(place, search, math.inf) as journal:
        bench = CandidateEvaluator(
            layout, scorer, probe, journal, job.progress, executor, width if executor else 1
        )
        bench.keep({part}, own)
        yield bench


def _lowered(
    job: Job, first: Diagnosis, layout: QuantizationLayout, choice: PrecisionConfig
) -> MendedMethod:
    if choice == PrecisionConfig():
        return fix_of_the_backend(job, first)
    (name, method), mix = job.only_method("fix"), layout.mix(choice)
    scheme = method.scheme
    assert scheme is not None
    job.progress("Quantizing with the chosen mix")
    subject = quantized(method.subject, scheme, mix)
    given = subject if method.given is method.subject else method.given
    try:
        lowering = job.lowering.for_another(subject.exported)
    except StageError as error:
        why = f"The mix that the search chose does not lower ({error.said.strip()})."
        return _with(fix_of_the_backend(job, first, []), stopped=why)
    job = replace(
        job, methods={name: replace(method, given=given, subject=subject)}, lowering=lowering
    )
    mended = fix_of_the_backend(job, diagnosed(job))

    def modules(layers: frozenset[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(m for layer, m in layout.layers.items() if layer in layers))

    fix = replace(
        mended.fix,
        quantizer=with_mix(scheme.quantizer(), mix, scheme.backend)
        if isinstance(scheme, Pt2eScheme)
        else None,
        in_float=modules(choice.in_float),
        finer=modules(choice.finer),
        ranges=mix.ranges,
        recipe=mix.recipe,
        code=lines_for(scheme, mix, mended.fix.code),
        _file=replace(mended.fix._file, mixes=(scheme.stored(mix),)),
    )
    return replace(mended, fix=fix)


def _on_held_back_data(mended: MendedMethod, scorer: Scorer, lowerings: int) -> MendedMethod:
    job, fix, criteria = mended.job, mended.fix, mended.job.criteria
    if fix.program is None or mended.graph is None:
        return mended
    job.progress("Scoring the lowered program on the data that was held back")
    if criteria.evaluate and criteria.max_drop is not None:
        own = scorer.score(scorer.reference, "held back").value
        criteria = replace(criteria, min_score=own - criteria.max_drop)
    with on_the_target(job, job.only_method("fix")[0], fix.program, mended.graph) as start:
        score = scorer.score(start, "held back")
    data = f"{score.calls} calls" if score.calls else "data"
    said = (
        f"On {data} that the search has not seen, the lowered program scores {score.value:.4g}"
        + ("." if criteria.min_score is None else f"; {criteria.min_score:.4g} passes.")
    ) + f" It is try {lowerings} on that data." * (lowerings > 1)
    if criteria.fails(score.value):
        after = with_failed_check(fix.after, said)
        fix = replace(fix, verified=False, after=after, program=None)
    return replace(mended, fix=replace(fix, held_back=said))
