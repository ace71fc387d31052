"""The evaluation of candidate mixes in PyTorch, each once, here or through an executor."""

import json
import math
import pickle
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import cloudpickle
from torch import Tensor

from ettap.errors import EttapError, first_line
from ettap.etrecord.inputs import Call
from ettap.fixing.fake_quantization import FakeQuantizedGraph, FakeQuantizer, Spot
from ettap.fixing.layout import PrecisionConfig, QuantizationLayout, QuantizationPoint
from ettap.measure.scoring import Part, Results, Score, Scorer
from ettap.search.journal import Journal
from ettap.search.outcome import Outcome

_RUINED = 100.0
"""The harm of outputs that are not even numbers."""
_BETWEEN_REPORTS = 16


def rounders_of(sites: Collection[QuantizationPoint]) -> dict[Spot, FakeQuantizer]:
    return {spot: site.rounder for site in sites for spot in site.spots}


@dataclass
class CandidateEvaluator:
    """Scores mixes of precisions, and measures the harm of each quantization point."""

    layout: QuantizationLayout
    scorer: Scorer
    probe: list[Call]
    """The few calls on which each site is tried alone."""
    journal: Journal
    progress: Callable[[str], None]
    executor: Executor | None = None
    width: int = 1
    _harms: dict[QuantizationPoint, float] = field(default_factory=dict)

    @cached_property
    def _expected(self) -> Results:
        return self.layout.network.start()(self.probe)

    def harms(self, sites: Sequence[QuantizationPoint]) -> list[float]:
        """The error that each makes in the outputs by itself, as a share of their energy."""
        new = [site for site in dict.fromkeys(sites) if site not in self._harms]
        step = len(new) if self.executor else _BETWEEN_REPORTS
        for start in range(0, len(new), step or 1):
            if len(new) >= _BETWEEN_REPORTS:
                self.progress(f"Trying each weight and activation alone: {len(new) - start} left")
            some = new[start : start + step]
            self._harms.update(zip(some, self.joint_harms([[s] for s in some]), strict=True))
        return [self._harms[site] for site in sites]

    def joint_harms(self, groups: Sequence[Collection[QuantizationPoint]]) -> list[float]:
        """The same of each group of sites together."""
        work = partial(_harm, self.layout.network, self.probe, self._expected)
        keys = ({f"{spot} {s.rounder}" for s in sites for spot in s.spots} for sites in groups)
        return self._once(work, list(zip(keys, map(rounders_of, groups), strict=True)))

    def scores(self, choices: Sequence[PrecisionConfig], part: Part) -> list[Score]:
        work = partial(_score, self.layout.network, self.scorer, part)
        tasks = [({part, *each.words()}, rounders_of(self.layout.sites(each))) for each in choices]
        return [Score(*found) for found in self._once(work, tasks)]

    def keep(self, key: set[str], result: Any) -> None:
        self.journal.add(key, Outcome("passed", json.dumps(result)))

    def _once(self, work: Callable[[Any], Any], tasks: list[tuple[set[str], Any]]) -> list[Any]:
        missing = [task for task in tasks if self.journal.get(task[0]) is None]
        if self.executor is None or len(missing) < 2:
            for key, given in missing:
                self.keep(key, work(given))
        else:
            shares = [
                missing[start :: self.width] for start in range(min(self.width, len(missing)))
            ]
            for share, results in zip(shares, _sent(self.executor, work, shares), strict=True):
                for (key, _), result in zip(share, results, strict=True):
                    self.keep(key, result)
        return [json.loads(found.message) for key, _ in tasks if (found := self.journal.get(key))]


def _sent(executor: Executor, work: Callable[[Any], Any], shares: list[Any]) -> Iterator[Any]:
    try:
        packs = [cloudpickle.dumps((work, [given for _, given in share])) for share in shares]
    except Exception as error:
        raise EttapError(
            f"The model or its data cannot be sent to a worker ({first_line(error)}). Leave out "
            "executor=."
        ) from error
    try:
        yield from (future.result() for future in [executor.submit(_unpacked, p) for p in packs])
    except EttapError:
        raise
    except Exception as error:
        raise EttapError(
            f"A worker was lost ({first_line(error)}). The finished trials are kept: start the "
            "search again to go on."
        ) from error


def _unpacked(pack: bytes) -> list[Any]:
    work, items = pickle.loads(pack)
    return list(map(work, items))


def _score(
    network: FakeQuantizedGraph, scorer: Scorer, part: Part, rounders: Mapping[Spot, FakeQuantizer]
) -> Score:
    return scorer.score(partial(network.start, rounders), part)


def _harm(
    network: FakeQuantizedGraph,
    calls: list[Call],
    expected: Results,
    rounders: Mapping[Spot, FakeQuantizer],
) -> float:
    try:
        actual = network.start(rounders)(calls)
    except (RuntimeError, IndexError):
        return _RUINED
    total = 0.0
    for wanted, got in zip(zip(*expected, strict=True), zip(*actual, strict=True), strict=True):
        pairs = [
            (a.float(), b.float())
            for a, b in zip(wanted, got, strict=True)
            if isinstance(a, Tensor)
        ]
        if any(a.shape != b.shape for a, b in pairs):
            return _RUINED
        noise = sum(float((a - b).where(a.isfinite(), 0).square().sum()) for a, b in pairs)
        total += noise / (sum(float(a.nan_to_num(0, 0, 0).square().sum()) for a, _ in pairs) or 1.0)
    return min(total, _RUINED) if math.isfinite(total) else _RUINED
