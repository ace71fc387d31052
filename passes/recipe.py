"""A quantizer's annotations with another recipe: weights by channel, or another observer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.fx import Node
from torchao.quantization.pt2e import (
    HistogramObserver,
    MinMaxObserver,
    ObserverBase,
    PerChannelMinMaxObserver,
)
from torchao.quantization.pt2e.quantizer import DerivedQuantizationSpec, QuantizationSpec

from ettap.passes.annotations import Annotations
from ettap.passes.graph.nodes import op_name

Observer = Literal["minmax", "histogram"]
OBSERVERS = {"minmax": MinMaxObserver, "histogram": HistogramObserver}
_WEIGHTED = ("linear", "conv1d", "conv2d", "conv3d")
"""Their weights start with the output channels."""


def by_channel(annotations: Annotations) -> dict[Node, Any]:
    """Each weight with one symmetric scale gets one for each output channel. Its bias follows."""
    found = dict(annotations)
    for node, own in annotations.items():
        specs = dict(own.input_qspec_map or {})
        if op_name(node) not in _WEIGHTED or len(given := node.all_input_nodes) < 2:
            continue
        if not _is_observed(spec := specs.get(weight := given[1]), torch.per_tensor_symmetric):
            continue
        if weight.op != "get_attr":
            continue
        axis: Any = {"qscheme": torch.per_channel_symmetric, "ch_axis": 0}
        specs[weight] = replace(_observed_by(spec, PerChannelMinMaxObserver), **axis)
        if given[2:] and (bias := specs.get(given[2])) and bias.dtype == torch.int32:
            sources = [(given[0], node), (weight, node)]
            limits = bias.dtype, bias.quant_min, bias.quant_max
            specs[given[2]] = DerivedQuantizationSpec(sources, _bias_scales, *limits, **axis)
        found[node] = replace(own, input_qspec_map=specs)
    return found


def with_observer(annotations: Annotations, observer: Observer) -> dict[Node, Any]:
    """For each activation with a static 8-bit range."""

    def changed(value: Node, spec: Any) -> Any:
        is_static = _is_observed(spec, torch.per_tensor_affine, torch.per_tensor_symmetric)
        if not is_static or value.op == "get_attr" or spec.dtype.itemsize > 1:
            return spec
        is_so = isinstance(spec.observer_or_fake_quant_ctr(), OBSERVERS[observer])
        return spec if is_so else _observed_by(spec, OBSERVERS[observer])

    return {
        node: replace(
            own,
            input_qspec_map={n: changed(n, s) for n, s in (own.input_qspec_map or {}).items()},
            output_qspec=changed(node, own.output_qspec),
        )
        for node, own in annotations.items()
    }


def with_recipe(
    annotations: Annotations, per_channel: bool, observer: Observer | None
) -> dict[Node, Any]:
    found = by_channel(annotations) if per_channel else dict(annotations)
    return with_observer(found, observer) if observer else found


def _is_observed(spec: Any, *schemes: torch.qscheme) -> bool:
    """By a plain observer. A fake quantizer has been trained with, and stays."""
    is_static = isinstance(spec, QuantizationSpec) and not spec.is_dynamic
    is_of_a_scheme = is_static and spec.qscheme in schemes
    return is_of_a_scheme and isinstance(spec.observer_or_fake_quant_ctr(), ObserverBase)


def _observed_by(spec: Any, observer: Any) -> Any:
    least_scale = float(getattr(spec.observer_or_fake_quant_ctr(), "eps", 2**-23))
    return replace(spec, observer_or_fake_quant_ctr=observer.with_args(eps=least_scale))


def _bias_scales(observers: Sequence[Any]) -> tuple[Tensor, Tensor]:
    of_the_input, of_the_weight = (each.calculate_qparams()[0] for each in observers)
    scales = (of_the_input * of_the_weight).float()
    return scales, torch.zeros_like(scales, dtype=torch.int32)
