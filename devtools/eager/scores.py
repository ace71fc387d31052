"""Ready-made values for `metric=`. Each takes the model's outputs, and higher is better.

Their score is the mean over all calls. That of a metric of your own is its worst.
"""

from typing import Any

import torch
from torch import Tensor

from ettap._upstream import pytree
from ettap.devtools.eager.metrics import compare, tensor_pairs

_EXACT_DB = 200.0


def sqnr(reference: Any, actual: Any) -> float:
    """The signal-to-noise ratio of the worst output, in dB, and 200 if it is exact."""
    found = (compare(reference=one, actual=other).sqnr for one, other in _pairs(reference, actual))
    return min(_EXACT_DB, *found)


def cosine(reference: Any, actual: Any) -> float:
    """The cosine similarity of the worst output."""
    return min(compare(reference=a, actual=b).cosine for a, b in _pairs(reference, actual))


def top1(reference: Any, actual: Any) -> float:
    """The share of predictions on which the two agree, by the first output's logits."""
    one, other = _logits(reference, actual)
    return float(((one.argmax(-1) == other.argmax(-1)) & ~other.isnan().any(-1)).double().mean())


def kl(reference: Any, actual: Any) -> float:
    """Minus the mean KL divergence of the first output's softmax, in nats. It is 0 at best."""
    one, other = (logits.log_softmax(-1) for logits in _logits(reference, actual))
    return -float(torch.where(one > -torch.inf, one.exp() * (one - other), 0).sum(-1).mean())


READY_MADE = {metric.__name__: metric for metric in (sqnr, cosine, top1, kl)}


def _pairs(reference: Any, actual: Any) -> list[tuple[Tensor, Tensor]]:
    pairs = tensor_pairs(pytree.tree_leaves(reference), pytree.tree_leaves(actual))
    return [(one.detach(), other.detach()) for _, one, other in pairs]


def _logits(reference: Any, actual: Any) -> list[Tensor]:
    """The classes are last; in a map of four dimensions they are the channels."""
    return [x.float().movedim(1 if x.dim() == 4 else -1, -1) for x in _pairs(reference, actual)[0]]
