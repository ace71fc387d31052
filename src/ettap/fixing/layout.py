"""Where a mix of precisions rounds which values."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from ettap.fixing.fake_quantization import (
    DynamicQuantizer,
    FakeQuantizedGraph,
    FakeQuantizer,
    QuantizedWeight,
    Spot,
)
from ettap.model.exported import private_copy
from ettap.model.schemes import WeightScheme, in_8_bits
from ettap.passes.graph.nodes import is_call, module_of, op_name
from ettap.report.fix_file import Mix, Place

Limits = tuple[float, float]


@dataclass(frozen=True)
class PrecisionConfig:
    """A candidate mix of precisions, by the names of layers and values."""

    in_float: frozenset[str] = frozenset()
    finer: frozenset[str] = frozenset()
    ranges: frozenset[tuple[str, Limits]] = frozenset()

    def with_float(self, layers: frozenset[str]) -> "PrecisionConfig":
        return replace(self, in_float=self.in_float | layers, finer=self.finer - layers)

    def words(self) -> set[str]:
        parts = (("float", self.in_float), ("finer", self.finer), ("range", self.ranges))
        return {f"{how} {each}" for how, chosen in parts for each in chosen}


@dataclass(frozen=True)
class QuantizationPoint:
    """One value, rounded in one way."""

    spots: frozenset[Spot]
    rounder: FakeQuantizer
    owners: frozenset[str] = field(compare=False)
    """The layers that ask for that."""
    group: tuple[str, ...] = field(default=(), compare=False)
    """The values that share its range, if it has one that can be set."""


class QuantizationLayout(ABC):
    """Where a model is rounded under each candidate mix, and what that costs in bytes."""

    network: FakeQuantizedGraph
    layers: Mapping[str, str]
    """The module of each layer that is quantized."""
    can_be_finer: frozenset[str]
    """Those for which there is a step short of float."""

    @abstractmethod
    def sites(self, choice: PrecisionConfig) -> list[QuantizationPoint]: ...

    @abstractmethod
    def mix(self, choice: PrecisionConfig) -> Mix: ...

    def ranges_for(self, group: tuple[str, ...]) -> Sequence[Limits]:
        """Those that are worth a try."""
        return ()

    def size(self, sites: Sequence[QuantizationPoint]) -> int:
        """Of all weights, in bytes."""
        held = (x.nbytes for x in self.network.attributes if isinstance(x, torch.Tensor))
        packed = {site.rounder for site in sites if isinstance(site.rounder, QuantizedWeight)}
        return sum(held) + sum(each.size - each.value.nbytes for each in packed)


class WeightLayout(QuantizationLayout):
    """The layout of a model that torchao's `quantize_` has given other weights."""

    def __init__(self, scheme: WeightScheme, program: ExportedProgram) -> None:
        """`program` is the float model's."""
        module: Any = program.module(check_guards=False)
        self._scheme, self._spots = scheme, dict[str, tuple[set[Spot], set[Spot]]]()
        for node in filter(is_call, module.graph.nodes):
            if op_name(node) in ("linear", "embedding") and module_of(node) in scheme.weights:
                weights, inputs = self._spots.setdefault(module_of(node), (set(), set()))
                is_linear, names = op_name(node) == "linear", list(map(str, node.args))
                weights.add((names[is_linear], node.name))
                inputs.update([(names[0], node.name)] * is_linear)
        self.network = FakeQuantizedGraph.of(
            module, {s for pair in self._spots.values() for x in pair for s in x}
        )
        self.layers = {name: name for name in self._spots if name}
        self._weights: dict[tuple[str, bool], tuple[QuantizedWeight, bool]] = {}
        self.can_be_finer = frozenset(
            name
            for name in self.layers
            if isinstance(scheme.module.get_submodule(name), nn.Linear)
            if _bits(scheme.weights[name]) < 8
        )

    def sites(self, choice: PrecisionConfig) -> list[QuantizationPoint]:
        left = (name for name in self._spots if name not in choice.in_float)
        return [site for name in left for site in self._of_layer(name, name in choice.finer)]

    def _of_layer(self, name: str, is_finer: bool) -> Iterator[QuantizationPoint]:
        if (name, is_finer) not in self._weights:
            weight: Any = self._scheme.weights[name]
            if is_finer:
                weight = in_8_bits(private_copy(self._scheme.module.get_submodule(name))).weight
            scales = getattr(weight, "scale", torch.empty(0)).numel()
            constant = QuantizedWeight(
                weight.dequantize(), weight.numel() * _bits(weight) // 8 + 2 * scales
            )
            is_dynamic = bool(getattr(weight, "activation_quantization", None))
            self._weights[name, is_finer] = constant, is_dynamic
        (constant, is_dynamic), (weights, inputs) = self._weights[name, is_finer], self._spots[name]
        owners = frozenset({name} & self.layers.keys())
        yield QuantizationPoint(frozenset(weights), constant, owners)
        if is_dynamic and inputs:
            yield QuantizationPoint(frozenset(inputs), DynamicQuantizer(255, by_row=True), owners)

    def mix(self, choice: PrecisionConfig) -> Mix:
        def places(layers: frozenset[str]) -> tuple[Place, ...]:
            return tuple(Place(name) for name in self.layers if name in layers)

        return Mix(places(choice.in_float), places(choice.finer))


def _bits(weight: Any) -> int:
    return int(str(getattr(weight, "target_dtype", "int8")).rpartition("int")[2])
