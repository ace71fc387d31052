"""Any PT2E quantizer, less some layers."""

from typing import Any

from torch.fx import GraphModule
from torchao.quantization.pt2e.quantizer import Quantizer, SharedQuantizationSpec
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY

from ettap.errors import EttapError
from ettap.passes.graph.nodes import is_call
from ettap.passes.selectors import Predicate, Selector, as_selector

__all__ = ["ExcludingQuantizer"]


class ExcludingQuantizer(Quantizer):  # type: ignore[misc]
    """Quantize as `inner` does, but leave the selected nodes of the exported graph in float.

    A quantized layer that reads one of them still quantizes its own input.
    """

    def __init__(self, inner: Quantizer, selector: Selector | Predicate) -> None:
        if not hasattr(inner, "annotate"):
            raise EttapError(f"ExcludingQuantizer wraps a PT2E quantizer, not {inner!r}.")
        super().__init__()
        self.inner = inner
        self.selector = as_selector(selector)

    def transform_for_annotation(self, model: GraphModule) -> Any:
        return self.inner.transform_for_annotation(model)

    def annotate(self, model: GraphModule) -> GraphModule:
        model = self.inner.annotate(model) or model
        removed: dict[Any, Any] = {}
        for node in self.selector.select(list(filter(is_call, model.graph.nodes))).nodes:
            if annotation := node.meta.pop(Q_ANNOTATION_KEY, None):
                removed[node] = annotation.output_qspec
                removed |= {(n, node): spec for n, spec in annotation.input_qspec_map.items()}

        def standing(spec: Any) -> Any:
            """A spec that was shared with a removed one takes its place."""
            while isinstance(spec, SharedQuantizationSpec) and spec.edge_or_node in removed:
                spec = removed[spec.edge_or_node]
            return spec

        for node in model.graph.nodes:
            if annotation := node.meta.get(Q_ANNOTATION_KEY):
                annotation.output_qspec = standing(annotation.output_qspec)
                inputs = annotation.input_qspec_map or {}
                annotation.input_qspec_map = {n: standing(spec) for n, spec in inputs.items()}
        return model

    def validate(self, model: GraphModule) -> None:
        self.inner.validate(model)
