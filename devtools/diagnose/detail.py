"""What a reader wants to see of one row, in a few hundred numbers."""

import numpy
import torch
from torch import Tensor

from ettap.devtools.diagnose.metrics import as_real, is_finite, mismatches_at
from ettap.devtools.report.findings import Detail

_BINS = 24
_MOST_SAMPLED = 2**14
_MOST_BARS = 64
_MOST_WORST = 5


def detail_of(*, reference: Tensor, actual: Tensor, channel_axis: int) -> Detail | None:
    if reference.shape != actual.shape or not actual.numel() or actual.is_complex():
        return None
    expected, got = as_real(reference), as_real(actual)
    gap = (got - expected).abs_()
    if not is_finite(gap):
        agree = (expected == got) | (expected.isnan() & got.isnan())
        gap = gap.nan_to_num_(torch.inf, torch.inf).masked_fill_(agree, 0)
    axis = channel_axis % max(1, gap.dim())
    lines = torch.atleast_1d(gap).movedim(axis, 0)
    by_channel = lines.amax(tuple(range(1, lines.dim()))) if lines.dim() > 1 else lines
    per_bar = -(-len(by_channel) // _MOST_BARS)
    bars = torch.nn.functional.pad(by_channel, (0, -len(by_channel) % per_bar)).view(-1, per_bar)

    samples = [_sample(tensor) for tensor in (expected, got)]
    both = torch.cat(samples)
    low, high = map(float, both.aminmax()) if len(both) else (0.0, 0.0)
    counts = [tuple(sample.histc(_BINS, low, high).long().tolist()) for sample in samples]
    worst = [index if gap.dim() else () for index in _worst(lines, by_channel, axis)]
    return Detail(
        low=low,
        high=high,
        reference_counts=counts[0],
        actual_counts=counts[1],
        channel_axis=axis,
        channels_per_bar=per_bar,
        channel_errors=tuple(float(f"{error:.3g}") for error in bars.amax(1).tolist()),
        worst=mismatches_at(worst, reference=reference, actual=actual),
    )


def _sample(tensor: Tensor) -> Tensor:
    """Finite elements at an odd stride, so that no channel is favoured."""
    sample = tensor.reshape(-1)[:: (tensor.numel() // _MOST_SAMPLED) | 1].double()
    return sample if is_finite(sample) else sample[sample.isfinite()]


def _worst(lines: Tensor, by_channel: Tensor, axis: int) -> list[tuple[int, ...]]:
    """The worst elements can only be in the worst channels, which spares sorting them all."""
    channels = by_channel.topk(min(_MOST_WORST, len(by_channel))).indices
    chosen = lines[channels]
    errors, places = chosen.flatten().topk(min(_MOST_WORST, chosen.numel()))
    indices = zip(*numpy.unravel_index(places[errors > 0].numpy(), chosen.shape), strict=True)
    return [
        tuple(map(int, (*rest[:axis], channels[line], *rest[axis:]))) for line, *rest in indices
    ]
