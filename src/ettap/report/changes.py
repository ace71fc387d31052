"""What has changed between two reports or two programs, and which changes are for the worse.

A gate must be quiet on noise, so each figure has an allowance: the user's threshold, and what
chance alone would move it by.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from ettap.report.inventory import Inventory
from ettap.report.report import Report
from ettap.report.types import ModelSummary, OutputCheck
from ettap.report.words import decibels, in_units, some_of

Change = Literal["worse", "better", "same", "added", "removed", "differs", "unknown"]
"""A figure "differs" if it is neither better nor worse, and is "unknown" if it has no match."""

_AS_GOOD_AS_EXACT_DB = 80.0
"""Near fp32's noise floor. Above it, one error is as good as another."""
_AS_GOOD_AS_FAITHFUL_DB = 20.0
"""Against a quantized model, where one tie that is broken otherwise costs any amount above it."""
_SIGMAS = 2.0
_SCORE_SHARE, _UNKNOWN_SCORE_SHARE = 0.01, 0.05
"""A score may always fall by the first share of itself; by the second, if its error is unknown."""
_LEAST_LACK = 1e-3
"""A cosine or a KL divergence this near to its best is as good as any."""
_SIZE_SHARE, _SIZE_BYTES = 0.05, 1024
"""A program may grow by the larger of these."""
_QUANTIZED = "the quantized model"


@dataclass(frozen=True)
class Figure:
    """One property of the whole model, before and after."""

    name: str
    """With what it is held against."""
    change: Change
    before: str = ""
    after: str = ""
    note: str = ""


@dataclass(frozen=True)
class LayerChange:
    """How one layer has changed from one report to the other."""

    method: str
    module: str
    change: Change
    before: float | None
    """Its worst SQNR: local, or against the float model if that is lower."""
    after: float | None
    note: str


def _by(loss: float, allowed: float) -> Change:
    return "worse" if loss > allowed else "better" if -loss > allowed else "same"


def _by_chance_db(report: Report) -> float:
    """How far two SQNRs of the same noise may be apart, if its outputs have few elements."""
    elements = min((each.elements for each in report.models.values()), default=0)
    return _SIGMAS * 10 / math.log(10) * math.sqrt(4 / elements) if elements else 0.0


def of_two_reports(
    old: Report, new: Report, threshold: float, max_drop: float | None
) -> tuple[list[Figure], list[LayerChange]]:
    score = _score(old, new, threshold, max_drop)
    outputs = _outputs(old, new, threshold, score)
    figures = [_verdict(old, new), *filter(None, [score]), outputs]
    figures += _of_the_model(old, new, score)
    costs = list(_of_the_program(old, new))
    is_mended = old.verdict == "faulty" != new.verdict
    figures += map(_as_a_price, costs) if is_mended else costs
    is_harmless = bool(old.loss and new.loss) and all(f.change != "worse" for f in figures[:3])
    earlier, later = _layers(old), _layers(new)
    layers = [
        _compared(key, earlier.get(key), later.get(key), threshold, is_mended, is_harmless)
        for key in earlier | later
    ]
    return figures, layers


def _as_a_price(figure: Figure) -> Figure:
    if figure.change != "worse":
        return figure
    return Figure(figure.name, "differs", figure.before, figure.after, "the price of the cure")


def _verdict(old: Report, new: Report) -> Figure:
    was, now = (report.verdict == "faulty" for report in (old, new))
    change = "differs" if was == now and old.verdict != new.verdict else _by(now - was, 0)
    if new.failure and not old.failure:
        return Figure("verdict", "worse", old.verdict, f"fails at {new.failure.stage}")
    return Figure("verdict", change, old.verdict, new.verdict)


def _score(old: Report, new: Report, threshold: float, max_drop: float | None) -> Figure | None:
    was, now = old.outputs, new.outputs
    if was.score is None and now.score is None:
        return _divergence(old, new, threshold)
    shown = _figure(was.score), _figure(now.score)
    metric = now.metric or was.metric
    against = "the float model" if new.loss else now.against
    name = f"score by {metric}" if metric else "score"
    name += f" against {against}" * (not metric.startswith("evaluate="))
    if was.score is None or now.score is None:
        change: Change = "added" if was.score is None else "unknown"
        return Figure(name, change, *shown, "only one report has a score")
    if was.metric and now.metric and was.metric != now.metric:
        return Figure(name, "unknown", *shown, f"the first is by {was.metric}")
    if metric == "sqnr" and now.score_error is None:
        threshold += _by_chance_db(new)
    allowed = _allowed_drop(was, now, threshold) if max_drop is None else max_drop
    drop = math.inf if math.isnan(now.score) else was.score - now.score
    if metric == "sqnr":
        drop = min(drop, _AS_GOOD_AS_EXACT_DB - now.score) if drop > 0 else drop
    return Figure(name, _by(drop, allowed), *shown, f"it may fall by {allowed:.2g}")


def _figure(score: float | None) -> str:
    return "" if score is None else f"{score:.5g}"


