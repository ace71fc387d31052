"""Random weights and inputs for a repro, so that it can be posted.

Of a real tensor only coarse facts enter them: its size to a power of two, its sign, the range of
its integers, and which of its elements are not finite. One whose elements are all alike stays.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from ettap import _upstream
from ettap.search.trial import Trials

Spread = Literal["typical", "full", "offset"]
_SPREADS: tuple[Spread, ...] = ("typical", "full", "typical", "offset", "full", "typical")


def randomized(trials: Trials) -> Iterator[Trials]:
    """Some faults need values as large as the real ones' largest, or a mean as far from zero."""
    for seed, spread in enumerate(_SPREADS):
        draw = partial(drawn_like, spread=spread, random=torch.Generator().manual_seed(seed))
        program = _upstream.copy_without_weights(trials.exported)
        for table in (program.state_dict, program.constants):
            table.update({name: draw(weight) for name, weight in table.items()})
        inputs = list(map(draw, trials.calls[0]))
        program.example_inputs = tuple(inputs), {}
        yield replace(trials, exported=program, calls=[inputs])


def drawn_like(real: Any, spread: Spread, random: torch.Generator) -> Any:
    if not isinstance(real, Tensor):
        return real
    if real.numel() < 1 or (real.numel() > 1 and (real == real.flatten()[0]).all()):
        return real.detach().clone()
    if real.is_floating_point():
        data = _floats_like(real.detach().double(), spread, random)
        data = data.clamp(-torch.finfo(real.dtype).max, torch.finfo(real.dtype).max)
        data = data.where(real.double().isfinite(), real.detach().double())
    elif real.is_complex():
        data = torch.randn(real.shape, dtype=real.dtype, generator=random)
    else:
        low, high = (int(end) for end in real.long().aminmax())
        data = torch.randint(low, high + 1, real.shape, generator=random)
    made = torch.empty_like(real, requires_grad=False).copy_(data)
    return torch.nn.Parameter(made, False) if isinstance(real, torch.nn.Parameter) else made


def _floats_like(real: Tensor, spread: Spread, random: torch.Generator) -> Tensor:
    def coarse(value: Tensor) -> Tensor:
        return value.sign() * 2 ** value.abs().log2().round()

    finite = real.nan_to_num(0, 0, 0)
    normal = torch.randn(real.shape, dtype=torch.float64, generator=random)
    if spread == "offset":
        return coarse(finite.mean()) + normal * coarse(finite.std(correction=0))
    uniform = torch.rand(real.shape, dtype=torch.float64, generator=random)
    if spread == "full":
        low, high = map(coarse, finite.aminmax())
        return low + uniform * (high - low)
    size = coarse(finite.square().mean().sqrt())
    return (uniform + 0.5) * size if (finite > 0).all() else normal * size  # A variance or a scale.
