"""Ready-made values for `metric=`. Higher is better, and calls are averaged."""

from ettap.eager.scores import cosine, kl, sqnr, top1

__all__ = ["cosine", "kl", "sqnr", "top1"]