def _allowed_drop(was: OutputCheck, now: OutputCheck, threshold: float) -> float:
    assert was.score is not None
    chance = _SIGMAS * math.hypot(was.score_error or 0.0, now.score_error or 0.0)
    if now.metric == "sqnr":
        return max(chance, threshold)
    if now.metric in ("cosine", "kl"):  # What these lack of their best is the error's power.
        lack = max((now.metric == "cosine") - was.score, _LEAST_LACK)
        return max(chance, float(lack * (10 ** (threshold / 10) - 1)))
    is_known = was.score_error is not None and now.score_error is not None
    size = abs(was.score) if math.isfinite(was.score) else 0.0
    return max(chance, size * (_SCORE_SHARE if is_known else _UNKNOWN_SCORE_SHARE))


def _divergence(old: Report, new: Report, threshold: float) -> Figure | None:
    if not (old.language and new.language):
        return None
    was, now = (
        OutputCheck(0.0, score=-each.kl, metric="kl", score_error=each.kl_error)
        for each in (old.language, new.language)
    )
    allowed, name = _allowed_drop(was, now, threshold), f"KL divergence from {new.language.against}"
    change = _by(new.language.kl - old.language.kl, allowed)
    shown = _figure(old.language.kl), _figure(new.language.kl)
    return Figure(name, change, *shown, note=f"it may rise by {allowed:.2g}")


def _outputs(old: Report, new: Report, threshold: float, score: Figure | None) -> Figure:
    """Against the earliest form of the model that each report has."""
    (was, first), (now, second) = (
        (r.loss.sqnr, "the float model") if r.loss else (r.outputs.sqnr, r.outputs.against)
        for r in (old, new)
    )
    name, shown = f"outputs against {second}", (decibels(was), decibels(now))
    if (first == _QUANTIZED) != (second == _QUANTIZED):
        note = f"the first is against {first}; give both the float model as reference"
        return Figure(name, "unknown", *shown, note)
    if math.isnan(was) or math.isnan(now):
        return Figure(name, "same" if shown[0] == shown[1] else "differs", *shown)
    most = _AS_GOOD_AS_FAITHFUL_DB if second == _QUANTIZED else _AS_GOOD_AS_EXACT_DB
    allowed = threshold + _by_chance_db(new)
    if score and score.change in ("same", "better") and new.loss and old.loss:
        allowed += 2 * threshold  # One clipped input says less than a score over many.
    change = _by(min(was, most) - min(now, most), allowed)
    return Figure(name, change, *shown, f"they may lose {allowed:.1f} dB")


def _of_the_model(old: Report, new: Report, score: Figure | None) -> Iterator[Figure]:
    """A model that is itself another one is lowered rightly, and may be wrong all the same."""
    pairs = [(old.models[name], new.models[name]) for name in old.models if name in new.models]
    if gone := sorted(old.models.keys() - new.models.keys()) if new.models else []:
        yield Figure("methods", "worse", note=f"gone: {some_of(gone)}")
    changed = sorted(
        {
            name
            for was, now in pairs
            for name in was.weights.keys() & now.weights.keys()
            if was.weights[name] != now.weights[name]
        }
    )
    gaps = [(_distance(*pair), min(each.same_db for each in pair)) for pair in pairs]
    gap, least = min(gaps, key=lambda pair: pair[0] - pair[1], default=(math.nan, 0.0))
    is_scored = bool(score and "evaluate=" in score.name and score.change in ("same", "better"))
    if changed:
        is_blind = not is_scored and any(math.isnan(each) for each, _ in gaps)
        note = f"{some_of(changed)}" + ". Give both the same inputs" * is_blind
        yield Figure("the model's own weights", "unknown" if is_blind else "differs", note=note)
    if gap < least:
        note = f"{decibels(gap)} between the two in PyTorch, on the same inputs"
        yield Figure("the model's own outputs", "differs" if is_scored else "worse", note=note)


def _distance(old: ModelSummary, new: ModelSummary) -> float:
    """The SQNR between their worst outputs, about. NaN if they had other inputs."""
    if old.inputs != new.inputs:
        return math.nan
    if len(old.outputs) != len(new.outputs):
        return -math.inf
    shares = [
        math.dist(was, now) / (math.hypot(*was) or math.ulp(0))
        for was, now in zip(old.outputs, new.outputs, strict=True)
    ]
    return -20 * math.log10(worst) if (worst := max(shares, default=0.0)) else math.inf


def _of_the_program(old: Report, new: Report) -> Iterator[Figure]:
    if (was := old.program) and (now := new.program):
        portable = [each.layers - each.delegated for each in (was, now)]
        shares = [each.delegated / max(1, each.layers) for each in (was, now)]
        change = _by(portable[1] - portable[0], 0)
        change = change if change == _by(shares[0] - shares[1], 0) else "same"
        yield Figure(
            "layers delegated", change, *(f"{x.delegated} of {x.layers}" for x in (was, now))
        )
        if was.size and now.size:
            yield _size(was.size, now.size)


