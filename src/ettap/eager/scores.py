"""Ready-made values for `metric=`. Each takes the model's outputs, and higher is better.

Their score is the mean over all calls. That of a metric of your own is its worst.
"""

import math
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor

from ettap._upstream import pytree
from ettap.eager.metrics import compare, tensor_pairs
from ettap.eager.predictions import (
    CLASSES_ONLY,
    READINGS,
    Reading,
    agreement,
    classes_last,
    closeness,
    readings_of,
)
from ettap.errors import EttapError

Metric = Callable[[Any, Any], float]

_EXACT_DB = 200.0


def sqnr(reference: Any, actual: Any) -> float:
    """The signal-to-noise ratio of the worst output, in dB, and 200 if it is exact."""
    found = (compare(reference=one, actual=other).sqnr for one, other in _pairs(reference, actual))
    return min(_EXACT_DB, *found)


def cosine(reference: Any, actual: Any) -> float:
    """The cosine similarity of the worst output."""
    pairs = _pairs(reference, actual)
    if all(one.numel() == 1 for one, _ in pairs):
        raise EttapError(
            "The output is a single number, whose cosine is 1 or -1 whatever its size. Use the "
            "metric sqnr, or top1 for a classifier."
        )
    return min(compare(reference=one, actual=other).cosine for one, other in pairs)


def top1(reference: Any, actual: Any) -> float:
    """The share of predictions on which the two agree, by the first output.

    That holds logits, probabilities or class ids. A single logit is a binary classifier's.
    """
    return _by_the_likeliest_reading(top1, reference, actual)


def kl(reference: Any, actual: Any) -> float:
    """Minus the mean KL divergence of the first output's classes, in nats. It is 0 at best.

    That holds logits or probabilities; a single one is a binary classifier's.
    """
    return _by_the_likeliest_reading(kl, reference, actual)


READY_MADE = {metric.__name__: metric for metric in (sqnr, cosine, top1, kl)}


def by_reading(metric: Metric, reference: Any, actual: Any) -> dict[Reading, float]:
    """One call's score, for each thing that its output may hold.

    A logit of 0.3 looks like a probability, so only all the calls together can tell which it is.
    """
    if metric not in (top1, kl):
        return {"logits": float(metric(reference, actual))}
    one, other = _pairs(reference, actual)[0]
    if one.shape != other.shape:
        return dict.fromkeys(READINGS, 0.0 if metric is top1 else -math.inf)
    score = agreement if metric is top1 else closeness
    one, other = classes_last(one), classes_last(other)
    return {reading: score(reading, one, other) for reading in readings_of(one, other)}


def chosen_reading(metric: Metric, possible: Collection[Reading]) -> Reading:
    reading = min(possible, key=READINGS.index)
    if reading in CLASSES_ONLY and metric is kl:
        raise EttapError(
            "The first output holds class ids, and kl needs logits or probabilities. Use the "
            "metric top1, or return the logits first."
        )
    return reading


def _by_the_likeliest_reading(metric: Metric, reference: Any, actual: Any) -> float:
    scores = by_reading(metric, reference, actual)
    return scores[chosen_reading(metric, scores)]


def _pairs(reference: Any, actual: Any) -> list[tuple[Tensor, Tensor]]:
    pairs = tensor_pairs(pytree.tree_leaves(reference), pytree.tree_leaves(actual))
    return [(one.detach(), other.detach()) for _, one, other in pairs]
