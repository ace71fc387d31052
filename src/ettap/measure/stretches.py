"""The local error of one value, and how much of it rounding explains."""

import math
from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ettap.backends import Interior, backend_for
from ettap.eager.detail import detail_of
from ettap.eager.forced import ForcedCall
from ettap.eager.interpreter import HALF_DTYPES, Values, evaluate, interpret
from ettap.eager.metrics import (
    as_real,
    compare,
    exceeded,
    first_mismatches,
    in_steps,
    is_finite,
    norm,
    unequal,
)
from ettap.measure.evidence import Measurement
from ettap.measure.half_range import doublings, halvings, peak, reach
from ettap.measure.layers import InstructionMap, precision_of
from ettap.model.criteria import Tolerance
from ettap.noise import constants
from ettap.noise.constants import FP16_MAX, FP16_TINY
from ettap.noise.dropped_qdq import as_it_was_read
from ettap.noise.fused_qdq import FusedStretch
from ettap.noise.rounding import Rounding, coarsest
from ettap.passes.graph.nodes import is_quantization, op_name
from ettap.passes.graph.qparams import value_step
from ettap.passes.graph.stretches import CONVOLUTIONS, Stretch, computes
from ettap.report.types import Error, Row

_NOT_COMPARED = Error(*[math.nan] * 5)


@dataclass(frozen=True)
class Drift:
    """An observed value beside that of a run in PyTorch alone."""

    error: Error
    eager_is_finite: bool
    is_spoiled: bool
    """Whether it has NaN or Inf where PyTorch's is finite."""

    @staticmethod
    def of(*, reference: Tensor, actual: Tensor) -> "Drift":
        spoiled = not is_finite(actual) and (
            reference.shape != actual.shape or (~actual.isfinite() & reference.isfinite()).any()
        )
        error = compare(reference=reference, actual=actual)
        return Drift(error, is_finite(reference), bool(spoiled))