def _size(was: int, now: int) -> Figure:
    allowed = max(_SIZE_SHARE * was, _SIZE_BYTES)
    note = f"it may grow by {in_units(allowed)}"
    return Figure("size", _by(now - was, allowed), in_units(was), in_units(now), note)


@dataclass
class _Layer:
    """One module's figures in one report."""

    local: float = math.inf
    reference: float = math.inf
    at_fault: bool = False
    precisions: frozenset[str] = frozenset()
    is_delegated: bool = False

    @property
    def sqnr(self) -> float:
        return min(self.local, self.reference)


def _layers(report: Report) -> dict[tuple[str, str], _Layer]:
    layers: dict[tuple[str, str], _Layer] = {}
    for row in report.rows:
        layer = layers.setdefault((row.method, row.module), _Layer())
        layer.precisions |= {row.precision}
        layer.is_delegated |= row.computed_by != "portable"
        if row.status in ("ok", "wrong", "imprecise", "unjudged"):  # Errors of the layer's own.
            layer.local = min(layer.local, row.local_sqnr)
            if row.reference_sqnr is not None:
                layer.reference = min(layer.reference, row.reference_sqnr)
    for culprit in report.culprits:
        layer = layers.setdefault((culprit.method, culprit.module), _Layer())
        layer.at_fault = True
        if culprit.kind != "quantization":
            sqnr = -math.inf if math.isnan(culprit.local_sqnr) else culprit.local_sqnr
            layer.local = min(layer.local, sqnr)
    return layers


def _compared(
    key: tuple[str, str],
    old: _Layer | None,
    new: _Layer | None,
    threshold: float,
    is_mended: bool,
    is_harmless: bool,
) -> LayerChange:
    """`is_harmless` says that what quantization now loses does not show in the outputs."""
    change: Change
    note = ""
    if new and new.at_fault and not (old and old.at_fault):
        change, note = "worse", "now at fault"
    elif old is None or new is None:
        change = "added" if old is None else "removed"
    elif old.at_fault and not new.at_fault:
        change, note = "better", "no longer at fault"
    elif old.is_delegated and new.precisions and not new.is_delegated:
        change, note = "differs" if is_mended else "worse", "it has left the delegate"
    else:
        if old.precisions != new.precisions:
            note = ", then ".join(" / ".join(sorted(x.precisions)) for x in (old, new))
        counts = (x.sqnr if note or new.at_fault else x.reference for x in (old, new))
        was, now = (min(sqnr, _AS_GOOD_AS_EXACT_DB) for sqnr in counts)
        change = _by(was - now, threshold)
        if is_harmless and change == "worse" and not (note or new.at_fault):
            change, note = "differs", "the outputs do not show it"
    return LayerChange(*key, change, old.sqnr if old else None, new.sqnr if new else None, note)


def of_two_programs(old: Inventory, new: Inventory) -> list[Figure]:
    figures = []
    for name in dict.fromkeys((*old.signatures, *new.signatures)):
        was, now = (each.signatures.get(name, "") for each in (old, new))
        if was != now:
            note = "it is gone" if not now else "an app must call it otherwise" * bool(was)
            figures.append(Figure(f"method {name}", "worse" if was else "added", was, now, note))
    # What leaves a delegate becomes a kernel. One that is new to the model is no regression.
    has_left = _calculating(new.kernels) > _calculating(old.kernels) and (
        new.operators.total() < old.operators.total() or new.delegates != old.delegates
    )
    counts = {
        "delegates": (old.delegates, new.delegates),
        "operators outside the delegates": (old.kernels, new.kernels),
        "operators inside the delegates": (old.operators, new.operators),
        "data types inside the delegates": (old.dtypes, new.dtypes),
        "scales of the weights": (old.scales, new.scales),
    }
    for name, pair in counts.items():
        is_worse = has_left and bool(old.delegates) and pair[0] is old.kernels
        if pair[0] != pair[1]:
            shown = (_counted(each, *pair) for each in pair)
            figures.append(Figure(name, "worse" if is_worse else "differs", *shown))
    if old.weights and new.weights and (lost := len(old.weights - new.weights)):
        note = f"{lost} of the first's {len(old.weights)} are not in the second"
        figures.append(Figure("weights", "differs", note=note))
    return [*figures, _size(old.size, new.size)]


def _calculating(kernels: Counter[str]) -> int:
    plumbing = ("quantize", "choose_qparams", "executorch_prim::", "dim_order")
    return sum(n for name, n in kernels.items() if not any(part in name for part in plumbing))


def _counted(own: Counter[str], old: Mapping[str, int], new: Mapping[str, int]) -> str:
    """Only the names whose count has changed."""
    names = (name for name in sorted(own) if old.get(name) != new.get(name))
    return ", ".join(f"{own[name]} {name}" for name in names) or ("the rest" if own else "none")


def in_words(figures: list[Figure]) -> str:
    """For a sentence: those that are not the same."""

    def said(figure: Figure) -> str:
        sides = [side or "none" for side in (figure.before, figure.after)]
        return ", then ".join(sides) if figure.before or figure.after else figure.note

    return "; ".join(f"{each.name}: {said(each)}" for each in figures if each.change != "same")
