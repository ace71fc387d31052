"""The cheapest mix of precisions that is good enough, or the best that is small enough.

Each place where a value is rounded is tried alone, with all else in float, so no fault hides behind
another. Errors add in squares, which predicts the harm of any mix without a run. A path first takes
the switches of the recipe that help, and then the cure with the most gain for its cost, again and
again. The user's score only says where to stop on it, and which cures can be dropped again.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from ettap.fixing.candidates import CandidateEvaluator
from ettap.fixing.fake_quantization import QuantizedWeight
from ettap.fixing.layout import PrecisionConfig, QuantizationPoint
from ettap.measure.scoring import Part
from ettap.report.fix_file import Recipe
from ettap.report.types import Step
from ettap.report.words import in_units

_TOLL = {"switch": 0.125, "range": 0.25, "finer": 1.0, "float": 2.0}
_TOLL_SHARE = 1e-3
"""A cure costs the bytes that it adds, and for its time so many times this share of the model."""
_SITES_CONSIDERED = 4
_WORTH_A_SWITCH = 0.8
"""A switch must leave at most this share of the error of the values that it changes."""
_NEGLIGIBLE = 1e-3
"""Under a budget, a site that does a smaller share of the harm is left as it is."""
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

    def __init__(self, bench: CandidateEvaluator, part: Part) -> None:
        self._bench, self._layout, self._part = bench, bench.layout, part
        self._scores: dict[PrecisionConfig, float] = {}
        """Less their margin."""
        self._criteria = bench.scorer.criteria
        self._point, self._switches = cache(self._new_point), self._layout.switches()
        self._helps = cache(self._does_help)
        self._path = [self._point(PrecisionConfig())]
        self._toll = _TOLL_SHARE * self._path[0].size or 1.0
        self.curve: list[Step] = []
        self.chosen = PrecisionConfig()

    def growth(self, choice: PrecisionConfig) -> int:
        """How many bytes it adds to the weights."""
        return self._point(choice).size - self._path[0].size

    def _new_point(self, choice: PrecisionConfig) -> _Point:
        sites = self._layout.sites(choice)
        return _Point(choice, tuple(sites), sum(self._bench.harms(sites)), self._layout.size(sites))

    def _cost(self, point: _Point) -> float:
        choice = point.choice
        counts = {"range": choice.ranges, "finer": choice.finer, "float": choice.in_float}
        tolls = sum(_TOLL[how] * len(x) for how, x in counts.items())
        return point.size + self._toll * (tolls + _TOLL["switch"] * len(choice.switches))

    def _does_help(self, before: PrecisionConfig, after: PrecisionConfig) -> bool:
        """Only the values that the switch changes are rounded, so that no other error hides it."""
        self._bench.progress(f"Trying the recipe with {after.switches}")
        old, new = (set(self._layout.sites(choice)) for choice in (before, after))
        was, now = self._bench.joint_harms([old - new, new - old])
        return now < _WORTH_A_SWITCH * was

    def _switched(self, choice: PrecisionConfig) -> Iterator[PrecisionConfig]:
        """While no layer has been changed: with each further switch of the recipe that helps."""
        taken = [
            i for i, switch in enumerate(self._switches) if choice.switched(**switch) == choice
        ]
        if choice == PrecisionConfig(recipe=choice.recipe):
            left = (choice.switched(**s) for s in self._switches[max(taken, default=-1) + 1 :])
            yield from (other for other in left if self._helps(choice, other))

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

    def _next(
        self, point: _Point, most: float = math.inf, spent: set[QuantizationPoint] | None = None
    ) -> _Point | None:
        """It stays within the size `most`. `spent` gathers the sites that no cure helps."""
        spent = set() if spent is None else spent
        able = self._layout.can_be_finer - point.choice.finer
        for other in map(self._point, self._switched(point.choice)):
            if other.size <= most:
                return other

        def grows(site: QuantizationPoint) -> float:
            """About how much, by its cheapest cure."""
            if not isinstance(weight := site.rounder, QuantizedWeight):
                return 0
            return (weight.value.nbytes - weight.size) / (8 if site.owners <= able else 1)

        def worth(site: QuantizationPoint, harm: float) -> float:
            return harm / (self._toll + grows(site) * (2 if site.owners <= able else 1))

        def is_open(site: QuantizationPoint, harm: float) -> bool:
            is_in_reach = point.size + grows(site) <= most and harm > _NEGLIGIBLE * point.harm
            return bool(site.owners) and (most == math.inf or is_in_reach) and site not in spent

        def gain(other: _Point) -> float:
            return (point.harm - other.harm) / max(
                self._cost(other) - self._cost(point), self._toll / 8
            )

        pairs = zip(point.sites, self._bench.harms(point.sites), strict=True)
        order = sorted(
            ((s, harm) for s, harm in pairs if is_open(s, harm)), key=lambda p: -worth(*p)
        )
        for start in range(0, len(order), _SITES_CONSIDERED):
            some = order[start : start + _SITES_CONSIDERED]
            cures = dict.fromkeys(c for site, _ in some for c in self._cures(point.choice, site))
            fitting = (each for each in map(self._point, cures) if each.size <= most)
            if (best := max(fitting, key=gain, default=None)) and gain(best) > 0:
                return best
            spent.update(site for site, _ in some)
        # What is left does no harm alone. It may together, and is dropped again if not.
        whole = self._point(point.choice.with_float(frozenset(self._layout.layers)))
        return None if whole.choice == point.choice or whole.size > most else whole

    def _passes(self, *points: _Point) -> list[bool]:
        new = [point for point in points if point.choice not in self._scores]
        for point, score in zip(
            new, self._bench.scores([p.choice for p in new], self._part), strict=True
        ):
            choice = point.choice
            margin = _MARGIN * (score.error or 0.0) if score.calls >= _ENOUGH_FOR_A_MARGIN else 0.0
            self._scores[choice] = score.value - margin
            self.curve.append(Step(score.value, point.size))
            least, left = self._criteria.min_score, self._layout.layers.keys() - choice.in_float
            self._bench.progress(
                f"Candidate {len(self.curve)} scores {score.value:.4g} at {in_units(point.size)}; "
                f"best so far {max(self.curve).score:.4g}"
                + (f" of the {least:.4g} that passes" if least is not None else "")
                + f"; {len(left)} of {len(self._layout.layers)} layers are left quantized"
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

    def best_within(self, growth: float) -> PrecisionConfig:
        """Of the mixes that add no more bytes than that: the one that scores best."""
        start, spent = self._path[0], set[QuantizationPoint]()
        scored = [point := start]
        whole = self._point(PrecisionConfig(frozenset(self._layout.layers)))
        if whole.size <= (most := start.size + growth):
            point = whole
        while point is not whole and (following := self._next(point, most, spent)):
            if (point := following).harm < scored[-1].harm / _STRIDE:
                scored.append(point)
            self._bench.progress(
                f"Step {len(point.choice.words())}: {_in_db(point.harm):.1f} dB predicted; "
                f"{in_units(most - point.size)} of the budget left"
            )
        self._passes(*(scored := list(dict.fromkeys([*scored, point]))))
        self.chosen = max(scored, key=lambda p: (self._scores[p.choice], -p.harm)).choice
        return self.chosen

    def passes(self, choice: PrecisionConfig) -> bool:
        return self._passes(self._point(choice))[0]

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
        yield from (choice.switched(**{x: getattr(Recipe(), x)}) for x in choice.switches)


def _in_db(harm: float) -> float:
    return -10 * math.log10(harm) if harm else math.inf


def _undone(point: _Point, lighter: _Point) -> frozenset[str]:
    return frozenset(point.choice.words() ^ lighter.choice.words())
