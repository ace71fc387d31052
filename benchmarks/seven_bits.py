"""Weights of seven bits, with which 8-bit kernels cannot saturate on a processor without VNNI."""

from dataclasses import replace

from torch.fx import GraphModule
from torchao.quantization.pt2e.quantizer import QuantizationSpec, Quantizer

from ettap.backends import Backend


class _SevenBitWeights(Quantizer):
    def __init__(self, inner: Quantizer) -> None:
        super().__init__()
        self._inner = inner

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        return self._inner.transform_for_annotation(model)

    def annotate(self, model: GraphModule) -> GraphModule:
        model = self._inner.annotate(model)
        for node in model.graph.nodes:
            specs = getattr(node.meta.get("quantization_annotation"), "input_qspec_map", {})
            for source, spec in specs.items():
                if isinstance(spec, QuantizationSpec) and spec.ch_axis == 0:
                    specs[source] = replace(spec, quant_min=-64, quant_max=63)
        return model

    def validate(self, model: GraphModule) -> None:
        self._inner.validate(model)


def with_seven_bit_weights(backend: Backend, recipe: str) -> Quantizer:
    return _SevenBitWeights(backend.quantizers[recipe]())
