"""The cheapest mix of precisions that is good enough.

Each place where a value is rounded is tried alone, with all else in float, so no fault hides behind
another. Errors add in squares, which predicts the harm of any mix without a run. A path takes the
cure with the most gain for its cost, again and again. The user's score only says where to stop on
it, and which cures can be dropped again.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache

from ettap.fixing.candidates import CandidateEvaluator
from ettap.fixing.fake_quantization import QuantizedWeight
from ettap.fixing.layout import PrecisionConfig, QuantizationPoint
from ettap.measure.scoring import Part
from ettap.report.types import Step

_TOLL = {"range": 0.25, "finer": 1.0, "float": 2.0}
_TOLL_SHARE = 1e-3
"""A cure costs the bytes that it adds, and for its time so many times this share of the model."""
_SITES_CONSIDERED = 4
_STRIDE = 2.0
"""The path is scored wherever the predicted harm has fallen by this factor."""
_MOST_DROPS_REFUSED = 8
_ENOUGH_FOR_A_MARGIN, _MARGIN = 20, 2.0
"""A mean over that many calls must pass by so many standard errors, to hold on other data too."""


@dataclass(frozen=True)
class _Point:
    """A candidate that the search has reached."""

    choice: PrecisionConfig
    sites: tuple[QuantizationPoint, ...]
    harm: float
    size: int


class PrecisionSearch:
    """The search for the cheapest mix of precisions whose score passes."""

    def __init__(
        self, bench: CandidateEvaluator, part: Part, progress: Callable[[str], None]
    ) -> None:
        self._bench, self._layout, self._part, self._progress = bench, bench.layout, part, progress
        self._scores: dict[PrecisionConfig, float] = {}
        """Less their margin."""
        self._criteria = bench.scorer.criteria
        self._point = cache(self._new_point)
        progress("Trying each weight and activation alone")
        self._path = [self._point(PrecisionConfig())]
        self._toll = _TOLL_SHARE * self._path[0].size or 1.0
        self.curve: list[Step] = []
        self.chosen = PrecisionConfig()

    def _new_point(self, choice: PrecisionConfig) -> _Point:
        sites = self._layout.sites(choice)
        return _Point(choice, tuple(sites), sum(self._bench.harms(sites)), self._layout.size(sites))

    def _cost(self, point: _Point) -> float:
        choice = point.choice
        counts = {"range": choice.ranges, "finer": choice.finer, "float": choice.in_float}
        return point.size + self._toll * sum(_TOLL[how] * len(x) for how, x in counts.items())

    def _cures(self, choice: PrecisionConfig, site: QuantizationPoint) -> Iterator[PrecisionConfig]:
        """A value stays rounded while its writer or any reader asks for that."""
        able = self._layout.can_be_finer
        if all(value not in site.group for value, _ in choice.ranges):
            for limits in self._layout.ranges_for(site.group) if site.group else ():
                yield replace(choice, ranges=choice.ranges | {(site.group[0], limits)})
        sets = [site.owners]
        if len(site.group) > 1:
            sharing = (
                each.owners for each in self._point(choice).sites if each.group == site.group
            )
            together = frozenset[str]().union(*sharing)
            sets += [together, *(frozenset([owner]) for owner in sorted(together))]
        for layers in dict.fromkeys(sets):
            if finer := layers & able - choice.finer:
                yield replace(choice, finer=choice.finer | finer).with_float(layers - able)
            yield choice.with_float(layers)

    def _next(self, point: _Point) -> _Point | None:
        able = self._layout.can_be_finer - point.choice.finer

        def worth(site: QuantizationPoint, harm: float) -> float:
            rounder = site.rounder
            grows = (
                rounder.value.nbytes - rounder.size if isinstance(rounder, QuantizedWeight) else 0
            )
            return harm / (self._toll + grows / (4 if site.owners <= able else 1))

        def gain(other: _Point) -> float:
            return (point.harm - other.harm) / max(
                self._cost(other) - self._cost(point), self._toll / 8
            )

        pairs = zip(point.sites, self._bench.harms(point.sites), strict=True)
        order = sorted(((s, harm) for s, harm in pairs if s.owners), key=lambda p: -worth(*p))
        for start in range(0, len(order), _SITES_CONSIDERED):
            some = order[start : start + _SITES_CONSIDERED]
            cures = dict.fromkeys(c for site, _ in some for c in self._cures(point.choice, site))
            if gain(best := max(map(self._point, cures), key=gain)) > 0:
                return best
        # What is left does no harm alone. It may together, and is dropped again if not.
        whole = point.choice.with_float(frozenset(self._layout.layers))
        return None if whole == point.choice else self._point(whole)

    def _passes(self, *points: _Point) -> list[bool]:
        new = [point for point in points if point.choice not in self._scores]
        for point, score in zip(
            new, self._bench.scores([p.choice for p in new], self._part), strict=True
        ):
            choice = point.choice
            margin = _MARGIN * score.error if score.calls >= _ENOUGH_FOR_A_MARGIN else 0.0
            self._scores[choice] = score.value - margin
            self.curve.append(Step(score.value, point.size))
            self._progress(
                f"Candidate {len(self.curve)} scores {score.value:.4g} at {point.size / 2**20:.2f} "
                f"MiB: {len(choice.ranges)} new range(s), {len(choice.finer)} finer and "
                f"{len(choice.in_float)} float layer(s)"
            )
        return [not self._criteria.fails(self._scores[point.choice]) for point in points]

    def _stride_from(self, index: int) -> int | None:
        """The next place to score. None at the end of the path."""
        goal, at = self._path[index].harm / _STRIDE, index
        while at == index or self._path[at].harm > goal:
            if at + 1 == len(self._path):
                if (following := self._next(self._path[at])) is None:
                    break
                self._path.append(following)
            at += 1
        return None if at == index else at

    def best(self, *, below: PrecisionConfig | None = None) -> PrecisionConfig | None:
        """With clearly less harm than `below`, which has failed another test. None if all fail."""
        most = math.inf if below is None else self._point(below).harm / math.sqrt(_STRIDE)

        def are_good(*indices: int) -> list[bool]:
            points = [self._path[i] for i in indices]
            self._passes(*(point for point in points if point.harm <= most))
            return [point.harm <= most and self._passes(point)[0] for point in points]

        bad, good, ahead = -1, None, [0]
        while good is None:
            while len(ahead) < self._bench.width and (at := self._stride_from(ahead[-1])):
                ahead.append(at)
            good = next((i for i, ok in zip(ahead, are_good(*ahead), strict=True) if ok), None)
            bad = max((i for i in ahead if good is None or i < good), default=bad)
            if good is None and not (ahead := list(filter(None, [self._stride_from(bad)]))):
                return None
        while good - bad > 1:
            middle = (good + bad) // 2
            bad, good = (bad, middle) if are_good(middle)[0] else (middle, good)
        failing = self._path[bad].harm if bad >= 0 else math.inf
        self.chosen = self._pared_down(self._path[good], most, failing).choice
        return self.chosen

    def _pared_down(self, point: _Point, most: float, failing: float) -> _Point:
        """Only what is predicted to stay below a harm that has failed is worth a score.

        That does not hold if the path had to give up on its predictions, or while the score has
        much to spare: a metric may not weigh errors as the prediction does.
        """
        refused: set[frozenset[str]] = set()
        if not point.sites:
            failing = math.inf
        while len(refused) < _MOST_DROPS_REFUSED:
            limit = most if self._has_much_to_spare(point) else min(most, failing)
            hopeful = [
                each
                for each in map(self._point, self._lighter(point.choice))
                if each.harm <= limit and self._cost(each) < self._cost(point)
                if _undone(point, each) not in refused
            ]
            if not hopeful:
                break
            best = min(
                hopeful, key=lambda p: (p.harm - point.harm) / (self._cost(point) - self._cost(p))
            )
            if best.sites == point.sites:
                self._scores.setdefault(best.choice, self._scores[point.choice])
            if self._passes(best)[0]:
                point = best
            else:
                refused.add(_undone(point, best))
        return point

    def _has_much_to_spare(self, point: _Point) -> bool:
        best, least = self._criteria.float_score, self._criteria.min_score
        return best is None or least is None or self._scores[point.choice] > (best + least) / 2

    def _lighter(self, choice: PrecisionConfig) -> Iterator[PrecisionConfig]:
        for layer in sorted(choice.in_float):
            yield (dropped := replace(choice, in_float=choice.in_float - {layer}))
            if layer in self._layout.can_be_finer:
                yield replace(dropped, finer=choice.finer | {layer})
        yield from (replace(choice, finer=choice.finer - {x}) for x in sorted(choice.finer))
        yield from (replace(choice, ranges=choice.ranges - {x}) for x in sorted(choice.ranges))


def _undone(point: _Point, lighter: _Point) -> frozenset[str]:
    return frozenset(point.choice.words() ^ lighter.choice.words())