@dataclass(frozen=True)
class StretchMeter:
    """Measures the values of one call, one stretch at a time."""

    authors: InstructionMap
    rounding: Rounding
    call: ForcedCall
    index: int
    drifts: Mapping[Node, Drift]
    interiors: Mapping[str, Interior]
    tolerance: Tolerance | None = None
    skipped_taps: Set[str] = frozenset()
    aliases: Mapping[Node, str] = field(default_factory=dict)
    """The nodes that are observed under another's name, and are not measured again."""

    def name_of(self, node: Node) -> str:
        return self.aliases.get(node, node.name)

    def stretch(self, end: Node, skipped: Set[Node] = frozenset()) -> Stretch:
        nodes = self.call.stretch(end, skipped)
        return Stretch.of(nodes, self.authors.ignored, self.authors.tables)

    def fused(self, stretch: Stretch, actual: Tensor) -> FusedStretch | None:
        """None if PyTorch cannot run the stretch on the runtime's values."""
        values = self.call.run(stretch.nodes, self.rounding.evaluate)
        if values is None:
            return None
        values[stretch.end] = torch.as_tensor(values[stretch.end])
        return as_it_was_read(self.rounding, stretch.nodes, values, actual)

    def measure(self, stretch: Stretch, actual: Tensor) -> tuple[Measurement, Tensor | None]:
        """Also returns the value that `actual` was held against."""
        end, inner = stretch.end, self.interiors.get(stretch.end.name, Interior())
        seen = {"lowered_to": inner.operators, "hazard": inner.overflow or inner.underflow}
        suspect = replace(self.authors.suspect(stretch), call=self.index, **seen)  # type: ignore[arg-type]
        drift = self.drifts.get(end, Drift(_NOT_COMPARED, True, False))
        fused, float_type = self.fused(stretch, actual), torch.float32
        item = Measurement(
            end.name,
            tuple(self.name_of(node) for node in stretch.inputs if node in self.call.observed),
            math.nan,
            math.nan,
            suspect,
            main=stretch.main.name,
            is_unclear=stretch.has_several_layers(),
            eager_is_finite=drift.eager_is_finite,
        )
        runtime = self.authors.runtime_of(end)
        place = suspect.module, suspect.ops, suspect.source, runtime
        figures = tuple(actual.shape), self.index, "victim", _NOT_COMPARED, drift.error, math.nan
        row = Row(end.name, *place, precision_of(stretch, float_type), *figures)  # type: ignore[arg-type]
        row = replace(row, backend="" if runtime == "portable" else backend_for(runtime).title)
        if fused is None:
            return replace(item, row=row), None

        values = fused.values
        reference, step = values[end], value_step(end, values)
        float_type, local = (
            self.float_type(stretch, values),
            compare(reference=reference, actual=actual),
        )
        item, floor, where = self._explained(item, stretch, fused, actual, local, float_type)
        is_image = actual.dim() == 4 or op_name(stretch.main) in CONVOLUTIONS
        is_half = float_type == torch.float16 and end not in self.rounding.constants
        row = replace(
            row,
            precision=precision_of(stretch, float_type),
            local=in_steps(local, step),
            accumulated=in_steps(drift.error, step),
            noise_floor=floor,
            headroom=_headroom(actual, inner) if is_half and not inner.overflow else None,
            detail=detail_of(
                reference=reference, actual=actual, channel_axis=1 if is_image else -1
            ),
        )
        if is_half:
            if item.makes or where is not None or peak(actual) > FP16_MAX:
                count = self._halvings(stretch, values, with_sums=bool(item.makes))
                item = replace(item, overflows=bool(count or inner.overflow), scale_by=-count)
            if not item.scale_by:
                item = self._with_flushing(item, stretch, values, actual)
        if not item.is_doubtful and any(
            self.rounding.rounded_scales(n, values) for n in stretch.nodes
        ):
            # It is held to the backend's scales, but what they cost is its loss.
            intended = (self.call.run(stretch.nodes) or values)[end]
            if (loss := _loss(intended, reference, step)) > constants.MOST_FLOAT_LOSS:
                item, reference = replace(item, rounds_scales=True, loss=loss), intended
                local = compare(reference=intended, actual=actual)
        if where is None and item.loss > constants.MOST_FLOAT_LOSS:
            where = ~torch.isclose(actual, reference, constants.MOST_FLOAT_LOSS, 0, True)
        suspect = replace(
            suspect, local_sqnr=local.sqnr, **self.mismatches(where, reference, actual)
        )
        return replace(item, row=row, suspect=suspect), values[end]

    def is_compressed(self, stretch: Stretch) -> bool:
        """Whether it reads a weight that the converter may have quantized."""
        return any(
            self.rounding.of(node).weight_bits and source in self.rounding.constants
            for node in stretch.nodes
            for source in node.all_input_nodes
        )

    def mismatches(self, where: Tensor | None, reference: Tensor, actual: Tensor) -> dict[str, Any]:
        """Those fields of a culprit."""
        if where is None:
            return {}
        if self.tolerance is not None:
            where = exceeded(self.tolerance, reference=reference, actual=actual)
        first = first_mismatches(where, reference=reference, actual=actual)
        return {"mismatches": first, "mismatched_share": float(where.float().mean())}

    def float_type(self, stretch: Stretch, values: Values) -> torch.dtype:
        """The coarsest float type that the stretch's activations pass through."""
        return coarsest(
            self.rounding.float_type(stretch.main, value.dtype)
            for node in (stretch.end, *stretch.layers, *stretch.inputs)
            if isinstance(value := values[node], Tensor) and value.is_floating_point()
        )

    def _explained(
        self,
        item: Measurement,
        stretch: Stretch,
        fused: FusedStretch,
        actual: Tensor,
        local: Error,
        float_type: torch.dtype,
    ) -> tuple[Measurement, float, Tensor | None]:
        """Also returns the noise floor, and the mismatching elements."""
        values, reference = fused.values, fused.values[stretch.end]
        fed = [values[node] for node in stretch.inputs if not is_finite(values[node])]
        drifts = [drift for node in stretch.inputs if (drift := self.drifts.get(node))]
        is_quantized = any(
            is_quantization(n) for n in stretch.nodes if n not in self.rounding.constants
        )
        coarse = self._coarse(stretch, is_quantized or float_type in HALF_DTYPES)
        item = replace(
            item,
            # Whether thinned taps suffice must not hang on a processor's last bits.
            coarse=coarse if local.differing or coarse == "thinned" else None,
            excess=0.0,
            loss=0.0,
            is_float=not (is_quantized or self.is_compressed(stretch))
            and (actual.is_floating_point() or actual.is_complex()),
            makes=None if fed or is_finite(actual) else "NaN" if actual.isnan().any() else "Inf",
            fed_garbage=any(
                d.is_spoiled or (d.error.sqnr < constants.GARBAGE_DB and not is_finite(actual))
                for d in drifts
            ),
        )
        if not local.differing:
            return item, math.inf, None
        if any(_draws_random_numbers(node, values) for node in stretch.nodes):
            return replace(item, is_random=True), math.nan, None
        if reference.shape != actual.shape:
            return replace(item, excess=math.inf, loss=math.inf), math.nan, None

        found = fused.explain(actual, float_type)
        if (where := found.unexplained) is None:
            loss = _loss(reference, actual, value_step(stretch.end, values))
            item, where = replace(item, excess=found.excess, loss=loss), ~reference.isfinite()
            if not (where := where & unequal(reference, actual)).any():
                return item, found.noise_floor, None
        elif not _is_undefined(fed, reference[where], actual[where], float_type):
            loss = 10 ** (-local.sqnr / 20)
            item = replace(item, is_unclipped=fused.lacks_only_clipping(actual, where))
            return replace(item, excess=found.excess, loss=loss), found.noise_floor, where
        lacks_nan = bool((reference.isnan() & actual.isfinite()).any())
        return replace(item, is_disputed=True, lacks_nan=lacks_nan), found.noise_floor, where

    def _coarse(self, stretch: Stretch, is_below_fp32: bool) -> Any:
        is_thinned = any(node.name in self.skipped_taps for node in stretch.nodes[:-1])
        if is_below_fp32 and is_thinned and sum(map(computes, stretch.layers)) > 1:
            return "thinned"
        is_partitioned = self.authors.late_reads is not None
        return "fused" if is_partitioned and stretch.has_qdq_between_products else None

    def _halvings(self, stretch: Stretch, values: Values, *, with_sums: bool) -> int:
        """How often its numbers must be halved to fit fp16."""
        own = [node for node in stretch.nodes if node not in self.rounding.constants]
        given = (peak(values[node]) for node in stretch.inputs if node in self.call.observed)
        return halvings(max([reach(own, values, with_sums=with_sums), *given]))

    def _with_flushing(
        self, item: Measurement, stretch: Stretch, values: Values, actual: Tensor
    ) -> Measurement:
        """With how far to scale up, if its error is that of fp16 numbers which were flushed."""
        is_off = item.loss > 10 ** (-constants.LEAST_FLUSH_DB / 20)
        may_be_flushed = item.makes or (is_off and not item.is_doubtful)
        if not (may_be_flushed and any(map(self.rounding.flushes, stretch.nodes))):
            return item

        def flushing_below(tiny: float) -> Tensor:
            step = partial(self.rounding.evaluate_flushing, tiny=tiny)
            interpret(stretch.nodes, own := dict(values), step)
            return torch.as_tensor(own[stretch.end])

        # A division by a flushed number makes Inf, but only where that number was.
        if item.makes and (flushing_below(FP16_TINY).isfinite() & ~actual.isfinite()).any():
            return item
        sqnr = compare(reference=values[stretch.end], actual=actual).sqnr
        if (count := doublings(flushing_below, sqnr)) and item.makes:
            item = replace(item, excess=0.0, loss=math.inf, is_disputed=False)
        return replace(item, scale_by=count)


