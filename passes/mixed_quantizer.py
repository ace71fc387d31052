"""Any PT2E quantizer, with another recipe, another quantizer for some layers, or given ranges."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import MinMaxObserver
from torchao.quantization.pt2e.quantizer import Quantizer

from ettap.errors import EttapError
from ettap.passes.annotations import mixed, put_on, taken_from
from ettap.passes.excluding_quantizer import QuantizerWrapper
from ettap.passes.graph.nodes import is_call
from ettap.passes.recipe import OBSERVERS, Observer, with_recipe
from ettap.passes.selectors import Predicate, Selector, as_selector

__all__ = ["MixedQuantizer"]


class MixedQuantizer(QuantizerWrapper):
    """Quantize as `inner` does, with exceptions.

    Args:
        per_channel: Give the weights of linear and convolution layers a scale for each channel.
        observer: "minmax" or "histogram": what finds the ranges of 8-bit activations.
        finer: The quantizer for the `layers`, such as a dynamic one or one with 16 bits.
        ranges: By the name of a node: the least and the greatest value that its result is to hold,
            whatever calibration sees. Values that share its scale get that range too.
    """

    def __init__(
        self,
        inner: Quantizer,
        *,
        per_channel: bool = False,
        observer: Observer | None = None,
        finer: Quantizer | None = None,
        layers: Selector | Predicate | None = None,
        ranges: Mapping[str, tuple[float, float]] | None = None,
    ) -> None:
        super().__init__(inner)
        if (finer is None) != (layers is None):
            raise EttapError("MixedQuantizer takes finer= and layers= together.")
        if observer not in (None, *OBSERVERS):
            raise EttapError(f"observer= is {' or '.join(map(repr, OBSERVERS))}; got {observer!r}.")
        self.per_channel, self.observer = per_channel, observer
        self.finer, self.ranges = finer, dict(ranges or {})
        self.layers = None if layers is None else as_selector(layers)

    def annotate(self, model: GraphModule) -> GraphModule:
        model = super().annotate(model)
        if unknown := self.ranges.keys() - {node.name for node in model.graph.nodes}:
            raise EttapError(f"There is no node {min(unknown)!r} to give a range. Check ranges=.")
        own = with_recipe(taken_from(model), self.per_channel, self.observer)
        if self.finer is None or self.layers is None:
            return put_on(model, own)
        other = taken_from(self.finer.annotate(model) or model)
        chosen = self.layers.select(list(filter(is_call, model.graph.nodes))).nodes
        return put_on(model, mixed(own, other, chosen))

    def prepare_obs_or_fq_callback(self, model: GraphModule, observers: dict[Any, Any]) -> None:
        super().prepare_obs_or_fq_callback(model, observers)
        fixed = {
            id(observer): with_range(observer, *self.ranges[name])
            for key, observer in reversed(observers.items())
            if (name := value_of(key).name) in self.ranges and has_a_range(observer)
        }
        replace_observers(observers, fixed)


def replace_observers(observers: dict[Any, Any], by_id: Mapping[int, Any]) -> None:
    """Also where a scale is derived from theirs, as that of a bias is."""
    for place, observer in observers.items():
        observers[place] = by_id.get(id(observer), observer)
        if sources := getattr(observer, "obs_or_fqs", None):
            observer.obs_or_fqs = [by_id.get(id(each), each) for each in sources]


def value_of(key: Any) -> Node:
    """Of an observer's place: a node's result, or a pair of a value and its reader."""
    value: Node = key[0] if isinstance(key, tuple) else key
    return value


def has_a_range(observer: Any) -> bool:
    """Whether calibration gives it one scale."""
    least = getattr(getattr(observer, "activation_post_process", observer), "min_val", None)
    per_tensor = (torch.per_tensor_affine, torch.per_tensor_symmetric)
    is_static = not getattr(observer, "is_dynamic", False)
    return least is not None and is_static and observer.qscheme in per_tensor


def with_range(like: Any, low: float, high: float) -> Any:
    limits = {"quant_min": like.quant_min, "quant_max": like.quant_max}
    observer = MinMaxObserver(like.dtype, like.qscheme, **limits)
    observer(torch.tensor([low, high]))
    return frozen(observer)


def frozen(observer: Any) -> Any:
    """It watches no more, and has worked out its scale once and for all."""
    found = observer.calculate_qparams()
    observer.forward, observer.calculate_qparams = lambda value: value, lambda: found
    return observer
