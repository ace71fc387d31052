"""How a model is quantized, in a form that can do it again with exceptions."""

import copy
import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.fx import GraphModule

from ettap.backends import Backend
from ettap.etrecord.arguments import Arguments
from ettap.model.exported import private_copy
from ettap.model.mending import digest_of_graph, selector_of
from ettap.passes.excluding_quantizer import ExcludingQuantizer, QuantizerWrapper
from ettap.passes.graph.qparams import are_among, scales_in
from ettap.passes.mixed_quantizer import (
    MixedQuantizer,
    frozen,
    has_a_range,
    replace_observers,
    value_of,
)
from ettap.report.fix_file import Mix, MixFix, Place

Export = Callable[[nn.Module], ExportedProgram]
GroupKey = tuple[frozenset[str], str]
"""The values that share an observer, and its kind."""


def with_mix(quantizer: Any, mix: Mix, backend: Backend) -> Any:
    recipe: Any = {"per_channel": mix.recipe.per_channel, "observer": mix.recipe.observer}
    if mix.finer or mix.ranges or any(recipe.values()):
        finer = backend.quantizers[backend.finer]() if mix.finer and backend.finer else None
        layers = selector_of(*mix.finer) if mix.finer else None
        quantizer = MixedQuantizer(
            quantizer, finer=finer, layers=layers, ranges=mix.ranges, **recipe
        )
    return ExcludingQuantizer(quantizer, selector_of(*mix.in_float)) if mix.in_float else quantizer


def key_of(values: Iterable[str], observer: Any) -> GroupKey:
    kind = (type(observer).__name__, observer.dtype, observer.quant_min, observer.quant_max)
    return frozenset(values), repr(kind)


@dataclass(frozen=True)
class Pt2eScheme:
    """A model's quantization by a PT2E quantizer."""

    graph: GraphModule
    """In float. It is only ever copied."""
    quantizer: Callable[[], Any]
    calibration: Callable[[], Iterable[Arguments]]
    fold_quantize: bool
    backend: Backend
    export: Export
    calibrated: dict[GroupKey, Any] = field(default_factory=dict)
    """Observers change no value, so what one has found holds in every mix."""

    def prepared(self, quantizer: Any) -> GraphModule:
        from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e

        prepared: GraphModule = prepare_pt2e(copy.deepcopy(self.graph), quantizer)
        return prepared

    def calibrate(self, mix: Mix) -> GraphModule:
        reusing = _Reusing(with_mix(self.quantizer(), mix, self.backend), self.calibrated)
        prepared, buffers = self.prepared(reusing), dict(self.graph.named_buffers())
        for args, kwargs in self.calibration():
            prepared(*args, **kwargs)
        for name, buffer in prepared.named_buffers():
            if name in buffers:
                buffer.copy_(buffers[name])
        self.calibrated.update({key: frozen(observer) for key, observer in reusing.new.items()})
        return prepared

    def program(self, mix: Mix) -> ExportedProgram:
        return self.export(self._converted(mix))

    def reproduces(self, exported: ExportedProgram) -> bool:
        """An exporter may have tuned its observers in ways that ettap has not seen."""
        return are_among(scales_in(exported.graph), scales_in(self._converted(Mix()).graph))

    def _converted(self, mix: Mix) -> GraphModule:
        from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

        converted: GraphModule = convert_pt2e(self.calibrate(mix), fold_quantize=self.fold_quantize)
        return converted

    def stored(self, mix: Mix) -> MixFix:
        return MixFix(digest_of_graph(self.graph), self.backend.name, mix)


class _Reusing(QuantizerWrapper):
    """A quantizer that puts in the observers which an earlier calibration has filled."""

    def __init__(self, inner: Any, known: Mapping[GroupKey, Any]) -> None:
        super().__init__(inner)
        self._known, self.new = known, dict[GroupKey, Any]()

    def prepare_obs_or_fq_callback(self, model: GraphModule, observers: dict[Any, Any]) -> None:
        super().prepare_obs_or_fq_callback(model, observers)
        groups: dict[int, list[Any]] = {}
        for place, observer in observers.items():
            is_plain = not hasattr(observer, "activation_post_process")  # That one does round.
            if is_plain and has_a_range(observer) and "forward" not in vars(observer):
                groups.setdefault(id(observer), []).append(place)
        reused = {}
        for identity, places in groups.items():
            key = key_of((value_of(place).name for place in places), observers[places[0]])
            if key in self._known:  # A copy, since the graph goes by the identity of observers.
                reused[identity] = copy.copy(self._known[key])
            else:
                self.new[key] = observers[places[0]]
        replace_observers(observers, reused)


@dataclass(frozen=True)
class WeightScheme:
    """A model's quantization by torchao's `quantize_`, which gives layers other weights."""

    module: nn.Module
    """In float."""
    weights: Mapping[str, Any]
    """The quantized ones, by layer."""
    backend: Backend
    export: Export
    names: Mapping[str, str] = field(default_factory=dict)
    """What `quantize_` called each layer, if it was given only a part of the module."""

    def program(self, mix: Mix) -> ExportedProgram:
        module = private_copy(self.module)  # torchao replaces weights, and never writes to them.
        for name, weight in self.weights.items():
            if any(place.module == name for place in mix.finer):
                in_8_bits(module.get_submodule(name))
            elif all(place.module != name for place in mix.in_float):
                layer = module.get_submodule(name)
                layer.weight = regrouped(layer, weight, mix.recipe.group_size)
        return self.export(module)

    def stored(self, mix: Mix) -> MixFix:
        def renamed(places: tuple[Place, ...]) -> tuple[Place, ...]:
            return tuple(Place(self.names.get(str(p.module), p.module)) for p in places)

        own = replace(mix, in_float=renamed(mix.in_float), finer=renamed(mix.finer))
        return MixFix(digest_of_layers(self.module, mix), self.backend.name, own)


Scheme = Pt2eScheme | WeightScheme


def in_8_bits(layer: nn.Module) -> nn.Module:
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerAxis, quantize_

    quantize_(layer, Int8DynamicActivationIntxWeightConfig(torch.int8, PerAxis(0)))
    return layer


def group_size_of(layer: nn.Module, quantized: Any) -> int:
    """How many weights of a linear layer share a scale. 0 if ettap cannot make other groups."""
    is_known = isinstance(layer, nn.Linear) and hasattr(quantized, "target_dtype")
    return int(quantized.block_size[-1]) if is_known else 0


def regrouped(layer: Any, quantized: Any, size: int | None) -> Any:
    """The float `layer`'s weight, quantized as `quantized` is, in smaller groups if they fit."""
    from torchao.quantization import MappingType

    if not size or (own := group_size_of(layer, quantized)) <= size or own % size:
        return quantized
    weight = type(quantized).from_hp(
        layer.weight.detach(),
        (1, size),
        quantized.target_dtype,
        mapping_type=MappingType.ASYMMETRIC
        if quantized.zero_point.any()
        else MappingType.SYMMETRIC,
        activation_quantization=quantized.activation_quantization,
    )
    return nn.Parameter(weight, requires_grad=False)


def digest_of_layers(module: nn.Module, mix: Mix) -> str:
    layers = dict(module.named_modules())
    weights = (
        getattr(layers.get(str(p.module)), "weight", None) for p in (*mix.in_float, *mix.finer)
    )
    shapes = [None if weight is None else list(weight.shape) for weight in weights]
    return hashlib.sha256(repr(shapes).encode()).hexdigest()[:32]