def _is_undefined(
    fed: list[Tensor], reference: Tensor, actual: Tensor, float_type: torch.dtype
) -> bool:
    """Kernels differ on NaN, on Inf less Inf, and on where exactly a type overflows."""
    if any(x.isnan().any() for x in fed) or (fed and not is_finite(actual)):
        return True
    if not reference.is_floating_point():
        return False
    largest = min(torch.finfo(reference.dtype).max, torch.finfo(float_type).max)
    return bool((actual.isinf() & (reference.abs() > largest / 2)).all())


def _loss(reference: Tensor, actual: Tensor, step: float | None) -> float:
    """To be off by the least step that the value can take, as its reference may be, is no loss."""
    if step is None and not (reference.is_floating_point() or reference.is_complex()):
        return float((reference != actual).float().mean())
    expected = as_real(reference).nan_to_num(0, 0, 0)
    error = norm((as_real(actual) - as_real(reference)).nan_to_num_(0, 0, 0))
    least = step or torch.finfo(reference.dtype).tiny * torch.finfo(reference.dtype).eps
    if error <= least * math.sqrt(expected.numel()):
        return 0.0
    return error / size if (size := norm(expected)) else math.inf


def _headroom(value: Tensor, inner: Interior) -> float | None:
    """Only where an overflow is near. A mask is filled with the lowest finite value on purpose."""
    peaks = (peak(value), constants.NEAR_OVERFLOW), (inner.peak, constants.NEAR_INNER_OVERFLOW)
    near = (size for size, factor in peaks if FP16_MAX / factor < size < FP16_MAX * 0.999)
    return min((FP16_MAX / size for size in near), default=None)


def _draws_random_numbers(node: Node, values: Values) -> bool:
    """Attention and dropout carry the tag even when they draw nothing, so the node is tried."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    before = torch.get_rng_state()
    evaluate(node, values)
    return not torch.equal(before, torch.get_rng_state())
