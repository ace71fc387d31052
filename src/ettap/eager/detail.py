"""What a reader wants to see of one row, in a few hundred numbers."""

import numpy
import torch
from torch import Tensor

from ettap.eager.metrics import as_real, is_finite, mismatches_at
from ettap.report.types import Detail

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
    return Detail(
        low=low,
        high=high,
        reference_counts=counts[0],
        actual_counts=counts[1],
        channel_axis=axis,
        channels_per_bar=per_bar,
        channel_errors=tuple(float(f"{error:.3g}") for error in bars.amax(1).tolist()),
        worst=mismatches_at(_worst(gap), reference=reference, actual=actual),
    )


def _sample(tensor: Tensor) -> Tensor:
    """Finite elements at an odd stride, so that no channel is favoured."""
    sample = tensor.reshape(-1)[:: (tensor.numel() // _MOST_SAMPLED) | 1].double()
    return sample if is_finite(sample) else sample[sample.isfinite()]


def _worst(gap: Tensor) -> list[tuple[int, ...]]:
    """The worst elements can only be in the worst rows, which spares sorting them all."""
    rows = gap.reshape(-1, gap.shape[-1] if gap.dim() else 1)
    chosen = rows.amax(1).topk(min(_MOST_WORST, len(rows))).indices
    errors, places = rows[chosen].flatten().topk(min(_MOST_WORST, rows.numel()))
    places, width = places[errors > 0], rows.shape[1]
    flat = chosen[places // width] * width + places % width
    return [tuple(map(int, numpy.unravel_index(place, gap.shape))) for place in flat.tolist()]
