"""Any PT2E quantizer, less some layers."""

from typing import Any

from torch.fx import GraphModule
from torchao.quantization.pt2e.quantizer import Quantizer

from ettap.errors import EttapError
from ettap.passes.annotations import put_on, taken_from, whole_layers, without
from ettap.passes.graph.nodes import is_call
from ettap.passes.selectors import Predicate, Selector, as_selector

__all__ = ["ExcludingQuantizer"]


class QuantizerWrapper(Quantizer):  # type: ignore[misc]
    """A quantizer around another, which is asked everything that the wrapper does not decide."""

    def __init__(self, inner: Quantizer) -> None:
        if not hasattr(inner, "annotate"):
            raise EttapError(f"{type(self).__name__} wraps a PT2E quantizer, not {inner!r}.")
        super().__init__()
        self.inner = inner

    def transform_for_annotation(self, model: GraphModule) -> Any:
        return self.inner.transform_for_annotation(model)

    def annotate(self, model: GraphModule) -> GraphModule:
        return self.inner.annotate(model) or model

    def validate(self, model: GraphModule) -> None:
        self.inner.validate(model)

    def prepare_obs_or_fq_callback(self, model: GraphModule, observers: dict[Any, Any]) -> None:
        self.inner.prepare_obs_or_fq_callback(model, observers)


class ExcludingQuantizer(QuantizerWrapper):
    """Quantize as `inner` does, but leave the selected layers of the exported graph in float.

    A fused activation goes with its layer. A quantized layer that reads one of them still
    quantizes its own input.
    """

    def __init__(self, inner: Quantizer, selector: Selector | Predicate) -> None:
        super().__init__(inner)
        self.selector = as_selector(selector)

    def annotate(self, model: GraphModule) -> GraphModule:
        own = taken_from(model := super().annotate(model))
        chosen = self.selector.select(list(filter(is_call, model.graph.nodes))).nodes
        return put_on(model, without(own, whole_layers(own, chosen)))
